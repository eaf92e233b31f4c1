"""Checks of the arguments that are batches of matrices, or go with them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import as_array


def as_square_matrices(name: str, value: Any) -> jax.Array:
    a = as_array(name, value)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{name} has shape {a.shape}; pass square matrices, of shape (..., n, n).")
    return in_decomposable_type(name, a)


def in_decomposable_type(name: str, a: jax.Array) -> jax.Array:
    """`a` as real or complex floats of at least single precision."""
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
