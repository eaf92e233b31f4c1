"""Which entries of a matrix are read, and the NaN that marks a bad one."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.linalg.routines.arithmetic import times_real


def all_finite(a: jax.Array) -> jax.Array:
    """Of each matrix, with two axes of size one."""
    return jnp.isfinite(a).all((-2, -1), keepdims=True)


def nan_unless(good: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(good, x, complex(np.nan, np.nan) if jnp.iscomplexobj(x) else np.nan)


def hermitian(a: jax.Array, triangle: str | None) -> jax.Array:
    """The matrix that triangle "L" or "U" of `a` stands for; with None, the mean of the two."""
    if triangle is None:
        whole = times_real(a, 0.5) + times_real(a.T.conj(), 0.5)
    else:
        whole = a if triangle == "L" else a.T.conj()
        whole = jnp.where(np.eye(len(a), dtype=bool), a.real.astype(a.dtype), whole)
    return jnp.where(np.tri(len(a), dtype=bool), whole, whole.T.conj())
