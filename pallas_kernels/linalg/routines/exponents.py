"""Numbers as a mantissa and an integer exponent, whose products can't overflow or underflow.

These take any leading axes, so the references use them too.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.linalg.routines.arithmetic import parts, times_real
from pallas_kernels.linalg.scaling import power_of_two, powers_of_two

LONGEST_PRODUCT = 32  # Of mantissas, each of whose sizes is under 3.


def _bit_patterns(x: jax.Array) -> jax.Array:
    """Of the larger part's size. They sort as the sizes do, with NaN last."""
    dtype = np.dtype(f"int{np.finfo(x.dtype).bits}")
    bits = (lax.bitcast_convert_type(part, dtype) for part in parts(lax.stop_gradient(x)))
    return functools.reduce(jnp.maximum, (part & np.iinfo(dtype).max for part in bits))


def _exponents_in(patterns: jax.Array, dtype: np.dtype) -> jax.Array:
    info = np.finfo(dtype)
    exponents = (patterns >> info.nmant).astype(np.int32) - (info.maxexp - 1)
    return jnp.clip(exponents, info.minexp, -info.minexp)  # So that reciprocals are normal too.


def largest(x: jax.Array, axis: int) -> jax.Array:
    """The largest exponent along an axis, which is kept."""
    return _exponents_in(_bit_patterns(x).max(axis, keepdims=True), x.dtype)


def split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    exponents = _exponents_in(_bit_patterns(x), x.dtype)
    return times_real(x, power_of_two(-exponents, x.dtype)), exponents


def joined(mantissas: jax.Array, exponents: jax.Array) -> jax.Array:
    return functools.reduce(times_real, powers_of_two(exponents, mantissas.dtype), mantissas)


def product(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Along the last axis."""
    mantissas, exponents = split(x)
    if x.shape[-1] <= LONGEST_PRODUCT:
        mantissa, exponent = split(mantissas.prod(-1))
    else:
        starts = range(0, x.shape[-1], LONGEST_PRODUCT)
        runs = [mantissas[..., i : i + LONGEST_PRODUCT].prod(-1) for i in starts]
        mantissa, exponent = product(jnp.stack(runs, -1))
    return mantissa, exponent + exponents.sum(-1, np.int32)
