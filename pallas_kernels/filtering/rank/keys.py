"""Keys: signed integers in the order of a type's values, for the kernels and for the reference.

Every NaN has the highest key, and -0 comes before +0. Unlike a CPU's floats, keys tell subnormal
numbers apart. `compute` is a member's, or else `in_lax`.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from pallas_kernels.team import Value, arithmetic

Compute = Callable[..., Value]
in_lax: Compute = arithmetic.interpret


def key_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)


def highest(dtype: np.dtype) -> int:
    """The keys of a narrow type have only its range."""
    return 2 ** (8 * dtype.itemsize - 1) - 1


def has_nan(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, np.floating)


def _bits_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"int{8 * dtype.itemsize}")


def _reordered(bits: Value, dtype: np.dtype) -> Value:
    """From bits to keys, and back."""
    if has_nan(dtype):
        return jnp.where(bits < 0, bits ^ highest(dtype), bits)
    return bits ^ ~highest(dtype) if dtype.kind == "u" else bits


def to_bits(compute: Compute, x: Value) -> Value:
    """In a key's type. Apart from NaN, they are equal where keys are."""
    bits = x if x.dtype == np.bool_ else compute("bitcast_convert_type", _bits_type(x.dtype), x)
    return compute("convert_element_type", key_type(x.dtype), bits)


def to_key(compute: Compute, x: Value) -> Value:
    dtype, bits = np.dtype(x.dtype), to_bits(compute, x)
    if not has_nan(dtype):
        return _reordered(bits, dtype)
    infinity = np.array(np.inf, dtype).view(_bits_type(dtype)).item()
    return jnp.where(bits & highest(dtype) <= infinity, _reordered(bits, dtype), highest(dtype))


def towards(greatest: bool, key: Value, dtype: np.dtype) -> Value:
    """Keys whose highest is the wanted extreme, or else a NaN. It is its own inverse."""
    if greatest:
        return key
    return jnp.where(key != highest(dtype), key ^ -1, key) if has_nan(dtype) else key ^ -1


def from_key(compute: Compute, key: Value, dtype: np.dtype) -> Value:
    if dtype == np.bool_:
        return key != 0
    bits = compute("convert_element_type", _bits_type(dtype), _reordered(key, dtype))
    return compute("bitcast_convert_type", dtype, bits)
