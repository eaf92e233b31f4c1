"""Arrays that stay in memory until a lane needs them. It then loads only what it indexes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import team
from pallas_kernels.team.compiler.calls import call


class Stored(NamedTuple):
    """A whole input, in any shape."""

    name: str
    size: int
    dtype: np.dtype


def _windows(x: Stored, shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """A window for each start, moved to lie inside; and whether it did already."""
    index_type, strides = team.index_type(x.size), team.strides_of(shape)
    first, fits = jnp.zeros((), index_type), jnp.bool_(True)
    for start, length, size, stride in zip(starts, shape, sizes, strides, strict=True):
        if start is not None:
            inside = jnp.clip(start, 0, min(length - size, np.iinfo(start.dtype).max))
            first, fits = first + inside.astype(index_type) * stride, fits & (inside == start)
    offsets = team.flat_index(np.indices(sizes), strides) + np.zeros((), int)
    spread = (*first.shape, *[1] * len(sizes))
    places = first.reshape(spread) + offsets.astype(index_type)
    (values,) = call("load", [places], [jax.ShapeDtypeStruct(places.shape, x.dtype)], x.name)
    return values, fits.reshape(spread)


def dynamic_slice(x: Stored, shape: Sequence[int], *starts: Any, slice_sizes: Any) -> jax.Array:
    return _windows(x, shape, starts, slice_sizes)[0]


def static_slice(
    x: Stored, shape: Sequence[int], *, start_indices: Any, limit_indices: Any, strides: Any
) -> jax.Array:
    ranges = map(np.arange, start_indices, limit_indices, strides or [1] * len(shape))
    places = team.flat_index(np.ix_(*ranges), team.strides_of(shape))
    places = np.asarray(places, team.index_type(x.size))
    return call("load", [places], [jax.ShapeDtypeStruct(places.shape, x.dtype)], x.name)[0]


def gather(
    x: Stored,
    shape: Sequence[int],
    indices: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> jax.Array:
    numbers, rows = dimension_numbers, indices.shape[:-1]
    starts: list[Any] = [None] * len(shape)
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, source in pairs:
        starts[axis] = lax.broadcasted_iota(np.int32, rows, source)
    for i, axis in enumerate(numbers.start_index_map):
        starts[axis] = indices[..., i]
    windows, fits = _windows(x, shape, starts, slice_sizes)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        windows = jnp.where(fits, windows, jnp.asarray(fill_value, x.dtype))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    result = jnp.broadcast_to(windows, (*rows, *slice_sizes)).squeeze(
        [len(rows) + axis for axis in dropped]
    )
    return jnp.moveaxis(result, range(len(rows), result.ndim), numbers.offset_dims)


READS = {"dynamic_slice": dynamic_slice, "gather": gather, "slice": static_slice}
LONGEST_READ_WHOLE = 64  # A static slice of a longer array loads only its own elements.


def keeps_order(name: str, params: Any, source: Any, result: Any) -> bool:
    """Whether a primitive only gives an array another shape."""
    if name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        return math.prod(result.shape) == source.size and axes == sorted(axes)
    return name == "reshape" and not params["dimensions"]
