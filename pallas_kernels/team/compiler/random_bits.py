"""JAX's default random numbers: the Threefry-2x32 cipher of Salmon et al., and keys for it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_prng_impl

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def is_key(dtype: Any) -> bool:
    return getattr(dtype, "name", None) == "key<fry>"


def _cipher(k0: jax.Array, k1: jax.Array, a: jax.Array, b: jax.Array) -> list[jax.Array]:
    keys = k0, k1, k0 ^ k1 ^ _PARITY
    a, b = a + k0, b + k1
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = a ^ (b << distance | b >> (32 - distance))
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return [a, b]


def _counters(*, shape: tuple[int, ...], **_: Any) -> list[jax.Array]:
    low = jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    return [jnp.zeros_like(low), low]


def _for_each(function: Callable[..., jax.Array], rank: int, *operands: Any) -> jax.Array:
    for _ in range(rank):
        function = jax.vmap(function)
    return function(*operands)


def _wrapped(data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _bits(keys: jax.Array, *, bit_width: int, shape: tuple[int, ...], **_: Any) -> jax.Array:
    data = jax.random.key_data(keys)
    return _for_each(lambda k: threefry_prng_impl.random_bits(k, bit_width, shape), keys.ndim, data)


def _split(keys: jax.Array, *, shape: tuple[int, ...], **_: Any) -> jax.Array:
    data = jax.random.key_data(keys)
    return _wrapped(_for_each(lambda k: threefry_prng_impl.split(k, shape), keys.ndim, data))


def _fold_in(keys: jax.Array, messages: jax.Array, **_: Any) -> jax.Array:
    keys, messages = jnp.broadcast_arrays(keys, messages)
    data = jax.random.key_data(keys)
    return _wrapped(_for_each(threefry_prng_impl.fold_in, keys.ndim, data, messages))


REWRITES: dict[str, Callable[..., Any]] = {
    "threefry2x32": _cipher,
    "iota_2x32_shape": _counters,
    "random_bits": _bits,
    "random_split": _split,
    "random_fold_in": _fold_in,
    "random_seed": lambda x, **_: _wrapped(_for_each(threefry_prng_impl.seed, x.ndim, x)),
}
