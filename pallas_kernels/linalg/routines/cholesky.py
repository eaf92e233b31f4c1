"""The Cholesky factor of a Hermitian, positive definite matrix."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.linalg.routines import limits
from pallas_kernels.linalg.routines.arithmetic import times_real
from pallas_kernels.linalg.routines.entries import all_finite, hermitian, nan_unless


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


def cholesky_operation(a: jax.Array, *, triangle: str | None, upper: bool) -> list[jax.Array]:
    """For this project's own `cholesky`, which is also NaN unless what it reads is finite."""
    limits.check_fits("cholesky", a.shape, a.dtype)
    a = hermitian(a, triangle)
    # A first pivot of NaN spoils the whole factor.
    is_first = np.arange(a.size).reshape(a.shape) == 0
    factor = cholesky(jnp.where(is_first, nan_unless(all_finite(a), a), a))
    return [factor.T.conj() if upper else factor]
