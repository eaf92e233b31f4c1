"""Small operations on batches of matrices, in plain lax."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Up to here a product is elementwise work that fuses; cuBLAS is slow on tiny matrices.
FUSED_ORDER = 16


def product(a: jax.Array, b: jax.Array, fused_order: int = FUSED_ORDER) -> jax.Array:
    if isinstance(a.shape[-1], int) and a.shape[-1] <= fused_order:
        return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)
    return jnp.matmul(a, b, precision="highest")


def chained_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """One of a chain. Fused at order 16, a chain takes 10 to 30 s to compile and is no faster."""
    return product(a, b, fused_order=15)


def over_real(a: jax.Array, divisor: jax.Array) -> jax.Array:
    return lax.complex(a.real / divisor, a.imag / divisor) if jnp.iscomplexobj(a) else a / divisor


def adjoint(a: jax.Array) -> jax.Array:
    return a.mT.conj()


def row_and_column(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each entry's indices, in arrays that broadcast against `a`."""
    shape = (1,) * (a.ndim - 2) + a.shape[-2:]
    row, column = (lax.broadcasted_iota(np.int32, shape, a.ndim - i) for i in (2, 1))
    return row, column


def on_diagonal(a: jax.Array) -> jax.Array:
    return jnp.equal(*row_and_column(a))


def hermitian(a: jax.Array, triangle: str | None) -> jax.Array:
    """The matrix that triangle "L" or "U" of `a` stands for; with None, the mean of the two."""
    if triangle is None:
        return a / 2 + adjoint(a) / 2
    lower, upper = (a, adjoint(a)) if triangle == "L" else (adjoint(a), a)
    row, column = row_and_column(a)
    return jnp.where(row == column, a.real.astype(a.dtype), jnp.where(row > column, lower, upper))


def is_largest(scores: jax.Array) -> jax.Array:
    """Marks the largest entry of each column, the first if there is a tie."""
    row, _ = row_and_column(scores)
    return row == lax.argmax(scores, scores.ndim - 2, np.int32)[..., None, :]


def with_positive_pivots(v: jax.Array) -> jax.Array:
    """Turns each column's phase so that its largest entry is real and positive."""
    pivots = is_largest(jnp.abs(lax.stop_gradient(v)))
    pivot = jnp.where(pivots, v, 0).sum(-2, keepdims=True)
    if not jnp.iscomplexobj(v):
        return jnp.where(pivot < 0, -v, v)
    pivot = jnp.where(pivot == 0, 1, pivot)
    v *= pivot.conj() / jnp.abs(pivot).astype(v.dtype)
    return jnp.where(pivots, v.real.astype(v.dtype), v)
