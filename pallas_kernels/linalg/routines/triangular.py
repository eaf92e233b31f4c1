"""Solves with a triangular matrix, by substitution."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.linalg.routines.arithmetic import quotient


@functools.partial(jax.jit, static_argnames=("lower", "unit_diagonal"))
def solve_triangular(
    a: jax.Array, b: jax.Array, *, lower: bool, unit_diagonal: bool = False
) -> jax.Array:
    """The matrix x of a @ x = b, which is not finite if a is singular. Reads one triangle of a."""
    if not lower:
        a, b = jnp.flip(a), jnp.flip(b, 0)
    rows = []
    for k in range(len(a)):
        rows.append(b[:1] if unit_diagonal else quotient(b[:1], a[k, k]))
        b = b[1:] - a[k + 1 :, k : k + 1] * rows[k]
    return jnp.concatenate(rows if lower else rows[::-1])
