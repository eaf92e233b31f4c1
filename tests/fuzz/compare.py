"""Says how a result differs from its answer."""

import numpy as np

from tests.fuzz.problem import is_inexact, widen


class WrongResult(AssertionError):
    pass


def require(condition, complaint):
    if not condition:
        raise WrongResult(complaint)


def same_type(what, actual, shape, dtype):
    require(
        actual.shape == shape and actual.dtype == dtype,
        f"{what} is {actual.dtype}{list(actual.shape)}, not {np.dtype(dtype)}{list(shape)}",
    )


def within(what, actual, expected, allowed):
    """NaN and infinity must be in the same places."""
    with np.errstate(invalid="ignore"):
        errors = abs(actual - expected)
    close = (errors <= allowed) if np.any(allowed) else False
    wrong = ~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    if wrong.any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        actual, expected, allowed = (
            np.broadcast_to(x, wrong.shape)[at] for x in (actual, expected, allowed)
        )
        raise WrongResult(
            f"{what} is wrong in {wrong.sum()} of {wrong.size} places. At {at} it is {actual}, "
            f"not {expected} within {allowed:.2g}"
        )


def values(what, actual, expected, dtype, problem):
    same_type(what, actual, expected.shape, dtype)
    if not is_inexact(dtype):
        expected = expected.astype(dtype)  # Integers wrap around, and bool is an OR.
    actual, expected = widen(actual), widen(expected)
    largest = np.max(abs(expected), where=np.isfinite(expected), initial=int(is_inexact(dtype)))
    within(what, actual, expected, problem.tolerance * max(largest, problem.scale))


def adjoint(what, gradient, probe, cotangents, slopes, problem):
    """Holds <gradient, probe> to <cotangents, slopes>, where the slopes are along the probe.

    The probe is random and nowhere zero, so one wrong element shows. Rounding errors don't depend
    on it, and add up as their 2-norm.
    """
    gradient = widen(gradient)
    require(np.isfinite(gradient).all(), f"{what} is not finite")
    expected = sum((widen(c) * s).sum().real for c, s in zip(cotangents, slopes, strict=True))
    usual = problem.scale * sum(c.size for c in cotangents) ** 0.5
    norm = max(np.linalg.norm(gradient.ravel()), usual)
    allowed = problem.tolerance * norm * abs(probe).max(initial=0)
    within(f"{what}, times a probe,", (gradient * probe).sum().real, np.float64(expected), allowed)
