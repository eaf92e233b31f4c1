"""Finds the eigenvalues that rounding can't tell apart.

No threshold on the gap alone does that. One relative to the largest value swallows distinct small
ones, and one relative to the pair misses zeros that differ by rounding. So each value gets its own
error: the solver's, which is measured, and that of the entries which its vector draws on.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops.eigen.matrices import leading_values, product, row_and_column, spectral_radius

# In ε. Less misses repeated values of rotated matrices, and more takes in distinct ones.
ENTRY_ERROR = 4


def _quadratic_forms(a: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each column's vᴴ A v, and its variance if each entry of A errs by its own size."""
    v_squared, a_squared = (jnp.square(jnp.abs(x)) for x in (v, a))
    variance = (v_squared * product(a_squared, v_squared)).sum(-2)
    return (v.conj() * product(a, v)).sum(-2).real, variance


def value_errors(w: jax.Array, v: jax.Array, a: jax.Array, b: jax.Array | None = None) -> jax.Array:
    """Of the solutions of A v = w B v. B's diagonal must be near 1, to keep squares in range."""
    info = jnp.finfo(w.dtype)
    unit = jnp.clip(spectral_radius(w), float(info.tiny), 1 / float(info.tiny))[..., None]
    w, a = w * (1 / unit), a * (1 / unit)[..., None].astype(a.dtype)
    on_a, variance = _quadratic_forms(a, v)
    if b is None:
        on_b = jnp.square(jnp.abs(v)).sum(-2)
    else:
        on_b, of_b = _quadratic_forms(b, v)
        variance += w * w * of_b
    of_entries = ENTRY_ERROR * float(info.eps) * (jnp.sqrt(variance) + jnp.abs(w))
    return (2 * jnp.abs(on_a - w * on_b) + of_entries) * unit


def tied_pairs(w: jax.Array, errors: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """Whether a chain of values with overlapping errors joins i and j, as it does where i = j."""
    beyond = float(jnp.finfo(w.dtype).max)
    low, high = leading_values(w - errors, sizes, beyond)[..., None], (w + errors)[..., None]
    # Scans would do less work, but these fuse with their neighbours.
    is_before = jnp.less(*row_and_column(jnp.broadcast_to(low, (*w.shape, w.shape[-1]))))
    reach_up = jnp.where(is_before, high, -beyond).max(-2)
    reach_down = jnp.where(is_before, beyond, low).min(-2)
    starts = (reach_up < reach_down)[..., None] & ~is_before.mT
    cluster = starts.sum(-2, np.int32)
    return cluster[..., :, None] == cluster[..., None, :]
