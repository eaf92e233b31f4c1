"""A lane's own arrays at traced indices. Registers have no addresses, so each access is selects.

An index moves an array in steps of powers of two. The compiler drops what no result needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}
_GATHERED_AT_ONCE = 2048  # Elements in the copies of an array, one for each row of indices.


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


def _spread(
    window: jax.Array, shape: Sequence[int], starts: Sequence[Any], applies: Any = True
) -> tuple[Any, Any]:
    """An array of `shape` that has the window at `starts`, and which of its elements those are."""
    inside: Any = True
    for axis, (start, size) in enumerate(zip(starts, window.shape, strict=True)):
        if last := shape[axis] - size:
            # A window that doesn't apply moves outside, which saves a test for each element.
            start, applies = jnp.where(applies, _clamped(start, last), -size), True
            place = lax.broadcasted_iota(np.int32, shape, axis)
            inside &= place == start if size == 1 else (place >= start) & (place < start + size)
            if size > 1:  # One element broadcasts.
                window = jnp.pad(window, [(0, last * (a == axis)) for a in range(len(shape))])
                for bit in range(last.bit_length()):
                    window = jnp.where(start & (1 << bit), jnp.roll(window, 1 << bit, axis), window)
    return window, inside & applies


def dynamic_update_slice(x: jax.Array, update: jax.Array, *starts: Any) -> jax.Array:
    if not update.size:
        return x
    spread, inside = _spread(update, x.shape, starts)
    return jnp.where(inside, spread, x)


def _starts(rank: int, indices: jax.Array, axes: Sequence[int], batching: Any) -> list[jax.Array]:
    """For each axis, where the window of each row of indices starts."""
    rows = indices.shape[:-1]
    starts = [jnp.zeros(rows, np.int32)] * rank
    for axis, source in zip(*batching, strict=True):
        starts[axis] = lax.broadcasted_iota(np.int32, rows, source)
    for i, axis in enumerate(axes):
        starts[axis] = indices[..., i]
    return [start.ravel() for start in starts]


def _fits(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> jax.Array:
    fits = jnp.bool_(True)
    for start, length, size in zip(starts, shape, sizes, strict=True):
        fits &= start == _clamped(start, length - size)
    return fits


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
    numbers, count = dimension_numbers, math.prod(indices.shape[:-1])
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    starts = _starts(x.ndim, indices, numbers.start_index_map, batching)

    def read(*starts: Any) -> jax.Array:
        window = dynamic_slice(x, *starts, slice_sizes=slice_sizes)
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            fill = jnp.asarray(fill_value, x.dtype)
            window = jnp.where(_fits(x.shape, starts, slice_sizes), window, fill)
        return window.squeeze((*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))

    step, groups = max(_GATHERED_AT_ONCE // x.size, 1), []
    for first in range(0, count, step):
        read_all = jax.vmap(read, axis_size=min(step, count - first))
        groups.append(read_all(*(start[first : first + step] for start in starts)))
    result = jnp.concatenate(groups).reshape(indices.shape[:-1] + groups[0].shape[1:])
    return jnp.moveaxis(result, range(indices.ndim - 1, result.ndim), numbers.offset_dims)


def overwrites(update_jaxpr: Any) -> bool:
    """Whether a plain scatter is `.at[].set`, and not `.at[].apply`."""
    return update_jaxpr is None or update_jaxpr.outvars == update_jaxpr.invars[1:]


def overwrite(*operands: jax.Array, update_jaxpr: Any, **params: Any) -> jax.Array:
    if not overwrites(update_jaxpr):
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
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    starts = _starts(x.ndim, indices, numbers.scatter_dims_to_operand_dims, batching)
    sizes = rows.shape[indices.ndim - 1 :]

    @jax.jit  # So that it is traced once.
    def update(x: jax.Array, window: jax.Array, *starts: Any) -> jax.Array:
        applies = mode == lax.GatherScatterMode.CLIP or _fits(x.shape, starts, sizes)
        spread, inside = _spread(window, x.shape, starts, applies)
        return jnp.where(inside, combine(x, spread), x)

    for row in zip(rows.reshape(-1, *sizes), *starts, strict=True):
        x = update(x, *row)
    return x
