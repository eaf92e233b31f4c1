"""Functions of complex numbers, in real arithmetic on z = x + iy.

They follow Kahan's "Branch cuts for complex elementary functions": the sign of a zero picks the
side of a cut, and nothing overflows unless the result does.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Function = Callable[..., jax.Array]

_LOG_2 = math.log(2)


def _by_parts(function: Function) -> Function:
    return lambda *zs: lax.complex(function(*(z.real for z in zs)), function(*(z.imag for z in zs)))


def _mirrored(function: Function) -> Function:
    """-i f(iz), for an f that is odd and real on the real axis."""

    def mirrored(z: jax.Array, **_: Any) -> jax.Array:
        w = function(lax.complex(z.imag, z.real))
        return lax.complex(w.imag, w.real)

    return mirrored


def _largest_part(z: jax.Array) -> jax.Array:
    return jnp.maximum(abs(z.real), abs(z.imag))


def _is_huge(z: jax.Array) -> jax.Array:
    """Whether one is lost beside z."""
    return _largest_part(z) > 1 / jnp.finfo(z.dtype).eps


def _into_range(size: jax.Array, power: int = 2) -> jax.Array:
    """A power of four that takes a number away from either end of the range, or its root."""
    info = jnp.finfo(size.dtype)
    up, down = (np.asarray(root**power, size.dtype) for root in (2.0**info.nmant, 0.5))
    return jnp.where(size > info.max / 4, down, jnp.where(size < info.tiny / info.eps, up, 1))


def _scaled(z: jax.Array, factor: Any) -> jax.Array:
    return lax.complex(z.real * factor, z.imag * factor)


def _product(a: jax.Array, b: jax.Array, **_: Any) -> jax.Array:
    return lax.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _square(z: jax.Array) -> jax.Array:
    return lax.complex((z.real - z.imag) * (z.real + z.imag), 2 * (z.real * z.imag))


def _quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    """Smith's, with both scaled alike so that his sums stay in range."""
    scale = _into_range(jnp.maximum(_largest_part(a), _largest_part(b)))
    is_upright = abs(b.imag) > abs(b.real)
    a, b = (_scaled(jnp.where(is_upright, lax.complex(z.imag, -z.real), z), scale) for z in (a, b))
    is_diagonal = abs(b.imag) == abs(b.real)  # As two zeros or two infinities are.
    slope = jnp.where(is_diagonal, jnp.sign(b.imag) * jnp.sign(b.real), b.imag / b.real)
    size = b.real + b.imag * slope
    return lax.complex((a.real + a.imag * slope) / size, (a.imag - a.real * slope) / size)


def _sign(z: jax.Array) -> jax.Array:
    z = _scaled(z, _into_range(_largest_part(z)))
    size = jnp.where(z == 0, 1, abs(z))
    return lax.complex(z.real / size, z.imag / size)


def _convert(x: jax.Array, *, new_dtype: np.dtype, **_: Any) -> jax.Array:
    if new_dtype.kind != "c":
        return x != 0 if new_dtype == np.bool_ else x.real.astype(new_dtype)
    part = np.finfo(new_dtype).dtype
    return lax.complex(x.real.astype(part), x.imag.astype(part))


def _precedes(last: Function, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(a.real == b.real, last(a.imag, b.imag), last(a.real, b.real))


def _exp_factors(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether exp(x) is near overflow, and two factors of it that are not."""
    is_large = x > math.log(jnp.finfo(x.dtype).max) - 1
    first = jnp.exp(jnp.where(is_large, x / 2, x))
    return is_large, first, jnp.where(is_large, first, 1)


def _turned(real: jax.Array, imag: jax.Array, angle: jax.Array, last: jax.Array) -> jax.Array:
    """(real cos + i imag sin) * last, in which a zero angle gives zero even beside infinity."""
    y = jnp.where(angle == 0, angle * jnp.copysign(1, imag), imag * jnp.sin(angle) * last)
    return lax.complex(real * jnp.cos(angle) * last, y)


def _exp(z: jax.Array, **_: Any) -> jax.Array:
    first, last = _exp_factors(z.real)[1:]
    vanishes = (z.real == -np.inf) & ~jnp.isfinite(z.imag)
    return _turned(first, first, jnp.where(vanishes, 0, z.imag), last)


def _expm1(z: jax.Array, **_: Any) -> jax.Array:
    x, y, w = z.real, z.imag, _exp(z)
    near_zero = jnp.expm1(x) * jnp.cos(y) - 2 * jnp.sin(y / 2) ** 2
    return lax.complex(jnp.where(abs(x) < 1, near_zero, w.real - 1), w.imag)


def _logistic(z: jax.Array, **_: Any) -> jax.Array:
    small = _exp(jnp.where(z.real < 0, z, -z))
    return jnp.where(z.real < 0, small, 1) / (1 + small)


def _log_abs(z: jax.Array) -> jax.Array:
    large, small = _largest_part(z), jnp.minimum(abs(z.real), abs(z.imag))
    is_near_one = (large > 0.5) & (large < 1.5)
    ratio = jnp.where(large == small, 1, small / large)
    excess = jnp.where(is_near_one, (large - 1) * (large + 1) + small * small, ratio * ratio)
    return jnp.log1p(excess) / 2 + jnp.where(is_near_one, 0, jnp.log(large))


def _log(z: jax.Array, **_: Any) -> jax.Array:
    return lax.complex(_log_abs(z), lax.atan2(z.imag, z.real))


def _log1p(z: jax.Array, **_: Any) -> jax.Array:
    x, y = z.real, z.imag
    w, near_zero = _log(lax.complex(1 + x, y)), jnp.log1p(x * (2 + x) + y * y) / 2
    return lax.complex(jnp.where(_largest_part(z) < 0.5, near_zero, w.real), w.imag)


def _power(a: jax.Array, b: jax.Array) -> jax.Array:
    b = b.astype(a.dtype)
    return jnp.where(b == 0, 1, jnp.where((a == 0) & (b.real > 0), 0, _exp(b * _log(a))))


def _sqrt(z: jax.Array, **_: Any) -> jax.Array:
    x, y, size = z.real, z.imag, _largest_part(z)
    scaled = _scaled(z, _into_range(size))
    large = jnp.sqrt((abs(scaled.real) + abs(scaled)) / 2) * _into_range(size, -1)
    small = jnp.where(size == 0, 0, abs(y) / (2 * large))
    large, small = (jnp.where(abs(y) == np.inf, np.inf, part) for part in (large, small))
    return lax.complex(
        jnp.where(x < 0, small, large), jnp.copysign(jnp.where(x < 0, large, small), y)
    )


def _rsqrt(z: jax.Array, **_: Any) -> jax.Array:
    root = _sqrt(z)
    w = jnp.where(abs(root) == np.inf, 0, 1 / root)
    return lax.complex(abs(w.real), jnp.copysign(w.imag, -z.imag))


def _real_hyperbolics(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """sinh and cosh, both over a last factor."""
    is_large, first, last = _exp_factors(abs(x))
    inverse = jnp.where(is_large, 0, 1 / first)
    sinh = jnp.where(abs(x) < 1, jnp.sinh(x), jnp.copysign((first - inverse) / 2, x))
    return sinh, (first + inverse) / 2, last


def _sinh(z: jax.Array, **_: Any) -> jax.Array:
    sinh, cosh, last = _real_hyperbolics(z.real)
    return _turned(sinh, cosh, z.imag, last)


def _cosh(z: jax.Array, **_: Any) -> jax.Array:
    sinh, cosh, last = _real_hyperbolics(z.real)
    return _turned(cosh, sinh, z.imag, last)


def _tanh(z: jax.Array, **_: Any) -> jax.Array:
    x, tan, sinh = z.real, jnp.tan(z.imag), jnp.sinh(z.real)
    secant_squared = 1 + tan * tan
    below = 1 + secant_squared * sinh * sinh
    near = lax.complex(secant_squared * jnp.sqrt(1 + sinh * sinh) * sinh / below, tan / below)
    far = lax.complex(jnp.sign(x), 4 * tan / secant_squared * jnp.exp(-2 * abs(x)))
    return jnp.where(abs(x) > 1 - math.log(jnp.finfo(x.dtype).eps) / 2, far, near)


def _arcs(z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The real parts of asin and acos, and the size of the imaginary part that they share."""
    x, y, is_huge = z.real, abs(z.imag), _is_huge(z)
    a, b = _sqrt(lax.complex(1 - x, y)), _sqrt(lax.complex(1 + x, y))
    asin = lax.atan2(x, jnp.where(is_huge, y, a.real * b.real + a.imag * b.imag))
    acos = lax.atan2(jnp.where(is_huge, y, a.real), jnp.where(is_huge, x, b.real))
    height = jnp.arcsinh(a.real * b.imag + a.imag * b.real)
    return (
        asin,
        jnp.where(is_huge, acos, 2 * acos),
        jnp.where(is_huge, _log_abs(z) + _LOG_2, height),
    )


def _asin(z: jax.Array, **_: Any) -> jax.Array:
    angle, height = _arcs(z)[::2]
    return lax.complex(angle, jnp.copysign(height, z.imag))


def _acos(z: jax.Array, **_: Any) -> jax.Array:
    angle, height = _arcs(z)[1:]
    return lax.complex(angle, jnp.copysign(height, -z.imag))


def _acosh(z: jax.Array, **_: Any) -> jax.Array:
    angle, height = _arcs(z)[1:]
    return lax.complex(height, jnp.copysign(angle, z.imag))


def _atanh(z: jax.Array, **_: Any) -> jax.Array:
    x, y, is_huge = abs(z.real), abs(z.imag), _is_huge(z)
    real = jnp.log1p(4 * x / ((1 - x) ** 2 + y * y)) / 4
    at_pole = (x == 1) & (y < jnp.finfo(x.dtype).eps)  # Where y * y may underflow.
    real = jnp.where(at_pole, (_LOG_2 - jnp.log(y)) / 2, real)
    far = jnp.where(_largest_part(z) == np.inf, 0, (1 / z).real)
    imag = jnp.where(is_huge, math.pi, lax.atan2(2 * y, (1 - x) * (1 + x) - y * y)) / 2
    return lax.complex(
        jnp.copysign(jnp.where(is_huge, far, real), z.real), jnp.copysign(imag, z.imag)
    )


def _atan2(a: jax.Array, b: jax.Array) -> jax.Array:
    w = _log((b + lax.complex(-a.imag, a.real)) / _sqrt(a * a + b * b))
    return lax.complex(w.imag, -w.real)


# In place of other rewrites and of instructions, where an operand or the result is complex.
REWRITES: dict[str, Function] = {
    "add": _by_parts(jnp.add),
    "sub": _by_parts(jnp.subtract),
    "neg": _by_parts(jnp.negative),
    "mul": _product,
    "square": _square,
    "div": _quotient,
    "conj": lambda z, **_: lax.complex(z.real, -z.imag),
    "abs": lambda z: jnp.hypot(z.real, z.imag),
    "sign": _sign,
    "convert_element_type": _convert,
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "min": lambda a, b: jnp.where(_precedes(operator.lt, a, b), a, b),
    "max": lambda a, b: jnp.where(_precedes(operator.gt, a, b), a, b),
    **{
        name: functools.partial(_precedes, getattr(operator, name))
        for name in ("lt", "le", "gt", "ge")
    },
    "exp": _exp,
    "exp2": lambda z, **_: _exp(_scaled(z, _LOG_2)),
    "expm1": _expm1,
    "logistic": _logistic,
    "log": _log,
    "log2": lambda z, **_: _scaled(_log(z), 1 / _LOG_2),
    "log1p": _log1p,
    "pow": _power,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _mirrored(_sinh),
    "cos": lambda z, **_: _cosh(lax.complex(-z.imag, z.real)),
    "tan": _mirrored(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _mirrored(_atanh),
    "atan2": _atan2,
    "asinh": _mirrored(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
