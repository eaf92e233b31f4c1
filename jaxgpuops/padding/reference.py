"""Masking in plain lax. `lengths` and `fill` each have a prefix of the array's shape."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.padding.bits import as_bits, from_bits
from pallas_kernels.padding.tail import Tail


def _per_element(prefix: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(prefix, range(prefix.ndim, x.ndim))


def is_padding(x: jax.Array, lengths: jax.Array, axis: int) -> jax.Array:
    shape = [size if a == axis % x.ndim else 1 for a, size in enumerate(x.shape)]
    return lax.broadcasted_iota(lengths.dtype, shape, axis % x.ndim) >= _per_element(lengths, x)


def mask(x: jax.Array, lengths: jax.Array, fill: jax.Array, *, axis: int) -> list[jax.Array]:
    if isinstance(x.shape[axis], int) and x.shape[axis] >= 2**31:
        lengths = lengths.astype("int64")
    bits = jnp.where(is_padding(x, lengths, axis), _per_element(as_bits(fill), x), as_bits(x))
    return [from_bits(bits, x.dtype)]


def zero_blocked(y: jax.Array, *, tails: Sequence[Tail]) -> list[jax.Array]:
    bits = as_bits(y)
    for tail in tails:
        last = np.int32(y.shape[tail.outer_axis] - 1)
        in_last_block = is_padding(y, jnp.asarray(last), tail.outer_axis)
        bits = jnp.where(in_last_block & tail.mask(), np.zeros((), bits.dtype), bits)
    return [from_bits(bits, y.dtype)]
