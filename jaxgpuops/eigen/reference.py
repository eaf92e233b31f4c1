"""Eigendecomposition by `lax.linalg.eigh`, with this project's scaling, signs and NaN handling."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# For one call of cuSOLVER, which fails to size its workspace for 2.1 million 2 x 2 matrices, or for
# a million of 32 x 32.
LARGEST_BATCH = 2**20
MOST_ENTRIES = 2**28


def hermitian(a: jax.Array, triangle: str | None) -> jax.Array:
    """The matrix that triangle "L" or "U" of `a` stands for; with None, the mean of the two."""
    adjoint = a.mT.conj()
    if triangle is None:
        return a / 2 + adjoint / 2
    lower, upper = (a, adjoint) if triangle == "L" else (adjoint, a)
    square = (1,) * (a.ndim - 2) + a.shape[-2:]
    row, column = (
        lax.broadcasted_iota(np.int32, square, axis) for axis in (a.ndim - 2, a.ndim - 1)
    )
    return jnp.where(row == column, a.real.astype(a.dtype), jnp.where(row > column, lower, upper))


def is_pivot(v: jax.Array) -> jax.Array:
    """Marks the largest entry of each column, the first if there is a tie."""
    rows = lax.broadcasted_iota(np.int32, v.shape, v.ndim - 2)
    return rows == jnp.argmax(jnp.abs(v), -2, keepdims=True).astype(np.int32)


def eigh(a: jax.Array, *, triangle: str | None, vectors: bool) -> list[jax.Array]:
    if 0 in a.shape:
        return [jnp.zeros(a.shape[:-1], a.real.dtype), a][: 1 + vectors]
    if triangle:
        a = hermitian(a, triangle)
    # Scaling by a power of two is exact, and keeps the solver from overflow and underflow.
    info = jnp.finfo(a.dtype)
    finite = jnp.isfinite(a).all((-2, -1), keepdims=True)
    a = jnp.where(finite, a, 0)
    largest = jnp.maximum(jnp.abs(a.real), jnp.abs(a.imag)).max((-2, -1), keepdims=True)
    exponent = jnp.clip(jnp.frexp(largest)[1], info.minexp, -info.minexp)
    up, down = (_power_of_two(e, largest.dtype) for e in (exponent, -exponent))
    v, w = _solve(hermitian(a * down, None))

    w = jnp.where(finite[..., 0], w * up[..., 0], np.nan)
    if not vectors:
        return [w]
    pivots = is_pivot(v)
    pivot = jnp.where(pivots, v, 0).sum(-2, keepdims=True)
    v = jnp.where(pivots, jnp.abs(pivot), v * jnp.sign(pivot).conj())
    return [w, jnp.where(finite, v, np.nan)]


def _solve(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    solve = functools.partial(lax.linalg.eigh, symmetrize_input=False)
    if not isinstance(a.size, int):
        return solve(a)
    batch, part = math.prod(a.shape[:-2]), min(LARGEST_BATCH, MOST_ENTRIES // a.shape[-1] ** 2 or 1)
    if batch <= part:
        return solve(a)
    v, w = lax.map(solve, a.reshape(batch, *a.shape[-2:]), batch_size=part)
    return v.reshape(a.shape), w.reshape(a.shape[:-1])


def _power_of_two(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    """From its bits, because pow and exp2 need not be exact."""
    info = jnp.finfo(dtype)
    field = exponent.astype(f"int{info.bits}") + (info.maxexp - 1)
    return lax.bitcast_convert_type(field << info.nmant, dtype)
