"""The determinant, as the product of an elimination's pivots."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.routines import exponents, limits
from pallas_kernels.linalg.routines.arithmetic import abs_squared, times_real
from pallas_kernels.linalg.routines.entries import all_finite, nan_unless
from pallas_kernels.linalg.routines.lu import lu


def is_odd(swaps: jax.Array) -> jax.Array:
    """Whether a permutation is, given the row with which each row changed places."""
    places = lax.broadcasted_iota(swaps.dtype, swaps.shape, swaps.ndim - 1)
    return (swaps != places).sum(-1, np.int32) & 1 == 1


def with_rows_in_range(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The matrix, and a column of the exponents that were taken out of its rows."""
    excess = scaling.row_excess(exponents.largest(a, -1), a.dtype)
    return times_real(a, scaling.power_of_two(-excess, a.dtype)), excess


def by_elimination(
    pivots_and_swaps: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    a: jax.Array,
    logarithm: bool,
) -> list[jax.Array]:
    """The determinant, or its sign and the logarithm of its size. Any leading axes are a batch."""
    if a.shape[-1] == 0:
        one = jnp.ones(a.shape[:-2], a.dtype)
        return [one, jnp.zeros_like(one.real)] if logarithm else [one]
    a, excess = with_rows_in_range(a)
    pivots, swaps = pivots_and_swaps(a)
    mantissa, exponent = exponents.product(pivots)
    mantissa = jnp.where((pivots == 0).any(-1), 0, jnp.where(is_odd(swaps), -mantissa, mantissa))
    mantissa = nan_unless(all_finite(a)[..., 0, 0], mantissa)
    exponent += excess.sum((-2, -1), np.int32)
    if not logarithm:
        return [exponents.joined(mantissa, exponent)]
    if jnp.iscomplexobj(a):
        size = jnp.sqrt(abs_squared(mantissa))
        sign = times_real(mantissa, 1 / jnp.where(size == 0, 1, size))
    else:
        size, sign = jnp.abs(mantissa), jnp.sign(mantissa)
    return [sign, jnp.log(size) + exponent.astype(size.dtype) * math.log(2)]


def _pivots_and_swaps(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    factors, swaps, _ = lu(a)
    return jnp.stack([factors[k, k] for k in range(len(a))]), swaps


def determinant_operation(a: jax.Array, *, logarithm: bool) -> list[jax.Array]:
    limits.check_fits("det", a.shape, a.dtype)
    return by_elimination(_pivots_and_swaps, a, logarithm)
