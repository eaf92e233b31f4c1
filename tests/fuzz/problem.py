"""What a family draws: one call, with its operands and its independent answer."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from tests.support import conv_oracle


@dataclasses.dataclass(frozen=True)
class Context:
    """What was drawn before the problem, and the generator for the rest."""

    rng: np.random.Generator
    x64: bool
    order: int  # Of the derivative.
    copies: int  # Of the problem, that `vmap` makes.
    implementation: str  # For tolerances only: a seed draws the same numbers under each.

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def size(self, low, high):
        """From low to high inclusive, with each factor of two as likely as the next."""
        return int(low * ((high + 1) / low) ** self.rng.random())

    def dtype(self, *names):
        """One of these that JAX has now, and that has a derivative if one is taken."""
        dtypes = [np.dtype(name) for name in names if self.x64 or name not in WIDE]
        return self.pick(*(dtype for dtype in dtypes if not self.order or is_inexact(dtype)))


@dataclasses.dataclass(frozen=True)
class Operand:
    name: str
    draw: Callable  # New values at each call, of one shape and type.
    direction: Callable | None = None  # The same for a tangent, if it is differentiated.
    mapped_share: float = 0.45  # How likely a `vmap` is to map it.


@dataclasses.dataclass(frozen=True)
class Problem:
    name: str
    options: dict  # For the description.
    operands: list[Operand]
    call: Callable  # Of the operands and `implementation`: an array, or a tuple of them.
    answer: Callable  # The same in NumPy, of the widened operands.
    dtypes: list  # Of the results.
    # An error may be this part of the largest value, or of `scale` if cancellation left less.
    tolerance: float = 0.0
    scale: float = 1.0
    step: float | None = None  # For differences. None: linear or bilinear, so any step is exact.
    cotangent: Callable | None = None  # Of a shape and a type. The default is normal.
    launches: bool = True  # Whether it must run a kernel, unless an array is empty.
    verify: Callable | None = None  # Of (operands, results, answers), if several are right.
    answer_is_jax: bool = False  # Then JAX differentiates it too, and it may have kinks.


WIDE = "float64", "complex128", "int64", "uint64"


def is_inexact(dtype):
    return jnp.issubdtype(dtype, np.inexact)


def epsilon(dtype):
    return float(jnp.finfo(dtype).eps) if is_inexact(dtype) else 0.0


def widen(x):
    return x.astype(np.int64) if x.dtype == np.bool_ else conv_oracle.widen(x)
