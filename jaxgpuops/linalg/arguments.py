"""Checks that the eigensolver and the matrix functions share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import as_array, as_counts


def as_matrices(name: str, value: Any) -> jax.Array:
    a = as_array(name, value)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{name} has shape {a.shape}; pass square matrices, of shape (..., n, n).")
    if not jnp.issubdtype(a.dtype, np.inexact):
        a = a.astype(np.float64 if a.dtype.itemsize == 8 else np.float32)
    if a.dtype.itemsize < 4:
        raise TypeError(
            f"{name} has dtype {a.dtype}, which is too coarse to decompose; convert it to float32."
        )
    return a


def over_batch(name: str, x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """`x` with as many axes as the batch, once it is known to broadcast to it."""
    shape = (1,) * (len(batch) - x.ndim) + x.shape
    if len(shape) > len(batch) or any(
        size != whole and size != 1 for size, whole in zip(shape, batch, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {x.shape}, which does not broadcast to the batch's shape {batch}; "
            "pass one number, or one for each matrix."
        )
    return jnp.expand_dims(x, tuple(range(len(batch) - x.ndim)))


def as_sizes(value: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """For matrices of `shape`: int32, of the batch's shape, and clamped to 0..n."""
    if value is None:
        return None
    sizes = as_counts("sizes", value)
    if sizes.dtype.itemsize < 4:
        sizes = sizes.astype(np.int32)
    sizes = jnp.clip(sizes, 0, shape[-1]).astype(np.int32)
    return jnp.broadcast_to(over_batch("sizes", sizes, shape[:-2]), shape[:-2])
