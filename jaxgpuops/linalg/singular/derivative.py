"""The derivative of a singular value decomposition: the true one, or NaN where there is none.

It is `eigh`'s, for the operator of `basis`. That has one more kind of tie, between a value and the
negative of one, and then the vectors have no derivative for any caller.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops.linalg.eigen import cotangents
from jaxgpuops.linalg.eigen.derivative import (
    Motion,
    Ties,
    blocks_of,
    with_first_derivatives_only,
    with_real_pivots,
)
from jaxgpuops.linalg.eigen.followed import followed
from jaxgpuops.linalg.eigen.mixing import Pair, with_rows
from jaxgpuops.linalg.eigen.undefined import undefined
from jaxgpuops.linalg.matrices import adjoint, on_diagonal, product
from jaxgpuops.linalg.singular.basis import Basis, stacked
from jaxgpuops.linalg.singular.factors import Factors, tied_pairs, vanishing_sums
from pallas_kernels.linalg.routines.arithmetic import times_real


class Options(NamedTuple):
    proper: bool
    repeated_within: float | None


class _Structure(NamedTuple):
    blocks: jax.Array  # The pairs whose vectors are followed as a basis of their subspace.
    tied: jax.Array  # Those that the caller has not vouched for, and each value with itself.
    frozen: jax.Array  # The values whose vectors have no derivative.

    @classmethod
    def of(cls, a: jax.Array, factors: Factors, options: Options) -> "_Structure":
        tied = tied_pairs(a, factors)
        frozen = (tied & vanishing_sums(a, factors, options.proper)[..., None]).any(-2)
        blocks = blocks_of(factors.s, tied, None, options.repeated_within)
        return cls(
            blocks, tied if options.repeated_within is None else tied & on_diagonal(tied), frozen
        )

    @property
    def pairs(self) -> jax.Array:
        return self.tied & ~on_diagonal(self.tied)

    @property
    def columns(self) -> jax.Array:
        """The values that have only a first derivative."""
        return self.pairs.any(-2) | self.frozen


def cotangent_sizes(g: jax.Array) -> jax.Array:
    """Those that G's first part was rounded at, and then its third part's."""
    k, sizes = g.shape[-1], jnp.abs(g)
    return stacked(sizes[..., :k, :] + sizes[..., k : 2 * k, :], sizes[..., 2 * k :, :])


def _judge(s_bar: jax.Array, g: jax.Array, s: jax.Array, tied: jax.Array, **how: Any) -> Any:
    rows, k = g.shape[-2:]
    _, together, n_bar = cotangents.judge(
        s_bar, with_rows(g, k), s, tied, sizes=cotangent_sizes(g), **how
    )
    if rows > 2 * k or jnp.iscomplexobj(g):
        # U f(s) Vᴴ gives a zero value's vectors no cotangent, but depends on where they go.
        hides_use = ((s == 0) & (s_bar != 0))[..., None, :] & on_diagonal(n_bar)
        n_bar = jnp.where(hides_use, np.nan, n_bar)
    return [s_bar, stacked(together, g[..., k:, :]), with_rows(n_bar, rows)]


_judged_in_reverse = cotangents.define("svd", _judge)


def _value_tangents(basis: Basis, z: jax.Array, moved: jax.Array) -> jax.Array:
    return (basis.sides(z)[0].conj() * basis.sides(moved)[0]).sum(-2).real


def vector_tangents(basis: Basis, z: jax.Array, x: jax.Array) -> jax.Array:
    """From their coordinates. Both vectors of a pair turn to keep the right one's pivot real."""
    pivots = stacked(jnp.zeros_like(basis.factors.u), basis.factors.v)
    return with_real_pivots(z, pivots, basis.vectors(x))


def _mixing(a: jax.Array, moved: jax.Array, z: jax.Array, basis: Basis, found: _Structure) -> Pair:
    m = jnp.where(found.blocks, times_real(product(adjoint(z), basis.times(a, z)), 0.5), 0)
    return basis.mixing(a, moved, m, z, found.blocks, found.frozen)


def _smooth_tangents(
    a: jax.Array, da: jax.Array, solution: Pair, factors: Factors, found: _Structure
) -> Pair:
    basis, (_, z) = Basis(factors), solution
    moved = basis.times(da, z)
    x, _ = _mixing(a, moved, z, basis, found)
    return _value_tangents(basis, z, moved), vector_tangents(basis, z, x)


def _followed(a: jax.Array, factors: Factors, found: _Structure) -> list[jax.Array]:
    """(s, Z) as a smooth function of `a`, in which the vectors of a block don't turn together."""
    return followed(_smooth_tangents, a, (factors.s, Basis(factors).z), factors, found)


def _as_factors(basis: Basis, s: jax.Array, z: jax.Array) -> list[jax.Array]:
    u, v = basis.sides(z)
    return [s, u, adjoint(v)]


@functools.partial(jax.jit, static_argnames=("options", "vectors"))
def tangents(
    a: jax.Array, factors: Factors, da: jax.Array, options: Options, vectors: bool
) -> list[jax.Array]:
    """Of s, and then of U and Vᴴ if asked. `factors` are those of `stop_gradient(a)`."""
    basis, found = Basis(factors), _Structure.of(a, factors, options)
    s, z = _followed(a, factors, found)
    moved = basis.times(da, z)
    ds, dz, coupling = _value_tangents(basis, z, moved), jnp.zeros_like(z), jnp.zeros_like(z)
    if vectors:
        x, n = _mixing(a, moved, z, basis, found)
        constants = basis.coordinates(z), factors.s, found.tied
        ds, x = _judged_in_reverse(ds, x, with_rows(n, x.shape[-2]), *constants)
        dz = vector_tangents(basis, z, x) - undefined(found.frozen, moved, when="always")
        coupling = with_rows(jnp.where(found.pairs, n, 0), z.shape[-2])
    tied = Ties(found.columns, coupling, moved, basis.times(a, basis.z))
    _, results = Motion(s, z, ds, dz, tied).finished(None, vectors)
    return _as_factors(basis, *results) if vectors else results


@functools.partial(jax.jit, static_argnames="options")
def results(a: jax.Array, factors: Factors, options: Options) -> list[jax.Array]:
    """The factors, ready for an outer derivative."""
    basis, found = Basis(factors), _Structure.of(a, factors, options)
    s, z = _followed(a, factors, found)
    return _as_factors(
        basis, *with_first_derivatives_only(s, z, found.columns, basis.times(a, basis.z))
    )
