"""The first derivative of one tiny decomposition, as a thread computes it.

It equals `derivative`'s, but looks for ties, and so reads the matrix, only if values are close.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.linalg import linearised
from jaxgpuops.linalg.eigen import cotangents
from jaxgpuops.linalg.eigen.thread_derivative import TIE_REACH
from jaxgpuops.linalg.linearised import Arrays, Wanted
from jaxgpuops.linalg.matrices import adjoint, product
from jaxgpuops.linalg.singular import derivative
from jaxgpuops.linalg.singular.basis import Basis, stacked
from jaxgpuops.linalg.singular.factors import Factors
from pallas_kernels.linalg.routines.arithmetic import times_real
from pallas_kernels.team.compiler import quick


def _is_spread_out(factors: Factors, options: derivative.Options) -> jax.Array:
    """Whether surely no gap or sum of values vanishes, and each has a normal reciprocal."""
    s, info = factors.s, jnp.finfo(factors.s.dtype)
    rounding = TIE_REACH * max(len(factors.u), len(factors.v)) * float(info.eps)
    least = max(rounding, options.repeated_within or 0) * abs(s[0]) + float(info.tiny)
    least_sum = s[-2:-1] + s[-1:] if options.proper else s[-1:]
    spaces = jnp.concatenate([s[:-1] - s[1:], least_sum])
    return (spaces > least).all() & (abs(s[0]) < 0.25 / float(info.tiny))


def _over_gaps(x: jax.Array, gaps: jax.Array, skipped: np.ndarray) -> jax.Array:
    """`gaps` is symmetric apart from its signs."""
    k = len(gaps)
    rows = [
        [
            jnp.zeros((), gaps.dtype) if skipped[i, j] else quick.reciprocal(gaps[i, j])
            for j in range(k)
        ]
        for i in range(k)
    ]
    return jnp.where(skipped, 0, times_real(x, jnp.array(rows)))


def _spread_out(basis: Basis, da: jax.Array) -> tuple[jax.Array, jax.Array]:
    """ds and the coordinates of dZ, by the textbook's quotients."""
    (s, u, vh), k = basis.factors, len(basis.factors.s)
    own, other, da = (
        (u, adjoint(vh), da) if len(u) >= vh.shape[1] else (adjoint(vh), u, adjoint(da))
    )
    moved = product(da, other)
    change = product(adjoint(own), moved)
    row, column = np.indices((k, k))
    half = times_real(change, 0.5)
    together = _over_gaps(half + adjoint(half), s[None] - s[:, None], row >= column)
    apart = _over_gaps(half - adjoint(half), s[None] + s[:, None], row + np.isrealobj(u) > column)
    together, apart = (x - jnp.where(row > column, adjoint(x), 0) for x in (together, apart))
    x = [together, apart if own is u else -apart]
    if len(own) > k:
        shrinks = jnp.stack(list(map(quick.reciprocal, jnp.unstack(s)))) * 0.5**0.5
        x.append(times_real(moved - product(own, change), shrinks[None]))
    return jnp.where(row == column, change.real, 0).sum(0), stacked(*x)


def _vector_tangents(basis: Basis, x: jax.Array) -> list[jax.Array]:
    du, dv = basis.sides(derivative.vector_tangents(basis, basis.z, x))
    return [du, adjoint(dv)]


@dataclasses.dataclass(frozen=True)
class Rule:
    """For `linearised`. Its fixed operands are (a, s, u, vh)."""

    options: derivative.Options

    def tangents(self, fixed: Arrays, da: jax.Array, wanted: Wanted) -> Arrays:
        results = derivative.tangents(
            fixed[0], Factors(*fixed[1:]), da, self.options, any(wanted[1:])
        )
        return list(itertools.compress(results, wanted))

    def tangents_in_thread(self, fixed: Arrays, da: jax.Array, wanted: Wanted) -> Arrays:
        basis = Basis(Factors(*fixed[1:]))

        def spread_out() -> Arrays:
            ds, x = _spread_out(basis, da)
            return list(itertools.compress([ds, *_vector_tangents(basis, x)], wanted))

        if not any(wanted[1:]):
            return spread_out()
        near_ties = functools.partial(self.tangents, fixed, da, wanted)
        return lax.cond(_is_spread_out(basis.factors, self.options), spread_out, near_ties)

    def gradient_in_thread(self, fixed: Arrays, cotangents: Sequence[Any]) -> jax.Array:
        a, basis = fixed[0], Basis(Factors(*fixed[1:]))
        s_bar, *of_vectors = cotangents
        if all(c is None for c in of_vectors):
            return jax.linear_transpose(lambda da: _spread_out(basis, da)[0], a)(s_bar)[0]
        return lax.cond(
            _is_spread_out(basis.factors, self.options),
            functools.partial(_spread_out_gradient, a, basis, s_bar, of_vectors),
            functools.partial(linearised.gradient, self, fixed, cotangents),
        )


def _spread_out_gradient(
    a: jax.Array, basis: Basis, s_bar: jax.Array | None, of_vectors: Sequence[Any]
) -> jax.Array:
    used, linear = [c is not None for c in of_vectors], functools.partial(_spread_out, basis)
    (g,) = jax.linear_transpose(
        lambda x: list(itertools.compress(_vector_tangents(basis, x), used)),
        jax.eval_shape(linear, a)[1],
    )(list(itertools.compress(of_vectors, used)))
    if s_bar is None:
        s_bar, k = jnp.zeros_like(basis.factors.s), g.shape[1]
        is_noise = cotangents.is_noise(g[:k], derivative.cotangent_sizes(g))
        g = stacked(jnp.where(is_noise, 0, g[:k]), g[k:])
    return jax.linear_transpose(linear, a)((s_bar, g))[0]
