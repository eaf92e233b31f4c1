"""The derivative of an eigendecomposition, finite at repeated eigenvalues."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops.eigen.matrices import (
    adjoint,
    hermitian,
    is_largest,
    leading_square,
    leading_values,
    product,
    rounding_error,
)


def _mixing(
    w: jax.Array, a_in_basis: jax.Array, da_in_basis: jax.Array, sizes: jax.Array | None
) -> jax.Array:
    """X with dV = V X: it solves X M - M X = Vᴴ dA V between distinct values, and is else zero.

    M is diag(w) in value. Its blocks at repeated values have derivatives off the diagonal, though,
    and a simple vector's higher derivatives depend on those. Solving implicitly keeps them.
    """
    gaps = w[..., None, :] - w[..., :, None]
    repeated = jnp.abs(gaps) <= 8 * rounding_error(w, sizes)[..., None]
    gaps = jnp.where(repeated, 1, gaps).astype(da_in_basis.dtype)
    blocks = jnp.where(repeated, a_in_basis, 0)

    def commutator(x: jax.Array) -> jax.Array:
        apart = jnp.where(repeated, 0, x)
        return jnp.where(repeated, x, product(apart, blocks) - product(blocks, apart))

    def solve(_: object, right_side: jax.Array) -> jax.Array:
        return right_side / gaps

    return lax.custom_linear_solve(commutator, jnp.where(repeated, 0, da_in_basis), solve, solve)


@functools.partial(jax.jit, static_argnames=("triangle", "vectors"))
def tangents(
    a: jax.Array,
    da: jax.Array,
    w: jax.Array,
    v: jax.Array,
    sizes: jax.Array | None = None,
    *,
    triangle: str | None,
    vectors: bool,
) -> list[jax.Array]:
    """Of the values, and then of the vectors if asked."""
    a, da = (leading_square(hermitian(x, triangle), sizes) for x in (a, da))
    moved = product(da, v)
    dw = leading_values((v.conj() * moved).sum(-2).real, sizes)
    if not vectors:
        return [dw]
    a_in_basis = product(adjoint(v), product(a, v))
    dv = product(v, _mixing(w, a_in_basis, product(adjoint(v), moved), sizes))
    if jnp.iscomplexobj(v):
        # Turns each vector's phase so that its largest entry stays real. Among entries of one size,
        # that is the one with the largest real part.
        pivots = is_largest(lax.stop_gradient(v.real))
        drift, size = (jnp.where(pivots, x, 0).sum(-2, keepdims=True) for x in (dv.imag, v.real))
        dv -= v * (drift / jnp.where(size == 0, 1, size)).astype(v.dtype) * 1j
    return [dw, leading_square(dv, sizes)]
