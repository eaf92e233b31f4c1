"""The numbers that a thread computes with."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# A thread's scalar, its short vector of registers, or a Complex of either.
Value = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Complex:
    """A complex number as two reals, because Mosaic has no complex arithmetic."""

    real: Value
    imag: Value

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Value) -> "Complex":
        if isinstance(other, Complex):
            return Complex(self.real - other.real, self.imag - other.imag)
        return Complex(self.real - other, self.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: Value) -> "Complex":
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        return Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    __rmul__ = __mul__


def length_of(x: Value) -> int | None:
    """Of a real vector, or None for a scalar. Both backends keep the lanes on a second axis."""
    return len(x) if jnp.ndim(x) == 2 else None


def conjugate(x: Value) -> Value:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


def real_part(x: Value) -> Value:
    return x.real if isinstance(x, Complex) else x


def real_product(a: Value, b: Value) -> Value:
    """The real part of conj(a) * b."""
    return a.real * b.real + a.imag * b.imag if isinstance(a, Complex) else a * b


def abs_squared(x: Value) -> Value:
    return real_product(x, x)


def real_where(condition: Value, x: Value) -> Value:
    """`x`, with no imaginary part where the condition holds."""
    return Complex(x.real, jnp.where(condition, 0, x.imag)) if isinstance(x, Complex) else x


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    """total + a * b, grouped so that each real product fuses with its sum."""
    if not isinstance(total, Complex):
        return total + a * b
    return Complex(
        total.real + a.real * b.real - a.imag * b.imag,
        total.imag + a.real * b.imag + a.imag * b.real,
    )


def is_complex(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).kind == "c"


def part_type(dtype: DTypeLike) -> np.dtype:
    """The type of a complex number's parts; any other type is its own."""
    return np.finfo(np.dtype(dtype)).dtype if is_complex(dtype) else np.dtype(dtype)


def sum_type(*dtypes: np.dtype) -> np.dtype:
    """What products are summed in, given the operands' types and then the result's."""
    inexact = [dtype for dtype in dtypes if jnp.issubdtype(dtype, np.inexact)]
    if inexact:
        return np.result_type(np.float32, *(dtype for dtype in inexact if dtype.itemsize >= 4))
    # Wrapping makes the sign, and any bits beyond the result's, irrelevant. Bools are counted.
    return np.dtype(np.int64 if dtypes[-1].itemsize == 8 else np.int32)


def constant(number: Any, dtype: DTypeLike) -> Value:
    number = np.asarray(number, dtype)
    if is_complex(dtype):
        return Complex(jnp.asarray(number.real), jnp.asarray(number.imag))
    return jnp.asarray(number)


def convert(value: Value, dtype: DTypeLike) -> Value:
    dtype = np.dtype(dtype)
    if isinstance(value, Complex):
        return jax.tree.map(lambda part: convert(part, part_type(dtype)), value)
    if is_complex(dtype):
        real = convert(value, part_type(dtype))
        return Complex(real, jnp.zeros_like(real))
    if dtype == np.bool_:
        return value != 0
    if value.dtype != dtype and value.dtype.itemsize < 4:
        # Mosaic converts narrow types reliably only to their own 32-bit kind.
        value = value.astype(np.float32 if jnp.issubdtype(value.dtype, np.floating) else np.int32)
    return value.astype(dtype)


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """jnp.where over any pytree of values. A Python number for `if_false` fills every leaf."""
    if isinstance(if_false, int | float):
        return jax.tree.map(lambda a: jnp.where(condition, a, if_false), if_true)
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
