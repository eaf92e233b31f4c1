"""Scales by powers of two, which is exact, and keeps squares within range.

A matrix that is not finite gets NaN for its scale, which marks its results and no other matrix's.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.team import Value


def _bits(x: Value) -> Value:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def _exponent_field(dtype: np.dtype) -> tuple[int, int]:
    """Its lowest bit, and all its bits."""
    info = np.finfo(dtype)
    return 1 << info.nmant, ((1 << info.nexp) - 1) << info.nmant


def power_below(values: Value) -> Value:
    """The largest power of two within any of a pytree's parts; infinity if one is not finite."""
    parts = jax.tree.leaves(values)
    _, field = _exponent_field(parts[0].dtype)
    largest = functools.reduce(jnp.maximum, (_bits(part) & field for part in parts))
    return lax.bitcast_convert_type(largest, parts[0].dtype)


def power_below_array(x: jax.Array) -> jax.Array:
    """The same, within any element of a plain, real array."""
    _, field = _exponent_field(x.dtype)
    return lax.bitcast_convert_type((_bits(x) & field).max(), x.dtype)


def ratio(numerator: float, power: Value) -> Value:
    """Of two powers of two, where it is normal."""
    unit, _ = _exponent_field(power.dtype)
    exponents = round(math.log2(numerator)) + 2 * (np.finfo(power.dtype).maxexp - 1)
    bits = np.array(exponents * unit, f"u{power.dtype.itemsize}").view(f"i{power.dtype.itemsize}")
    return lax.bitcast_convert_type(bits.item() - _bits(power), power.dtype)


def exponent_of(power: Value) -> Value:
    """Of a normal power of two, as an int32."""
    info = np.finfo(power.dtype)
    return (_bits(power) >> int(info.nmant)).astype(np.int32) - (info.maxexp - 1)


def power_of_two(exponent: Value, dtype: np.dtype) -> Value:
    """From its bits, because pow and exp2 need not be exact. It must be normal, and is real."""
    info = np.finfo(dtype)
    field = exponent.astype(f"int{info.bits}") + (info.maxexp - 1)
    return lax.bitcast_convert_type(field << int(info.nmant), info.dtype)


def powers_of_two(exponent: Value, dtype: np.dtype) -> tuple[Value, Value]:
    """Two normal factors of any power, which reach from a number near one to infinity or zero."""
    reach = -2 * int(np.finfo(dtype).minexp)
    exponent = jnp.clip(exponent, -reach, reach)
    return power_of_two(exponent >> 1, dtype), power_of_two(exponent - (exponent >> 1), dtype)


def signs_differ(a: Value, b: Value) -> Value:
    """1 or 0, by the sign bits."""
    return ((_bits(a) ^ _bits(b)) < 0).astype(np.int32)


def scale_and_reciprocal(power: Value) -> tuple[Value, Value]:
    """A normal power of two near `power`, or NaN for infinity; and its normal reciprocal."""
    tiny = float(np.finfo(power.dtype).tiny)
    normal = jnp.minimum(jnp.maximum(power, tiny), 1 / tiny)
    return jnp.where(power < np.inf, normal, np.nan), ratio(1, normal)


def headroom(dtype: np.dtype, longest_side: int) -> float:
    """The power of two by which a matrix near 1 can grow while its norm still has a square.

    Working at that size leaves the most room below, for the squares of small entries.
    """
    return 2.0 ** (np.finfo(dtype).maxexp // 2 - 5 - longest_side.bit_length())


def row_excess(exponent: Value, dtype: np.dtype) -> Value:
    """What to take out of the exponent of a row's largest entry, before an elimination.

    Most rows keep theirs. Each then has room to grow, and the ratio of two is a normal number.
    """
    unit = np.finfo(dtype).maxexp // 32
    return exponent - jnp.clip(exponent, -5 * unit, 25 * unit)
