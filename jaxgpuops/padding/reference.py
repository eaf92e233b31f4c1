"""Masking in plain lax. `lengths` and `fill` each have a prefix of the array's shape."""

import jax
import jax.numpy as jnp
from jax import lax


def _per_element(prefix: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(prefix, range(prefix.ndim, x.ndim))


def is_padding(x: jax.Array, lengths: jax.Array, axis: int) -> jax.Array:
    shape = [size if a == axis % x.ndim else 1 for a, size in enumerate(x.shape)]
    return lax.broadcasted_iota(lengths.dtype, shape, axis % x.ndim) >= _per_element(lengths, x)


def mask(x: jax.Array, lengths: jax.Array, fill: jax.Array, *, axis: int) -> list[jax.Array]:
    if isinstance(x.shape[axis], int) and x.shape[axis] >= 2**31:
        lengths = lengths.astype("int64")
    return [jnp.where(is_padding(x, lengths, axis), _per_element(fill, x), x)]
