"""The Cholesky factor of a Hermitian, positive definite matrix."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.linalg.routines.arithmetic import times_real


@jax.jit
def cholesky(a: jax.Array) -> jax.Array:
    """The lower factor, from the lower triangle. It is NaN there unless a is positive definite."""
    columns = []
    for k in range(len(a)):
        pivot = a[0, 0].real
        root = jnp.sqrt(pivot)
        below = times_real(a[1:, 0], 1 / root)
        columns.append(jnp.concatenate([np.zeros(k, a.dtype), root[None].astype(a.dtype), below]))
        a = a[1:, 1:] - below[:, None] * below.conj()
    # After a pivot that is not positive, each one is NaN or minus infinity. So the last tells all.
    factor = jnp.stack(columns, 1)
    nan = complex(np.nan, np.nan) if jnp.iscomplexobj(a) else np.nan
    return jnp.where(pivot > 0, factor, np.tril(np.full(factor.shape, nan, a.dtype)))
