"""The places that a subscript names in an array, with JAX's rules for those out of bounds.

Known indices are NumPy arrays, and then so are the places.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import team


class Layout(NamedTuple):
    """Where an array's elements lie in a flat one."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int]) -> "Layout":
        return cls(tuple(shape), team.strides_of(shape))


def of_slice(
    layout: Layout, dtype: Any, starts: Sequence[Any], sizes: Sequence[int]
) -> tuple[Any, Any]:
    """A window for each start, moved to lie inside; and whether it did already."""
    first: Any = np.asarray(layout.start, dtype)
    fits: Any = np.asarray(True)
    for start, length, size, stride in zip(
        starts, layout.shape, sizes, layout.strides, strict=True
    ):
        if start is not None:
            inside = start.clip(0, min(length - size, np.iinfo(start.dtype).max))
            first, fits = first + inside.astype(dtype) * stride, fits & (inside == start)
    offsets = np.asarray(team.flat_index(list(np.indices(sizes)), layout.strides), dtype)
    spread = (*first.shape, *[1] * len(sizes))
    return first.reshape(spread) + offsets, fits.reshape(spread)


def of_gather(
    layout: Layout,
    dtype: Any,
    indices: Any,
    numbers: lax.GatherDimensionNumbers,
    sizes: Sequence[int],
) -> tuple[Any, Any]:
    """The same, both in the result's shape."""
    rows = indices.shape[:-1]
    starts: list[Any] = [None] * len(sizes)
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, source in pairs:
        starts[axis] = np.indices(rows)[source]
    for i, axis in enumerate(numbers.start_index_map):
        starts[axis] = indices[..., i]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)

    def arranged(x: Any) -> Any:
        library: Any = jnp if isinstance(x, jax.Array) else np
        x = library.broadcast_to(x, (*rows, *sizes))
        x = x.squeeze(tuple(len(rows) + axis for axis in dropped))
        return library.moveaxis(x, range(len(rows), x.ndim), numbers.offset_dims)

    places, fits = of_slice(layout, dtype, starts, sizes)
    return arranged(places), arranged(fits)


def of_scatter(
    shape: Sequence[int],
    indices: np.ndarray,
    numbers: lax.ScatterDimensionNumbers,
    updates: Sequence[int],
) -> tuple[np.ndarray, np.ndarray]:
    """The same, both in the shape of the `updates`."""
    added = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    lengths = (updates[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in added else next(lengths) for axis in range(len(shape))]
    reverse = lax.GatherDimensionNumbers(
        tuple(numbers.update_window_dims),
        tuple(numbers.inserted_window_dims),
        tuple(numbers.scatter_dims_to_operand_dims),
        tuple(numbers.operand_batching_dims),
        tuple(numbers.scatter_indices_batching_dims),
    )
    return of_gather(Layout.dense(shape), np.int64, indices, reverse, sizes)
