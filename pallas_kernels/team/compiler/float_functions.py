"""Functions of floats that have no instruction."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# From Giles, "Approximating the erfinv function": for the middle, and for the tails.
_GILES_MIDDLE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
)  # fmt: skip
_GILES_TAILS = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
)  # fmt: skip
_WINITZKI = 0.147  # The constant of his approximation, which is good to 0.2% at any size.


def as_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def total_order(x: jax.Array) -> jax.Array:
    """Integers in the order of IEEE's totalOrder, NaN included."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return x
    bits = as_bits(x)
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def sign(x: jax.Array) -> jax.Array:
    one = jnp.ones_like(x)
    return jnp.where(x > 0, one, jnp.where(x < 0, -one, x))


def remainder(a: jax.Array, b: jax.Array) -> jax.Array:
    """By long division, in which every step is exact."""
    if not jnp.issubdtype(a.dtype, np.floating):
        raise NotImplementedError
    defined = jnp.isfinite(a) & (abs(b) > 0)
    left, least = jnp.where(defined, abs(a), 0), jnp.where(defined, abs(b), 1)
    largest = lax.while_loop(
        lambda d: (2 * d <= left).any(), lambda d: jnp.where(2 * d <= left, 2 * d, d), least
    )
    left, _ = lax.while_loop(
        lambda at: (at[0] >= least).any(),
        lambda at: (jnp.where(at[0] >= at[1], at[0] - at[1], at[0]), jnp.maximum(at[1] / 2, least)),
        (left, largest),
    )
    return jnp.where(defined, left * sign(a), np.nan)


def next_after(a: jax.Array, b: jax.Array) -> jax.Array:
    bits, target = as_bits(a), as_bits(b)
    limits = np.iinfo(bits.dtype)
    size, target_size = bits & limits.max, target & limits.max
    shrinks = ((bits ^ target) < 0) | (target_size < size)
    moved = jnp.where(size == 0, target & limits.min | 1, jnp.where(shrinks, bits - 1, bits + 1))
    moved = jnp.where((bits == target) | (size | target_size == 0), target, moved)
    return jnp.where((a != a) | (b != b), np.nan, lax.bitcast_convert_type(moved, a.dtype))


def reduce_precision(x: jax.Array, *, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    """Rounds to even, and has no subnormal numbers."""
    info, bits = jnp.finfo(x.dtype), as_bits(x)
    limits = np.iinfo(bits.dtype)
    size = bits & limits.max
    if (dropped := info.nmant - mantissa_bits) > 0:
        size = (size + ((1 << dropped - 1) - 1) + (size >> dropped & 1)) & -(1 << dropped)
    if exponent_bits < info.nexp:
        exponent = (size >> info.nmant) - ((1 << info.nexp - 1) - 1)
        greatest, infinity = (1 << exponent_bits - 1) - 1, (1 << info.nexp) - 1 << info.nmant
        size = jnp.where(exponent <= -greatest, 0, jnp.where(exponent > greatest, infinity, size))
    return jnp.where(x != x, x, lax.bitcast_convert_type(bits & limits.min | size, x.dtype))


def _half_turns(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x less the nearest whole number, and -1 to the power of that."""
    if not jnp.issubdtype(x.dtype, np.floating):
        raise NotImplementedError
    whole = jnp.rint(x)
    return x - whole, 1 - 2 * (whole - 2 * jnp.floor(whole / 2))


def sin_pi(x: jax.Array, **_: Any) -> jax.Array:
    rest, parity = _half_turns(x)
    return jnp.where(rest == 0, x * 0, parity * jnp.sin(math.pi * rest))


def cos_pi(x: jax.Array, **_: Any) -> jax.Array:
    rest, parity = _half_turns(x)
    return parity * jnp.sin(math.pi * (0.5 - abs(rest)))


def polynomial(coefficients: Sequence[Any], x: jax.Array) -> jax.Array:
    """The highest power's comes first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients)


def _double_erf_inv(size: jax.Array, w: jax.Array) -> jax.Array:
    """Halley's steps on `erf`, or on `erfc` where that has more digits."""
    shift = 2 / (math.pi * _WINITZKI) - w / 2
    y = jnp.sqrt(jnp.maximum(jnp.sqrt(shift * shift + w / _WINITZKI) - shift, 0))

    def improve(state: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        turn, y = state
        error = jnp.where(size < 0.5, lax.erf(y) - size, (1 - size) - lax.erfc(y))
        step = error * jnp.exp(y * y) * (math.sqrt(math.pi) / 2)
        return turn + 1, y - step / (1 + y * step)

    return lax.while_loop(lambda state: state[0] < 3, improve, (np.int32(0), y))[1]


def erf_inv(x: jax.Array) -> jax.Array:
    size = abs(x).astype(jnp.promote_types(x.dtype, np.float32))
    w = -jnp.log((1 - size) * (1 + size))
    if x.dtype == np.float64:
        y = _double_erf_inv(size, w)
    else:
        middle = polynomial(_GILES_MIDDLE, w - 2.5)
        tails = polynomial(_GILES_TAILS, jnp.sqrt(w) - 3)
        y = size * jnp.where(w < 5, middle, tails)
    return jnp.copysign(jnp.where(size == 1, np.inf, y).astype(x.dtype), x)


def resized_bits(x: jax.Array, *, new_dtype: np.dtype) -> jax.Array:
    """A bitcast between widths, in which the narrow values lie along the last axis."""
    old, new = 8 * x.dtype.itemsize, 8 * new_dtype.itemsize
    if old == new:
        raise NotImplementedError
    words = lax.bitcast_convert_type(x, f"uint{old}")
    shifts = np.arange(0, max(old, new), min(old, new), dtype=f"uint{max(old, new)}")
    if old > new:
        words = (words[..., None] >> shifts).astype(f"uint{new}")
    else:
        words = (words.astype(shifts.dtype) << shifts).sum(-1, shifts.dtype)
    return lax.bitcast_convert_type(words, new_dtype)
