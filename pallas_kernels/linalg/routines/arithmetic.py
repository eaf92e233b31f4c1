"""Arithmetic on real or complex arrays that does no work on parts that are known to be zero."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.linalg import scaling


def parts(x: jax.Array) -> list[jax.Array]:
    return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]


def times_real(x: jax.Array, factor: jax.Array | float) -> jax.Array:
    return lax.complex(x.real * factor, x.imag * factor) if jnp.iscomplexobj(x) else x * factor


def real_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """The real part of conj(a) * b."""
    return a.real * b.real + a.imag * b.imag if jnp.iscomplexobj(a) else a * b


def abs_squared(x: jax.Array) -> jax.Array:
    return real_product(x, x)


def scale_and_reciprocal(x: jax.Array, headroom: float = 1) -> tuple[jax.Array, jax.Array]:
    """The power of two that takes x's largest part to about `headroom`; NaN unless x is finite."""
    power = scaling.power_below_array(jnp.stack(parts(x)))
    return scaling.scale_and_reciprocal(power if headroom == 1 else power * (1 / headroom))


def quotient(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """By a scalar, with one division however long x is, and with no overflow on the way."""
    if not x.size or (x.size == 1 and not jnp.iscomplexobj(x)):
        return x / divisor
    _, shrink = scale_and_reciprocal(divisor)
    near_one = times_real(divisor, shrink)
    if jnp.iscomplexobj(x):
        return times_real(x * times_real(near_one.conj(), 1 / abs_squared(near_one)), shrink)
    return x * (1 / near_one) * shrink
