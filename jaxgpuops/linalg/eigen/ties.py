"""Finds the eigenvalues that rounding can't tell apart.

No threshold on the gap alone does that. One relative to the largest value swallows distinct small
ones, and one relative to the pair misses zeros that differ by rounding. So each value gets its own
error, from the entries that its vector draws on. The solver's error can be much larger, so the
Rayleigh quotients are compared too, which are free of it to first order.
"""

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


def _overlaps(values: jax.Array, errors: jax.Array) -> jax.Array:
    gaps = jnp.abs(values[..., :, None] - values[..., None, :])
    return gaps <= errors[..., :, None] + errors[..., None, :]


def _quadratic_forms(a: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each column's vᴴ A v, and its variance if each entry of A errs by its own size."""
    v_squared, a_squared = abs_squared(v), abs_squared(a)
    variance = (v_squared * product(a_squared, v_squared)).sum(-2)
    return (v.conj() * product(a, v)).sum(-2).real, variance


def _in_runs(pairs: jax.Array) -> jax.Array:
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
    info = jnp.finfo(w.dtype)
    shrink = 1 / jnp.clip(spectral_radius(w), float(info.tiny), 1 / float(info.tiny))[..., None]
    w, a = w * shrink, a * shrink[..., None].astype(a.dtype)
    on_a, variance = _quadratic_forms(a, v)
    if b is None:
        on_b = abs_squared(v).sum(-2)
    else:
        on_b, of_b = _quadratic_forms(b, v)
        variance += w * w * of_b
    errors = ENTRY_ERROR * float(info.eps) * (jnp.sqrt(variance) + jnp.abs(w))
    correction = on_a - w * on_b
    quotient_errors = errors + QUOTIENT_ERROR * jnp.abs(correction)
    close = _overlaps(w, errors) | _overlaps(w + correction, quotient_errors)
    return leading_square(_in_runs(leading_square(close, sizes, False)), sizes, False)
