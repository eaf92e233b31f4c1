"""The derivative of an eigendecomposition, finite at repeated eigenvalues."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.eigen.reference import hermitian, is_pivot

# Up to here a product is elementwise work that fuses; cuBLAS is slow on tiny matrices.
FUSED_ORDER = 8


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    if a.shape[-1] <= FUSED_ORDER:
        return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)
    return jnp.matmul(a, b, precision="highest")


def _mixing(w: jax.Array, a_in_basis: jax.Array, da_in_basis: jax.Array) -> jax.Array:
    """X with dV = V X: it solves X M - M X = Vᴴ dA V between distinct values, and is else zero.

    M is diag(w) in value. Its blocks at repeated values have derivatives off the diagonal, though,
    and a simple vector's higher derivatives depend on those. Solving implicitly keeps them.
    """
    n, dtype = w.shape[-1], da_in_basis.dtype
    gaps = w[..., None, :] - w[..., :, None]
    tolerance = 8 * n * jnp.finfo(w.dtype).eps * jnp.abs(w).max(-1)[..., None, None]
    repeated = jnp.abs(gaps) <= tolerance
    gaps = jnp.where(repeated, 1, gaps).astype(dtype)
    blocks = jnp.where(repeated, a_in_basis, 0)

    def commutator(x: jax.Array) -> jax.Array:
        apart = jnp.where(repeated, 0, x)
        return jnp.where(repeated, x, _product(apart, blocks) - _product(blocks, apart))

    def solve(_: object, right_side: jax.Array) -> jax.Array:
        return right_side / gaps

    return lax.custom_linear_solve(commutator, jnp.where(repeated, 0, da_in_basis), solve, solve)


@functools.partial(jax.jit, static_argnames=("triangle", "vectors"))
def tangents(
    a: jax.Array, da: jax.Array, w: jax.Array, v: jax.Array, *, triangle: str | None, vectors: bool
) -> list[jax.Array]:
    """Of the values, and then of the vectors if asked."""
    moved = _product(hermitian(da, triangle), v)
    dw = (v.conj() * moved).sum(-2).real
    if not vectors:
        return [dw]
    adjoint = v.mT.conj()
    a_in_basis = _product(adjoint, _product(hermitian(a, triangle), v))
    dv = _product(v, _mixing(w, a_in_basis, _product(adjoint, moved)))
    if jnp.issubdtype(v.dtype, np.complexfloating):
        # Turns each vector's phase so that its largest entry stays real.
        pivots = is_pivot(lax.stop_gradient(v))
        drift, size = (jnp.where(pivots, x, 0).sum(-2, keepdims=True) for x in (dv.imag, v.real))
        dv -= v * (drift / size).astype(v.dtype) * 1j
    return [dw, dv]
