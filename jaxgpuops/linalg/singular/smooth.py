"""`polar`, `pinv` and `lstsq` as differentiable functions of `a`, given its factors.

They don't depend on how vectors turn among themselves, so each follows a whole subspace, in which
the values are a Hermitian matrix M. That is diagonal in value, so solving with it is a division,
and solving implicitly keeps the higher derivatives. No gap within the subspace ever divides.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.linalg.eigen.followed import followed
from jaxgpuops.linalg.eigen.mixing import Pair
from jaxgpuops.linalg.eigen.undefined import unless_disturbed
from jaxgpuops.linalg.matrices import adjoint, hermitian, on_diagonal, over_real
from jaxgpuops.linalg.matrices import chained_product as product
from jaxgpuops.linalg.singular import derivative
from jaxgpuops.linalg.singular.basis import Basis
from jaxgpuops.linalg.singular.factors import Factors, vanishing_sums
from pallas_kernels.linalg.routines.arithmetic import abs_squared, times_real


def _solve(operator: Callable[..., jax.Array], b: jax.Array, divisors: jax.Array) -> jax.Array:
    """For an operator whose value multiplies by `divisors`. An infinite one gives zero."""

    def divide(_: object, x: jax.Array) -> jax.Array:
        return over_real(x, divisors)

    return lax.custom_linear_solve(operator, b, divide, divide)


def _diagonal(s: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.where(on_diagonal(like), s[..., None, :], 0).astype(like.dtype)


def _left_side(a: jax.Array, s: jax.Array, u: jax.Array, v: jax.Array) -> list[jax.Array]:
    """M and U, where A V = U M with V fixed. A is not wide."""
    return followed(_left_tangents, a, (_diagonal(s, v), u), s, v)


def _left_tangents(a: jax.Array, da: jax.Array, left: Pair, s: jax.Array, v: jax.Array) -> Pair:
    (m, u), moved = left, product(da, v)
    change, half = product(adjoint(u), moved), s / 2
    sums = half[..., :, None] + half[..., None, :]
    has_no_turn = sums <= 0 if jnp.iscomplexobj(a) else (sums <= 0) | on_diagonal(sums)
    turn = _solve(
        lambda x: times_real(product(m, x) + product(x, m), 0.5),
        times_real(change - adjoint(change), 0.5),
        jnp.where(has_no_turn, np.inf, sums),
    )
    du = product(u, turn)
    if a.shape[-2] != a.shape[-1]:
        divisors = jnp.where(s <= 0, np.inf, s)[..., None, :]
        du += _solve(lambda x: product(x, m), moved - product(u, change), divisors)
    return change - product(turn, m), du


def polar(factors: Factors, a: jax.Array, *, side: str, proper: bool) -> list[jax.Array]:
    s, u, v = factors.s, factors.u, factors.v
    if a.shape[-2] < a.shape[-1]:
        m, v = _left_side(adjoint(a), s, v, u)
    else:
        m, u = _left_side(a, s, u, v)
    axes = v if side == "right" else u
    results = product(u, adjoint(v)), hermitian(product(product(axes, m), adjoint(axes)), "U")
    is_not_unique = vanishing_sums(a, factors, proper).any(-1, keepdims=True)
    return [unless_disturbed(x, is_not_unique, a) for x in results]


def _kept_tangents(
    a: jax.Array, da: jax.Array, part: Pair, factors: Factors, kept: jax.Array
) -> Pair:
    """Of M and Z, in which only the kept values' subspace is followed."""
    (m, z), basis, blocks = part, Basis(factors), kept[..., :, None] == kept[..., None, :]
    x, n = basis.mixing(a, basis.times(da, z), m, z, blocks, ~kept)
    return n, basis.vectors(x)


class _Truncated:
    """U M Vᴴ: the part of `a` that has the kept values."""

    def __init__(self, a: jax.Array, factors: Factors, kept: jax.Array):
        *batch, k = kept.shape  # One matrix may have several cutoffs.
        a, factors = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :])), (a, factors)
        )
        basis, m = Basis(factors), _diagonal(factors.s, factors.u[..., :k, :])
        self._m, z = followed(_kept_tangents, a, (m, basis.z), factors, kept)
        self.u, self.v = basis.sides(z)
        self._divisors = jnp.where(kept, factors.s, np.inf)[..., None]

    def solution(self, along: jax.Array) -> jax.Array:
        """For the right sides U `along`."""
        return product(self.v, _solve(functools.partial(product, self._m), along, self._divisors))


def pinv(factors: Factors, a: jax.Array, rtol: jax.Array) -> list[jax.Array]:
    s = factors.s
    part = _Truncated(a, factors, (s > 0) & (s > rtol[..., 0] * s[..., :1]))
    return [part.solution(adjoint(part.u))]


def _value_tangents(a: jax.Array, da: jax.Array, _: Any, factors: Factors) -> list[jax.Array]:
    options = derivative.Options(proper=False, repeated_within=None)
    return derivative.tangents(a, factors, da, options, vectors=False)


def lstsq(factors: Factors, a: jax.Array, b: jax.Array, rcond: jax.Array) -> list[jax.Array]:
    s = factors.s
    kept = (s > 0) & (s >= rcond[..., 0] * s[..., :1])
    part = _Truncated(a, factors, kept)
    along = product(adjoint(part.u), b)
    residuals = abs_squared(b - product(part.u, jnp.where(kept[..., None], along, 0))).sum(-2)
    batch = residuals.shape[:-1]
    rank = jnp.broadcast_to(kept.sum(-1, np.int32), batch)
    (s,) = followed(_value_tangents, a, [s], factors)
    return [part.solution(along), residuals, rank, jnp.broadcast_to(s, (*batch, s.shape[-1]))]
