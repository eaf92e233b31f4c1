"""`polar`, `pinv` and `lstsq` as differentiable functions of `a`, given its factors.

They don't depend on how vectors turn among themselves, so each follows a whole subspace, in which
the values are a Hermitian matrix M. That is diagonal in value, so solving with it is a division,
and solving implicitly keeps the higher derivatives. No gap within the subspace ever divides.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.linalg.eigen.mixing import Pair
from jaxgpuops.linalg.eigen.undefined import unless_disturbed
from jaxgpuops.linalg.matrices import adjoint, hermitian, on_diagonal, over_real, product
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


@jax.custom_jvp
def _left_side(a: jax.Array, s: jax.Array, u: jax.Array, v: jax.Array) -> Pair:
    """M and U, where a V = U M with V fixed. `a` is not wide, and `s` is infinite if frozen."""
    return _diagonal(s, v), u


@_left_side.defjvp
def _left_side_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Pair, Pair]:
    (a, s, _, v), (m, u) = primals, _left_side(*primals)
    moved = product(tangents[0], v)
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
    return (m, u), (change - product(turn, m), du)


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


@jax.custom_jvp
def _followed(a: jax.Array, factors: Factors, kept: jax.Array) -> Pair:
    """M and Z, in which only the kept values' subspace is followed."""
    k = factors.s.shape[-1]
    return _diagonal(factors.s, factors.u[..., :k, :]), Basis(factors).z


@_followed.defjvp
def _followed_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Pair, Pair]:
    (a, factors, kept), (m, z) = primals, _followed(*primals)
    basis, blocks = Basis(factors), kept[..., :, None] == kept[..., None, :]
    x, n = basis.mixing(a, basis.times(tangents[0], z), m, z, blocks, ~kept)
    return (m, z), (n, basis.vectors(x))


class _Truncated:
    """U M Vᴴ: the part of `a` that has the kept values."""

    def __init__(self, a: jax.Array, factors: Factors, kept: jax.Array):
        self._m, z = _followed(a, factors, kept)
        self.u, self.v = Basis(factors).sides(z)
        self._divisors = jnp.where(kept, factors.s, np.inf)[..., None]

    def solution(self, along: jax.Array) -> jax.Array:
        """For the right sides U `along`."""
        return product(self.v, _solve(functools.partial(product, self._m), along, self._divisors))


def pinv(factors: Factors, a: jax.Array, rtol: jax.Array) -> list[jax.Array]:
    s = factors.s
    part = _Truncated(a, factors, (s > 0) & (s > rtol[..., 0] * s[..., :1]))
    return [part.solution(adjoint(part.u))]


_VALUES = derivative.Options(proper=False, repeated_within=None)


@jax.custom_jvp
def _values(a: jax.Array, factors: Factors) -> jax.Array:
    return factors.s


@_values.defjvp
def _values_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
    a, factors = primals
    return _values(a, factors), derivative.tangents(a, factors, tangents[0], _VALUES, False)[0]


def lstsq(factors: Factors, a: jax.Array, b: jax.Array, rcond: jax.Array) -> list[jax.Array]:
    s = factors.s
    kept = (s > 0) & (s >= rcond[..., 0] * s[..., :1])
    part = _Truncated(a, factors, kept)
    along = product(adjoint(part.u), b)
    residuals = abs_squared(b - product(part.u, jnp.where(kept[..., None], along, 0))).sum(-2)
    batch = residuals.shape[:-1]
    rank = jnp.broadcast_to(kept.sum(-1, np.int32), batch)
    values = jnp.broadcast_to(_values(a, factors), (*batch, s.shape[-1]))
    return [part.solution(along), residuals, rank, values]
