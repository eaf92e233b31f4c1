"""Arrays that stay in memory until a lane needs them. It then loads only what it indexes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import team
from pallas_kernels.team.compiler import windows
from pallas_kernels.team.compiler.calls import call
from pallas_kernels.team.compiler.moves import MOVES
from pallas_kernels.team.compiler.windows import Layout


class Stored(NamedTuple):
    """An input in any shape. Each of its `views` lays an array out in the one before."""

    name: str
    size: int  # Of the whole input.
    dtype: np.dtype
    views: tuple[Layout, ...] = ()


def in_memory(views: Sequence[Layout], places: Any) -> Any:
    """Where places of the last view are in the input."""
    for shape, strides, start in reversed(views):
        split: Any = team.unravel if isinstance(places, jax.Array) else np.unravel_index
        coordinates = split(places, shape) if shape else ()
        places = places * 0 + start + team.flat_index(coordinates, strides)
    return places


def _layout(x: Stored, shape: Sequence[int]) -> tuple[tuple[Layout, ...], Layout]:
    """Views that end in this shape. A last one that has it already saves a division."""
    if x.views and [n for n in x.views[-1].shape if n != 1] == [n for n in shape if n != 1]:
        last = x.views[-1]
        own = (stride for n, stride in zip(last.shape, last.strides, strict=True) if n != 1)
        strides = tuple(0 if n == 1 else next(own) for n in shape)
        return x.views[:-1], Layout(tuple(shape), strides, last.start)
    return x.views, Layout.dense(shape)


def row(x: Stored, shape: Sequence[int], i: int) -> Stored:
    views, (shape, strides, start) = _layout(x, shape)
    return x._replace(views=(*views, Layout(shape[1:], strides[1:], start + i * strides[0])))


def _keeps_order(name: str, params: Any, source: Any, result: Any) -> bool:
    if name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        return result.size == source.size and axes == sorted(axes)
    if name == "convert_element_type":  # As from a weak type.
        return result.dtype == source.dtype
    return name == "reshape" and not params["dimensions"]


def viewed(x: Stored, name: str, params: Any, source: Any, result: Any) -> Stored | None:
    """The result of a primitive, if that can stay in memory too."""
    if _keeps_order(name, params, source, result):
        return x
    if name not in MOVES:
        return None
    views, (shape, strides, start) = _layout(x, source.shape)
    if name == "transpose":
        strides = tuple(strides[axis] for axis in params["permutation"])
    elif name == "slice":
        start += team.flat_index(params["start_indices"], strides)
        steps = params["strides"] or [1] * len(shape)
        strides = tuple(stride * step for stride, step in zip(strides, steps, strict=True))
    elif name == "rev":
        axes = params["dimensions"]
        start += sum(strides[axis] * (shape[axis] - 1) for axis in axes)
        strides = tuple(-stride if axis in axes else stride for axis, stride in enumerate(strides))
    elif name == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], shape, strides, strict=True)
        own = {axis: stride for axis, n, stride in pairs if n > 1}
        strides = tuple(own.get(axis, 0) for axis in range(result.ndim))
    else:
        return None
    layout = Layout(result.shape, tuple(map(int, strides)), int(start))
    return x._replace(views=(*views, layout))


def _index_type(x: Stored) -> np.dtype:
    return team.index_type(x.size, *(int(np.prod(view.shape)) for view in x.views))


def _load(x: Stored, views: Sequence[Layout], places: Any) -> jax.Array:
    places = in_memory(views, jnp.asarray(places))
    return call("load", [places], [jax.ShapeDtypeStruct(places.shape, x.dtype)], x.name)[0]


def dynamic_slice(*starts: Any, x: Stored, shape: Sequence[int], slice_sizes: Any) -> jax.Array:
    views, layout = _layout(x, shape)
    return _load(x, views, windows.of_slice(layout, _index_type(x), starts, slice_sizes)[0])


def gather(
    indices: jax.Array,
    *,
    x: Stored,
    shape: Sequence[int],
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> jax.Array:
    (views, layout), dtype = _layout(x, shape), _index_type(x)
    places, fits = windows.of_gather(layout, dtype, indices, dimension_numbers, slice_sizes)
    values = _load(x, views, places)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        return jnp.where(fits, values, jnp.asarray(fill_value, x.dtype))
    return values


READS: dict[str, Callable[..., jax.Array]] = {"dynamic_slice": dynamic_slice, "gather": gather}
