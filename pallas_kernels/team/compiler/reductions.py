"""Reductions, running totals and products of a thread's own arrays, in elementwise steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from pallas_kernels import team

Function = Callable[..., Any]

_LONGEST_CHAIN = 8  # Of additions. Longer ones would lose accuracy, and wait on themselves.


def extreme(dtype: np.dtype, highest: bool) -> np.ndarray:
    """The identity of a minimum, or with `highest` off that of a maximum."""
    if jnp.issubdtype(dtype, np.integer):
        return np.asarray(np.iinfo(dtype).max if highest else np.iinfo(dtype).min, dtype)
    return np.asarray(highest if dtype == np.bool_ else np.inf if highest else -np.inf, dtype)


def fold(join: Function, identity: Function, x: jax.Array, *, axes: Any, **_: Any) -> jax.Array:
    """Joins halves, so that each level is one operation on vectors."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if not x.size:
        return jnp.full(kept, identity(x.dtype), x.dtype)
    rows = jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *kept)
    while (half := len(rows) // 2) > 0:
        rows = jnp.concatenate([join(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows[0]


def total(x: jax.Array, *, axes: Any, **_: Any) -> jax.Array:
    """Floats are added in chains, in which a product and its sum are one instruction."""
    if not x.size or not jnp.issubdtype(x.dtype, np.inexact):
        return fold(jnp.add, lambda _: 0, x, axes=axes)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    rows = jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *kept)
    while len(rows) > 1:
        width = team.ceil_div(len(rows), _LONGEST_CHAIN)
        whole = len(rows) // width
        *terms, rest = lax.split(rows, [width] * whole + [len(rows) % width])
        rows = functools.reduce(lax.add, terms)
        if len(rest):
            rows = jnp.concatenate([rows[: len(rest)] + rest, rows[len(rest) :]])
    return rows[0]


def where_is(best: Function, x: jax.Array, *, axes: Any, index_dtype: Any) -> jax.Array:
    """The first place of the best value, or of a NaN, which `best` passes on."""
    (axis,) = axes
    found = (x == best(x, axis, keepdims=True)) | (x != x)
    return jnp.where(found, lax.broadcasted_iota(index_dtype, x.shape, axis), x.shape[axis]).min(
        axis
    )


def running(join: Function, x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    rows = jnp.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    for level in range((len(rows) - 1).bit_length()):
        step = 1 << level
        rows = jnp.concatenate([rows[:step], join(rows[:-step], rows[step:])])
    return jnp.moveaxis(rows[:: -1 if reverse else 1], 0, axis)


def dot(
    a: jax.Array, b: jax.Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> jax.Array:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    dtype = np.dtype(preferred_element_type or jnp.result_type(a, b))
    wide = team.sum_type(dtype) if jnp.issubdtype(dtype, np.floating) else dtype

    def terms(x: jax.Array, summed: Any, batch: Any) -> jax.Array:
        """(term, *batch, *its own axes)"""
        x = jnp.moveaxis(x.astype(wide), (*summed, *batch), range(len(summed) + len(batch)))
        return x.reshape(math.prod(x.shape[: len(summed)]), *x.shape[len(summed) :])

    a, b, shared = terms(a, a_summed, a_batch), terms(b, b_summed, b_batch), 1 + len(a_batch)
    a_own, b_own = a.ndim - shared, b.ndim - shared
    a, b = a.reshape(*a.shape, *[1] * b_own), jnp.expand_dims(b, range(shared, shared + a_own))
    if a_own and b_own and len(a):  # All the products of two matrices would be too long a vector.
        return functools.reduce(jnp.add, map(jnp.multiply, a, b)).astype(dtype)
    return (a * b).sum(0, wide).astype(dtype)


def _elementwise(jaxpr: Any, constants: Sequence[Any], rank: int) -> Function:
    """A user's join of scalars, for arrays."""
    join: Function = jaxpr_as_fun(
        ClosedJaxpr(jaxpr, constants) if constants or not hasattr(jaxpr, "consts") else jaxpr
    )
    for _ in range(rank):
        join = jax.vmap(join)
    return join


def by_users_join(*operands: Any, jaxpr: Any, dimensions: Sequence[int], **_: Any) -> list[Any]:
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    kept = [size for axis, size in enumerate(arrays[0].shape) if axis not in dimensions]
    join, rows = _elementwise(jaxpr, (), 1 + len(kept)), []
    for x, start in zip(arrays, starts, strict=True):
        x = jnp.moveaxis(x, dimensions, range(len(dimensions))).reshape(-1, *kept)
        rows.append(jnp.concatenate([jnp.broadcast_to(start, (1, *kept)), x]))
    while (even := len(rows[0]) // 2 * 2) > 0:
        joined = join(*(x[0:even:2] for x in rows), *(x[1:even:2] for x in rows))
        rows = [jnp.concatenate([pairs, x[even:]]) for pairs, x in zip(joined, rows, strict=True)]
    return [x[0] for x in rows]


def _taps(
    x: jax.Array,
    fill: Any,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int] = (),
    window_dilation: Sequence[int] = (),
) -> list[jax.Array]:
    """For each place in the window, the element that every window has there."""
    gaps, steps = (np.array(each or [1] * x.ndim, int) for each in (base_dilation, window_dilation))
    widths = [(*ends, int(gap) - 1) for ends, gap in zip(padding, gaps, strict=True)]
    x = lax.pad(x, jnp.asarray(fill, x.dtype), widths)
    lengths = np.array(x.shape, int) - (np.array(window_dimensions, int) - 1) * steps
    starts = (steps * np.array(place, int) for place in np.ndindex(*window_dimensions))
    return [lax.slice(x, at.tolist(), (at + lengths).tolist(), window_strides) for at in starts]


def in_windows(join: Function, identity: Function, x: jax.Array, **window: Any) -> jax.Array:
    return functools.reduce(join, _taps(x, identity(x.dtype), **window))


def in_windows_by_users_join(*operands: Any, jaxpr: Any, consts: Any, **window: Any) -> list[Any]:
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    taps = [_taps(x, start, **window) for x, start in zip(arrays, starts, strict=True)]
    join = _elementwise(jaxpr, consts, arrays[0].ndim)
    totals = [jnp.broadcast_to(start, taps[0][0].shape) for start in starts]
    for tap in zip(*taps, strict=True):
        totals = join(*totals, *tap)
    return totals


def at_window_extremes(tangent: Any, x: jax.Array, *, select_prim: Any, **window: Any) -> Any:
    """The tangent of each window's maximum or minimum."""
    taps = _taps(x, extreme(x.dtype, select_prim is lax.le_p), **window)
    (best, chosen), *others = zip(taps, _taps(tangent, 0, **window), strict=True)
    for value, slope in others:
        stays = select_prim.bind(best, value)
        best, chosen = lax.select(stays, best, value), lax.select(stays, chosen, slope)
    return chosen


def to_window_extremes(cotangent: jax.Array, x: jax.Array, **params: Any) -> jax.Array:
    """The transpose of that."""
    return jax.vjp(lambda tangent: at_window_extremes(tangent, x, **params), x)[1](cotangent)[0]
