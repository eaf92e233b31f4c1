"""A v = w B v, as the ordinary problem of X A Xᴴ, where X is the inverse of B's Cholesky factor."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.sharding import call_with_auto_axes
from jaxgpuops.eigen.matrices import (
    adjoint,
    hermitian,
    leading_square,
    on_diagonal,
    product,
    row_and_column,
    with_positive_pivots,
)

# Elimination takes a pass through memory for each column, so past here it is cuSOLVER's job.
ELIMINATED_ORDER = 8


def _eliminate(b: jax.Array, identity: jax.Array) -> jax.Array:
    """X by the row operations that make B triangular, in elementwise work that fuses."""
    row, _ = row_and_column(b)
    x = identity
    for j in range(b.shape[-1]):
        pivot = b[..., j : j + 1, j : j + 1].real
        factor = lax.rsqrt(jnp.where(pivot > 0, pivot, -1)).astype(b.dtype)
        below = jnp.where(row > j, b[..., :, j : j + 1] * factor, 0)
        finished = x[..., j : j + 1, :] * factor
        b, x = b - below * adjoint(below), jnp.where(row == j, finished, x - below * finished)
    return x


def _inverse_factor(b: jax.Array, sizes: jax.Array | None) -> jax.Array:
    identity = on_diagonal(b).astype(b.dtype)
    b = leading_square(b, sizes, identity)
    if isinstance(b.shape[-1], int) and b.shape[-1] <= ELIMINATED_ORDER:
        x = _eliminate(b, identity)
    else:
        factor = lax.linalg.cholesky(b, symmetrize_input=False)
        x = lax.linalg.triangular_solve(
            factor, identity + jnp.zeros_like(b), left_side=True, lower=True
        )
    finite = jnp.isfinite(b).all((-2, -1), keepdims=True)
    # A NaN constant would trip jax_debug_nans, so here as in elimination it is the root of -1.
    nan = jnp.sqrt(jnp.where(finite, 1, -1).astype(np.finfo(b.dtype).dtype))
    return jnp.where(finite, x, nan.astype(x.dtype))


@functools.partial(jax.jit, static_argnames="triangle")
def to_ordinary(
    a: jax.Array, b: jax.Array, sizes: jax.Array | None, triangle: str | None
) -> tuple[jax.Array, jax.Array]:
    """The ordinary problem and X. They hold NaN where B is not finite and positive definite."""

    def reduce(a: jax.Array, b: jax.Array, sizes: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        x = _inverse_factor(hermitian(b, triangle), sizes)
        return product(product(x, leading_square(hermitian(a, triangle), sizes)), adjoint(x)), x

    return call_with_auto_axes(reduce, a.ndim - 2, a, b, sizes)


@jax.jit
def original_vectors(v: jax.Array, x: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """With vᴴ B v = 1."""
    return leading_square(with_positive_pivots(product(adjoint(x), v)), sizes)
