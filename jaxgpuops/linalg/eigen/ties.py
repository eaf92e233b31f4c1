"""Finds the eigenvalues that rounding can't tell apart.

No threshold on the gap alone does that. One relative to the largest value swallows distinct small
ones, and one relative to the pair misses zeros that differ by rounding. So each value gets its own
error, from the entries that its vector draws on. The solver's error can be much larger, so the
Rayleigh quotients are compared too, which are free of it to first order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops.linalg.eigen.radius import spectral_radius
from jaxgpuops.linalg.eigen.sizes import leading_square
from jaxgpuops.linalg.matrices import product, row_and_column
from pallas_kernels.linalg.routines.arithmetic import abs_squared

# Less of either misses repeated values of rotated matrices, and more takes in distinct ones.
ENTRY_ERROR = 4  # In ε.
QUOTIENT_ERROR = 0.125  # As a share of the solver's error.


class Estimates(NamedTuple):
    """Each value as solved and as a Rayleigh quotient, and the error of each."""

    values: jax.Array
    errors: jax.Array
    quotients: jax.Array
    quotient_errors: jax.Array

    @classmethod
    def of(cls, values: jax.Array, variance: jax.Array, correction: jax.Array) -> "Estimates":
        eps = float(jnp.finfo(values.dtype).eps)
        errors = ENTRY_ERROR * eps * (jnp.sqrt(variance) + jnp.abs(values))
        quotient_errors = errors + QUOTIENT_ERROR * jnp.abs(correction)
        return cls(values, errors, values + correction, quotient_errors)

    def overlaps(self, sign: int = 1) -> jax.Array:
        """Whether each may equal `sign` times each other."""

        def within(values: jax.Array, errors: jax.Array) -> jax.Array:
            gaps = jnp.abs(values[..., :, None] - sign * values[..., None, :])
            return gaps <= errors[..., :, None] + errors[..., None, :]

        return within(self.values, self.errors) | within(self.quotients, self.quotient_errors)


def near_one(w: jax.Array, a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A matrix's values and the matrix, scaled to keep their squares in range."""
    tiny = float(jnp.finfo(w.dtype).tiny)
    shrink = 1 / jnp.clip(spectral_radius(w), tiny, 1 / tiny)[..., None]
    return w * shrink, a * shrink[..., None].astype(a.dtype)


def forms(u: jax.Array, a: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each column's uᴴ A v, and its variance if each entry of A errs by its own size."""
    variance = (abs_squared(u) * product(abs_squared(a), abs_squared(v))).sum(-2)
    return (u.conj() * product(a, v)).sum(-2).real, variance


def in_runs(pairs: jax.Array) -> jax.Array:
    """Whether i and j lie in one run of neighbours, where each pair joins all that it spans."""
    # Scans would do less work, but these sums and extremes fuse with their neighbours.
    row, column = row_and_column(pairs)
    first_partner = jnp.where(pairs, row, column).min(-2)[..., None]
    starts_run = ((row < column) | (first_partner >= column)).all(-2)[..., None]
    run = (starts_run & (row <= column)).sum(-2, np.int32)
    return run[..., :, None] == run[..., None, :]


def tied_pairs(
    w: jax.Array, v: jax.Array, sizes: jax.Array | None, a: jax.Array, b: jax.Array | None = None
) -> jax.Array:
    """Among the solutions of A v = w B v. Each is tied to itself, unless it is padding.

    B's diagonal must be near 1, to keep the squares in range.
    """
    w, a = near_one(w, a)
    on_a, variance = forms(v, a, v)
    if b is None:
        on_b = abs_squared(v).sum(-2)
    else:
        on_b, of_b = forms(v, b, v)
        variance += w * w * of_b
    close = Estimates.of(w, variance, on_a - w * on_b).overlaps()
    return leading_square(in_runs(leading_square(close, sizes, False)), sizes, False)
