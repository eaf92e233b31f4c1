"""The largest magnitude among each matrix's eigenvalues, in a form that XLA compiles well."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops.linalg.matrices import FUSED_ORDER


def spectral_radius(w: jax.Array) -> jax.Array:
    if not isinstance(w.shape[-1], int) or w.shape[-1] > FUSED_ORDER:
        # XLA would fuse this with the n x n work that uses it, which compiles ten times slower.
        return lax.optimization_barrier(jnp.abs(w).max(-1))
    # XLA may give each short row of a reduction a thread block, at 20 times the cost of `eigh`.
    return functools.reduce(jnp.maximum, (jnp.abs(w[..., i]) for i in range(w.shape[-1])))
