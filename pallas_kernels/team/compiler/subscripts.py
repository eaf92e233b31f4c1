"""A lane's own arrays at traced indices. Registers have no addresses, so each access is selects.

An index moves an array in steps of powers of two. The compiler drops what no result needs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _clamped(start: Any, last: int) -> jax.Array:
    return jnp.clip(start, 0, min(last, np.iinfo(start.dtype).max)).astype(np.int32)


def dynamic_slice(x: jax.Array, *starts: Any, slice_sizes: Sequence[int]) -> jax.Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if last := x.shape[axis] - size:
            start, rows = _clamped(start, last), jnp.moveaxis(x, axis, 0)
            for bit in reversed(range(last.bit_length())):
                moved, needed = jnp.roll(rows, -(1 << bit), 0), size + (1 << bit) - 1
                rows = jnp.where(start & (1 << bit), moved[:needed], rows[:needed])
            x = jnp.moveaxis(rows, 0, axis)
    return x


def _spread(window: jax.Array, shape: Sequence[int], starts: Sequence[Any]) -> tuple[Any, Any]:
    """An array of `shape` that has the window at `starts`, and which of its elements those are."""
    inside: Any = True
    for axis, (start, size) in enumerate(zip(starts, window.shape, strict=True)):
        if last := shape[axis] - size:
            start = _clamped(start, last)
            place = lax.broadcasted_iota(np.int32, shape, axis) - start
            inside &= (place >= 0) & (place < size)
            if size > 1:  # One element broadcasts.
                window = jnp.pad(window, [(0, last * (a == axis)) for a in range(len(shape))])
                for bit in range(last.bit_length()):
                    window = jnp.where(start & (1 << bit), jnp.roll(window, 1 << bit, axis), window)
    return window, inside


def dynamic_update_slice(x: jax.Array, update: jax.Array, *starts: Any) -> jax.Array:
    if not update.size:
        return x
    spread, inside = _spread(update, x.shape, starts)
    return jnp.where(inside, spread, x)


def _windows(
    x: jax.Array, indices: jax.Array, sizes: Sequence[int], axes: Sequence[int], batching: Any
) -> Iterator[tuple[tuple[int, ...], list[Any], Any]]:
    """For each row of indices: its place, where its window starts, and whether that fits in x."""
    for place in np.ndindex(indices.shape[:-1]):
        starts, fits = [jnp.int32(0)] * x.ndim, jnp.bool_(True)
        for axis, source in batching:
            starts[axis] = jnp.int32(place[source])
        for i, axis in enumerate(axes):
            start = starts[axis] = indices[(*place, i)]
            fits &= start == _clamped(start, x.shape[axis] - sizes[axis])
        yield place, starts, fits


def gather(
    x: jax.Array,
    indices: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> jax.Array:
    numbers, rows = dimension_numbers, []
    pairs = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    batching = list(zip(*pairs, strict=True))
    for _place, starts, fits in _windows(
        x, indices, slice_sizes, numbers.start_index_map, batching
    ):
        window = dynamic_slice(x, *starts, slice_sizes=slice_sizes)
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            window = jnp.where(fits, window, jnp.asarray(fill_value, x.dtype))
        rows.append(window.squeeze((*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)))
    result = jnp.stack(rows).reshape(indices.shape[:-1] + rows[0].shape)
    return jnp.moveaxis(result, range(indices.ndim - 1, result.ndim), numbers.offset_dims)


def overwrite(*operands: jax.Array, update_jaxpr: Any, **params: Any) -> jax.Array:
    """`.at[].set`, or with an `update_jaxpr`, `.at[].apply`."""
    if update_jaxpr is not None and update_jaxpr.outvars != update_jaxpr.invars[1:]:
        raise NotImplementedError
    return scatter(lambda old, new: new, *operands, **params)


def scatter(
    combine: Callable[[Any, Any], Any],
    x: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: Any,
) -> jax.Array:
    numbers = dimension_numbers
    if not updates.size:
        return x
    rows = jnp.moveaxis(updates, numbers.update_window_dims, range(indices.ndim - 1, updates.ndim))
    added = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    rows = jnp.expand_dims(rows, [indices.ndim - 1 + axis for axis in added])
    pairs = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    batching, sizes = list(zip(*pairs, strict=True)), rows.shape[indices.ndim - 1 :]
    axes = numbers.scatter_dims_to_operand_dims
    for place, starts, fits in _windows(x, indices, sizes, axes, batching):
        spread, inside = _spread(rows[place], x.shape, starts)
        applies = inside if mode == lax.GatherScatterMode.CLIP else inside & fits
        x = jnp.where(applies, combine(x, spread), x)
    return x
