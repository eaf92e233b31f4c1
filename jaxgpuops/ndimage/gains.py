"""How far each filter can raise its input's magnitude, which shows that int32 holds a result."""

import math
from collections.abc import Callable

import numpy as np

from jaxgpuops._core import narrowing
from jaxgpuops._core.arguments import as_array
from jaxgpuops._core.narrowing import Function, Magnitudes


def checked(gain: Callable[[Magnitudes], float]) -> Callable[[Function], Function]:
    def bound(of: Magnitudes) -> float:
        return of.largest("input", "cval") * gain(of)

    return narrowing.checked("input", requested="output", bound=bound)


def checked_morphology(function: Function) -> Function:
    """For a sum of up to four terms, each an element with up to two of the structure's heights."""

    def bound(of: Magnitudes) -> float:
        if getattr(of.arguments["input"], "dtype", None) == np.uint64:
            return math.inf  # Below zero, it wraps around to 64 bits.
        return 4 * (of.largest("input", "cval") + 2 * of.largest("structure"))

    return narrowing.checked("input", requested="output", bound=bound)(function)


def of_selection(of: Magnitudes) -> float:
    return 1


def of_weights(of: Magnitudes) -> float:
    return of.total("weights")


def of_smoothing(of: Magnitudes) -> float:
    return unknown(of) if of.largest("order") else 1


def of_differences(of: Magnitudes) -> float:
    image = of.arguments["input"]
    return 4.0 ** (image if hasattr(image, "ndim") else as_array("input", image)).ndim


def unknown(of: Magnitudes) -> float:
    """A Gaussian's derivatives grow without limit as sigma shrinks."""
    return math.inf
