"""Primitives written in terms of simpler ones. Each takes its primitive's operands and params.

A rewrite raises NotImplementedError for a use of the primitive that it doesn't cover.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from pallas_kernels import compat, team
from pallas_kernels.team.compiler import subscripts

Rewrite = Callable[..., Any]

_LONGEST_CHAIN = 8  # Of additions. Longer ones would lose accuracy, and wait on themselves.


def extreme(dtype: np.dtype, highest: bool) -> np.ndarray:
    """The identity of a minimum, or with `highest` off that of a maximum."""
    if jnp.issubdtype(dtype, np.integer):
        return np.asarray(np.iinfo(dtype).max if highest else np.iinfo(dtype).min, dtype)
    return np.asarray(highest if dtype == np.bool_ else np.inf if highest else -np.inf, dtype)


def _fold(join: Rewrite, identity: Rewrite, x: jax.Array, *, axes: Any, **_: Any) -> jax.Array:
    """Joins halves, so that each level is one operation on vectors."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if not x.size:
        return jnp.full(kept, identity(x.dtype), x.dtype)
    rows = jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *kept)
    while (half := len(rows) // 2) > 0:
        rows = jnp.concatenate([join(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows[0]


def _sum(x: jax.Array, *, axes: Any, **_: Any) -> jax.Array:
    """Floats are added in chains, in which a product and its sum are one instruction."""
    if not x.size or not jnp.issubdtype(x.dtype, np.inexact):
        return _fold(jnp.add, lambda _: 0, x, axes=axes)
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


def _where_is(best: Rewrite, x: jax.Array, *, axes: Any, index_dtype: Any) -> jax.Array:
    """The first place of the best value, or of a NaN, which `best` passes on."""
    (axis,) = axes
    found = (x == best(x, axis, keepdims=True)) | (x != x)
    return jnp.where(found, lax.broadcasted_iota(index_dtype, x.shape, axis), x.shape[axis]).min(
        axis
    )


def _running(join: Rewrite, x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    rows = jnp.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    for level in range((len(rows) - 1).bit_length()):
        step = 1 << level
        rows = jnp.concatenate([rows[:step], join(rows[:-step], rows[step:])])
    return jnp.moveaxis(rows[:: -1 if reverse else 1], 0, axis)


def _dot(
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


def _integer_power(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0:
        return 1 / _integer_power(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = _integer_power(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _remainder(a: jax.Array, b: jax.Array) -> jax.Array:
    """Of floats, by long division, in which every step is exact. Mosaic has no instruction."""
    if not jnp.issubdtype(a.dtype, np.floating):
        raise NotImplementedError
    defined = jnp.isfinite(a) & (abs(b) > 0)
    left, least = jnp.where(defined, abs(a), 0), jnp.where(defined, abs(b), 1)
    largest = lax.while_loop(
        lambda d: (2 * d <= left).any(), lambda d: jnp.where(2 * d <= left, 2 * d, d), least
    )
    left, _ = lax.while_loop(
        lambda at: (at[0] >= least).any(),
        lambda at: (jnp.where(at[0] >= at[1], at[0] - at[1], at[0]), jnp.maximum(at[1] / 2, least)),
        (left, largest),
    )
    return jnp.where(defined, left * _sign(a), np.nan)


def _select(which: jax.Array, *cases: jax.Array) -> jax.Array:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = jnp.where(which >= i, case, chosen)
    return chosen


def _sign(x: jax.Array) -> jax.Array:
    one = jnp.ones_like(x)
    return jnp.where(x > 0, one, jnp.where(x < 0, -one, x))


def _total_order(x: jax.Array) -> jax.Array:
    """Integers in the order that sorting gives floats, NaN included."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _scan(*operands: Any, jaxpr: Any, length: int, reverse: bool, **params: Any) -> Sequence[Any]:
    fixed, carried = compat.scan_counts(params)
    constants, start = operands[:fixed], operands[fixed:]

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        turn, carry, rows = state
        i = length - 1 - turn if reverse else turn
        inputs = (lax.dynamic_index_in_dim(x, i, keepdims=False) for x in start[carried:])
        results = jaxpr_as_fun(jaxpr)(*constants, *carry, *inputs)
        pairs = zip(rows, results[carried:], strict=True)
        return (
            turn + 1,
            results[:carried],
            [lax.dynamic_update_index_in_dim(*p, i, 0) for p in pairs],
        )

    rows = [jnp.zeros((length, *a.shape), a.dtype) for a in jaxpr.out_avals[carried:]]
    state = jnp.asarray(0, np.int32 if length < 2**31 else np.int64), list(start[:carried]), rows
    _, carry, rows = lax.while_loop(lambda s: s[0] < length, step, state) if length else state
    return [*carry, *rows]


REWRITES: dict[str, Rewrite] = {
    "add_any": jnp.add,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "integer_pow": _integer_power,
    "log2": lambda x, **_: jnp.log(x) / math.log(2),
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "is_finite": lambda x: abs(x) < np.inf,
    "sign": _sign,
    "rem": _remainder,
    "lt_to": lambda a, b: _total_order(a) < _total_order(b),
    "le_to": lambda a, b: _total_order(a) <= _total_order(b),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "select_n": _select,
    "reduce_sum": _sum,
    "reduce_prod": functools.partial(_fold, jnp.multiply, lambda _: 1),
    "reduce_min": functools.partial(_fold, jnp.minimum, lambda dtype: extreme(dtype, True)),
    "reduce_max": functools.partial(_fold, jnp.maximum, lambda dtype: extreme(dtype, False)),
    "reduce_and": functools.partial(
        _fold, jnp.bitwise_and, lambda dtype: np.invert(np.zeros((), dtype))
    ),
    "reduce_or": functools.partial(_fold, jnp.bitwise_or, lambda _: 0),
    "reduce_xor": functools.partial(_fold, jnp.bitwise_xor, lambda _: 0),
    "argmin": functools.partial(_where_is, jnp.min),
    "argmax": functools.partial(_where_is, jnp.max),
    "cumsum": functools.partial(_running, jnp.add),
    "cumprod": functools.partial(_running, jnp.multiply),
    "cummin": functools.partial(_running, jnp.minimum),
    "cummax": functools.partial(_running, jnp.maximum),
    "dot_general": _dot,
    "scan": _scan,
    "dynamic_slice": subscripts.dynamic_slice,
    "dynamic_update_slice": subscripts.dynamic_update_slice,
    "gather": subscripts.gather,
    "scatter": subscripts.overwrite,
    "scatter-add": functools.partial(subscripts.scatter, jnp.add),
    "scatter-sub": functools.partial(subscripts.scatter, jnp.subtract),
    "scatter-mul": functools.partial(subscripts.scatter, jnp.multiply),
    "scatter-min": functools.partial(subscripts.scatter, jnp.minimum),
    "scatter-max": functools.partial(subscripts.scatter, jnp.maximum),
}


def _by_parts(function: Rewrite) -> Rewrite:
    return lambda *zs: lax.complex(function(*(z.real for z in zs)), function(*(z.imag for z in zs)))


def _product(a: jax.Array, b: jax.Array, **_: Any) -> jax.Array:
    return lax.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    """Scaled, so that no square overflows."""
    scale = jnp.maximum(abs(b.real), abs(b.imag))
    x, y = b.real / scale, b.imag / scale
    z, norm = a * lax.complex(x, -y), x * x + y * y
    quotient = lax.complex(z.real / norm / scale, z.imag / norm / scale)
    limit = lax.complex(a.real / scale, a.imag / scale)
    return jnp.where((scale == 0) | (scale == np.inf), limit, quotient)


def _convert(x: jax.Array, *, new_dtype: np.dtype, **_: Any) -> jax.Array:
    if new_dtype.kind != "c":
        return x != 0 if new_dtype == np.bool_ else x.real.astype(new_dtype)
    part = np.finfo(new_dtype).dtype
    return lax.complex(x.real.astype(part), x.imag.astype(part))


def _exp(z: jax.Array, **_: Any) -> jax.Array:
    size = jnp.exp(z.real)
    return lax.complex(size * jnp.cos(z.imag), jnp.where(z.imag == 0, 0, size * jnp.sin(z.imag)))


# In place of those and of `arithmetic.FUNCTIONS`, where an operand or the result is complex.
COMPLEX_REWRITES: dict[str, Rewrite] = {
    "add": _by_parts(jnp.add),
    "sub": _by_parts(jnp.subtract),
    "neg": _by_parts(jnp.negative),
    "mul": _product,
    "div": _quotient,
    "conj": lambda z, **_: lax.complex(z.real, -z.imag),
    "abs": lambda z: jnp.hypot(z.real, z.imag),
    "sign": lambda z: jnp.where(z == 0, z, z / abs(z)),
    "exp": _exp,
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "convert_element_type": _convert,
}
