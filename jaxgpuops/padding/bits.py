"""Moves narrow floats as integers. XLA may widen them on the way, which changes a NaN's bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def has_whole_bytes(dtype: np.dtype) -> bool:
    return dtype == np.bool_ or jax.dtypes.itemsize_bits(dtype) >= 8


def is_narrow_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, np.floating) and has_whole_bytes(dtype) and dtype.itemsize < 4


def as_bits(x: jax.Array) -> jax.Array:
    """An unsigned integer for a float of 8 or 16 bits; any other array as it is."""
    if is_narrow_float(x.dtype):
        return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return x


def from_bits(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)
