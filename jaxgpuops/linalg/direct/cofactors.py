"""The gradient of the determinant, for singular matrices too.

It is not det(A) times A⁻¹. Near a singular matrix both are rounding, which cancels only if they
come from the very same elimination.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.choice import Implementation
from jaxgpuops.linalg.direct.rules import lower_part, one_or_nan
from jaxgpuops.linalg.direct.solve import solved
from jaxgpuops.linalg.eigen.followed import followed
from jaxgpuops.linalg.matrices import on_diagonal, row_and_column
from pallas_kernels.linalg.routines import exponents
from pallas_kernels.linalg.routines.determinant import is_odd, with_rows_in_range
from pallas_kernels.linalg.routines.entries import all_finite

# Up to here a cofactor's own formula is as accurate as the matrix allows, and has every derivative.
EXPANDED_ORDER = 3


def cofactors(a: jax.Array, implementation: Implementation) -> jax.Array:
    found = _expanded(a) if a.shape[-1] <= EXPANDED_ORDER else _adjugate(a, implementation).mT
    return found * one_or_nan(all_finite(a), a.dtype)


def _expanded(a: jax.Array) -> jax.Array:
    def shifted(rows: int, columns: int) -> jax.Array:
        return jnp.roll(a, (-rows, -columns), (-2, -1))

    if a.shape[-1] == 1:
        return jnp.ones_like(a)
    if a.shape[-1] == 2:
        return jnp.where(on_diagonal(a), shifted(1, 1), -shifted(1, 1))
    return shifted(1, 1) * shifted(2, 2) - shifted(1, 2) * shifted(2, 1)


def _tangent_times(x: jax.Array, dx: jax.Array, _: Any, factor: jax.Array) -> list[jax.Array]:
    return [dx * factor]


def _with_tangent_times(x: jax.Array, factor: jax.Array) -> jax.Array:
    return followed(_tangent_times, x, [lax.stop_gradient(x)], factor)[0]


def _diagonal(a: jax.Array) -> jax.Array:
    return jnp.where(on_diagonal(a), a, 0).sum(-1)


def _has_sound_pivots(factors: jax.Array) -> jax.Array:
    """Whether each but the last keeps half its digits. Higher derivatives divide by them."""
    sizes = jnp.abs(lax.stop_gradient(factors))
    subtracted = (lower_part(sizes, diagonal=False) * sizes.mT).sum(-1)
    sound = _diagonal(sizes) > float(np.finfo(factors.dtype).eps) ** 0.5 * subtracted
    return sound[..., :-1].all(-1)[..., None, None]


def _products_of_the_others(leading: jax.Array, last: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each pivot, and an exponent that is left out of them all lest they underflow.

    The last pivot, which is zero in most singular matrices, divides nothing.
    """
    mantissa, exponent = (x[..., None] for x in exponents.product(leading))
    (own, own_exponents), (last, last_exponent) = exponents.split(leading), exponents.split(last)
    mantissas = jnp.concatenate([mantissa / own * last, mantissa], -1)
    sizes = jnp.concatenate([exponent - own_exponents + last_exponent, exponent], -1)
    left_out = jnp.minimum(sizes.max(-1, keepdims=True) - np.finfo(last.dtype).minexp // 2, 0)
    return exponents.joined(mantissas, sizes - left_out), left_out


def _adjugate(a: jax.Array, implementation: Implementation) -> jax.Array:
    """With P A = L U it is ± adj(U) L⁻¹ P, and adj(U) is a back substitution with no division.

    Rows of U are first divided by their pivots, which leaves ones and zeros on the diagonal. Each
    term of the substitution then has the diagonal entries that it skips as factors, so it is
    dropped if it skips a zero.
    """
    a, excess = with_rows_in_range(a)
    factors, swaps, origins = lax.linalg.lu(a)
    # Both ends are marked, or the selects between them would turn some NaN into false zeros.
    mark = one_or_nan(_has_sound_pivots(factors), a.dtype)
    factors = _with_tangent_times(factors, mark)
    pivots, (_, column) = _diagonal(factors), row_and_column(a)
    is_zero = (pivots == 0) & (column[..., 0, :] < a.shape[-1] - 1)
    zeros_so_far = jnp.cumsum(is_zero, -1, np.int32)
    zeros_before = zeros_so_far - is_zero.astype(np.int32)
    divisors = jnp.where(pivots == 0, 1, pivots)

    weights, left_out = _products_of_the_others(divisors[..., :-1], pivots[..., -1:])
    weights = jnp.where(is_odd(swaps)[..., None], -weights, weights)
    weights = jnp.where(zeros_so_far == zeros_so_far[..., -1:], weights, 0)
    skips_no_zero = zeros_before[..., None, :] == zeros_so_far[..., :, None]
    upper = jnp.where(skips_no_zero, factors / divisors[..., None], 0)

    permutation = (origins[..., None] == column).astype(a.dtype)
    y = solved(factors, permutation, "lower", implementation, unit_diagonal=True)
    x = solved(upper, weights[..., None] * y, "upper", implementation, unit_diagonal=True)
    mantissas, sizes = exponents.split(jnp.where(zeros_before[..., None] == 0, x, 0))
    sizes += left_out[..., None] + excess.sum(-2, np.int32, keepdims=True) - excess.mT
    return _with_tangent_times(exponents.joined(mantissas, sizes), mark)
