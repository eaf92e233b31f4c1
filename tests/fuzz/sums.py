"""Types, data and tolerances for the operations that are sums of products."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from tests.fuzz.problem import Context, Operand, epsilon, is_inexact
from tests.support.helpers import random, whole_numbers

FLOATS = *["float32"] * 5, "bfloat16", "bfloat16", "float16", *["float64"] * 4
COMPLEX = "complex64", "complex128", "complex128"
INTEGERS = "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"

# How many products of whole numbers, each of deviation 4, a type of 16 bits sums exactly. They
# stay 11 deviations inside 256 for bfloat16, and 2048 for float16.
EXACT_TERMS = {"bfloat16": 32, "float16": 2000}


def draw_types(context, may_prefer=True):
    """Of two operands and their result, and the `preferred_element_type` that gives it."""
    kind = context.pick(*[FLOATS] * 6, COMPLEX, *[INTEGERS] * (0 if context.order else 3))
    first = second = context.dtype(*kind)
    if context.chance(0.15):
        other = context.dtype(*kind, "float32")
        # uint32 with a signed type needs 64 bits, and is refused without them.
        needs_x64 = {first.kind, other.kind} == {"i", "u"} and np.uint32 in (first, other)
        if context.x64 or not needs_x64:
            first, second = context.pick((first, other), (other, first))
    result, preferred = jnp.result_type(first, second), None
    if may_prefer and context.chance(0.2):
        higher = COMPLEX if result.kind == "c" else FLOATS
        result = context.dtype(*higher, *([] if is_inexact(result) else INTEGERS[1:] * 2))
        preferred = result.name
    return first, second, np.dtype(result), preferred


@dataclasses.dataclass
class Sums:
    """Whole numbers make every order of summing exact, and normal ones show lost precision."""

    context: Context
    dtypes: tuple  # Of the operands, and last of the result.
    terms: int  # In one element of the result.
    gradient_terms: int  # The most in one element of a gradient, for one copy of the problem.
    whole: bool | None = None

    def __post_init__(self):
        self.stored = self.dtypes if self.context.order else self.dtypes[-1:]
        self.exact_terms = min(EXACT_TERMS.get(dtype.name, np.inf) for dtype in self.stored)
        self.gradient_terms *= self.context.copies
        self.rounds = is_inexact(self.dtypes[-1])
        if self.whole is None:
            # Rounding to 16 bits would hide a wrong element of a gradient.
            needs_whole = self.context.order and self.exact_terms < np.inf
            self.whole = bool(needs_whole) or self.context.chance(0.65)

    def values(self, shape, dtype, terms=1):
        """With enough zeros that a sum of `terms` of them, times others, is exact."""
        rng = self.context.rng
        if not self.rounds or dtype == np.bool_ or (is_inexact(dtype) and not self.whole):
            return random(rng, shape, dtype)
        x = whole_numbers(rng, shape, float)
        if dtype.kind == "c":
            x = x + 1j * whole_numbers(rng, shape, float)
        # A tangent adds two such sums.
        density = self.exact_terms / max(terms, 1) / (2 if self.context.order else 1)
        if density < 1:
            x = x * (rng.random(shape) < density)
        return np.asarray(abs(x) if dtype.kind == "u" else x).astype(dtype)

    def operand(self, name, shape, dtype, is_filter=False):
        def draw():
            return self.values(shape, dtype, self.terms if is_filter else 1)

        return Operand(name, draw, draw if is_inexact(dtype) else None)

    def fill(self):
        """A Python number that fits the result."""
        dtype = self.dtypes[-1]
        choices = {"b": [1], "u": [1, 2], "c": [1, 2 - 1j]}.get(dtype.kind, [1, -2])
        return self.context.pick(0, *choices)

    def accuracy(self, at_least=0.0):
        """A problem's fields. `at_least` is for an algorithm that rounds even whole numbers."""
        tolerance = at_least
        if self.rounds and (at_least or not self.whole):
            order = self.context.order
            stored = max(map(epsilon, self.stored))
            summed = min(stored, epsilon(np.float32))
            # Errors add as a random walk, and a derivative stores some partial sums.
            terms = max(self.terms, self.gradient_terms if order else 0)
            tolerance += stored * (2 + 2 * order) + summed * (8 + 2 * terms**0.5)
        has_whole = self.whole or not all(map(is_inexact, self.dtypes))
        return {
            "tolerance": tolerance if self.rounds else 0.0,
            "scale": (4 if has_whole else 2) * max(self.terms, 1) ** 0.5,
            "cotangent": lambda shape, dtype: self.values(shape, dtype, self.gradient_terms),
        }

    def fft_error(self):
        """It rounds at each of some twenty stages, in at least float32."""
        return 20 * min(max(map(epsilon, self.stored)), epsilon(np.float32))
