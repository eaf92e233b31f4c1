"""`sizes`, by which each problem in a batch is only the leading square of its matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import as_counts
from jaxgpuops.linalg.arguments import over_batch
from jaxgpuops.linalg.matrices import row_and_column


def as_sizes(value: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """For matrices of `shape`: int32, of the batch's shape, and clamped to 0..n."""
    if value is None:
        return None
    sizes = as_counts("sizes", value)
    if sizes.dtype.itemsize < 4:
        sizes = sizes.astype(np.int32)
    sizes = jnp.clip(sizes, 0, shape[-1]).astype(np.int32)
    return jnp.broadcast_to(over_batch("sizes", sizes, shape[:-2]), shape[:-2])


def leading_square(a: jax.Array, sizes: jax.Array | None, fill: jax.Array | int = 0) -> jax.Array:
    """Selects, so that NaN outside goes nowhere, in derivatives either."""
    if sizes is None:
        return a
    return jnp.where(jnp.maximum(*row_and_column(a)) < sizes[..., None, None], a, fill)


def leading_values(w: jax.Array, sizes: jax.Array | None, fill: jax.Array | int = 0) -> jax.Array:
    if sizes is None:
        return w
    places = lax.broadcasted_iota(np.int32, (1,) * (w.ndim - 1) + w.shape[-1:], w.ndim - 1)
    return jnp.where(places < sizes[..., None], w, fill)
