"""Data for the operations that only move and select elements, and so are exact."""

import numpy as np

from tests.fuzz.problem import Operand, is_inexact
from tests.fuzz.sums import COMPLEX, FLOATS, INTEGERS, Sums
from tests.support.helpers import random


def draw_dtype(context):
    narrow = () if context.order else ("float8_e5m2", "float8_e4m3fn")
    return context.dtype(*dict.fromkeys((*FLOATS, *COMPLEX, *INTEGERS, *narrow)), "float32")


def exact_sums(context, dtype, size):
    """A gradient sums over what is shared: a fill, or an operand outside the `vmap`."""
    return Sums(context, (dtype,), 1, size, whole=True)


def data(context, name, shape, dtype):
    """With NaN, which a multiplication by zero would leave in the padding."""
    if context.order:
        return exact_sums(context, dtype, 1).operand(name, shape, dtype)

    def draw():
        x = random(context.rng, shape, dtype)
        if is_inexact(dtype):
            x[context.rng.random(shape) < 0.1] = np.nan
        return x

    return Operand(name, draw)
