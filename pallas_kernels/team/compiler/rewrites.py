"""Primitives written in terms of simpler ones. Each takes its primitive's operands and params.

A rewrite raises NotImplementedError for a use of the primitive that it doesn't cover.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import team
from pallas_kernels.team.compiler import (
    float_functions,
    random_bits,
    reductions,
    sorting,
    subscripts,
)
from pallas_kernels.team.compiler.float_functions import total_order
from pallas_kernels.team.compiler.reductions import extreme, fold, in_windows, running

__all__ = ["REWRITES", "Rewrite", "extreme"]

Rewrite = Callable[..., Any]


def _integer_power(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0 and team.is_complex(x.dtype):  # A power that overflowed would have NaN in it.
        return _integer_power(1 / x, y=-y)
    if y < 0:
        return 1 / _integer_power(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    square = lax.square(_integer_power(x, y=y // 2))
    return square * x if y % 2 else square


def _select(which: jax.Array, *cases: jax.Array) -> jax.Array:
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = jnp.where(which >= i, case, chosen)
    return chosen


_lowest, _highest = partial(extreme, highest=False), partial(extreme, highest=True)

REWRITES: dict[str, Rewrite] = {
    "add_any": jnp.add,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "fmuladd": lambda a, b, c, **_: a * b + c,
    "polynomial": lambda x, *rising, **_: jnp.broadcast_arrays(
        float_functions.polynomial(rising[::-1], x), x
    )[0],
    "sinpi": float_functions.sin_pi,
    "cospi": float_functions.cos_pi,
    "exp2m1": lambda x, **_: jnp.where(abs(x) < 1, jnp.expm1(x * math.log(2)), jnp.exp2(x) - 1),
    "log2p1": lambda x, **_: jnp.log1p(x) / math.log(2),
    "integer_pow": _integer_power,
    "log2": lambda x, **_: jnp.log(x) / math.log(2),
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "is_finite": lambda x: abs(x) < np.inf,
    "sign": float_functions.sign,
    "rem": float_functions.remainder,
    "nextafter": float_functions.next_after,
    "reduce_precision": float_functions.reduce_precision,
    "erf_inv": float_functions.erf_inv,
    "bitcast_convert_type": float_functions.resized_bits,
    "eq_to": lambda a, b: total_order(a) == total_order(b),
    "lt_to": lambda a, b: total_order(a) < total_order(b),
    "le_to": lambda a, b: total_order(a) <= total_order(b),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "select_n": _select,
    "reduce": reductions.by_users_join,
    "reduce_sum": reductions.total,
    "reduce_prod": partial(fold, jnp.multiply, lambda _: 1),
    "reduce_min": partial(fold, jnp.minimum, _highest),
    "reduce_max": partial(fold, jnp.maximum, _lowest),
    "reduce_and": partial(fold, jnp.bitwise_and, lambda dtype: np.array(-1).astype(dtype)),
    "reduce_or": partial(fold, jnp.bitwise_or, lambda _: 0),
    "reduce_xor": partial(fold, jnp.bitwise_xor, lambda _: 0),
    "reduce_window": reductions.in_windows_by_users_join,
    "reduce_window_sum": partial(in_windows, jnp.add, lambda _: 0),
    "reduce_window_min": partial(in_windows, jnp.minimum, _highest),
    "reduce_window_max": partial(in_windows, jnp.maximum, _lowest),
    "select_and_gather_add": reductions.at_window_extremes,
    "select_and_scatter_add": reductions.to_window_extremes,
    "argmin": partial(reductions.where_is, jnp.min),
    "argmax": partial(reductions.where_is, jnp.max),
    "cumsum": partial(running, jnp.add),
    "cumprod": partial(running, jnp.multiply),
    "cummin": partial(running, jnp.minimum),
    "cummax": partial(running, jnp.maximum),
    "cumlogsumexp": partial(running, jnp.logaddexp),
    "dot_general": reductions.dot,
    "sort": sorting.sort,
    "top_k": sorting.top_k,
    "dynamic_slice": subscripts.dynamic_slice,
    "dynamic_update_slice": subscripts.dynamic_update_slice,
    "gather": subscripts.gather,
    "scatter": subscripts.overwrite,
    **{name: partial(subscripts.scatter, join) for name, join in subscripts.COMBINERS.items()},
    **random_bits.REWRITES,
}
