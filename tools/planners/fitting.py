"""Fits a planner's constants to its timings, by least squares on the logarithms of both."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

from tools.planners.planners import Constants
from tools.planners.regret import estimated_us, timed_choice
from tools.planners.store import Case, Timings

FOLDS = 4
MOST_STEPS = 20
USUAL_ERROR = 0.05  # A larger one counts by its size, and not by its square.
SCALE_WEIGHT = 0.5  # Of a problem's common error, which matters only between models.
REGRET_WEIGHT = 5.0  # Of the regret to expect, were estimates within BLUR of each other ties.
BLUR = 0.03
PRIOR_WEIGHT = 0.1  # Keeps a constant that the timings say little about near its present value.
TOLERANCE = 1.015  # A tiling that slows a benchmark's problem by more is barred.


class _Guard(NamedTuple):
    """The penalty for a barred tiling that costs least. It fades as that one falls behind."""

    weight: float
    margin: float


# The search would stall on the steep one, so it starts with the gentle one.
GUARDS = _Guard(30, 0.003), _Guard(3000, 0.0005)


class _Errors:
    """Of one case's estimates."""

    def __init__(self, timings: Timings, case: Case):
        self.timings, self.tilings = timings, list(case.us)
        us = np.array(list(case.us.values()))
        self.measured = np.log(us)
        self.weights = (us.min() / us) ** 2  # A slow tiling need only look slow.
        self.allowed, self.barred = np.ones_like(us, bool), np.zeros_like(us, bool)
        if case.in_benchmark:
            present = timings.planner.constants
            chosen = self.tilings.index(timed_choice(timings, case, present))
            estimates = self._estimates(present)
            # A tiling that costs less than the present choice is no finalist, and so no threat.
            rivals = estimates >= estimates[chosen]
            self.allowed = rivals & (us <= TOLERANCE * us[chosen])
            self.barred = rivals & ~self.allowed

    def _estimates(self, constants: Constants) -> np.ndarray:
        return np.log([estimated_us(self.timings, tiling, constants) for tiling in self.tilings])

    def __call__(self, constants: Constants, guard: _Guard) -> np.ndarray:
        estimates = self._estimates(constants)
        errors = estimates - self.measured
        common = np.average(errors, weights=self.weights)
        leads = estimates[self.allowed].min() - estimates[self.barred]
        guards = guard.weight * guard.margin * np.logaddexp(leads / guard.margin, 0)
        regret = special.softmax(-estimates / BLUR) @ (self.measured - self.measured.min())
        overall = [SCALE_WEIGHT * common, REGRET_WEIGHT * regret]
        return np.concatenate([self.weights * (errors - common), overall, guards])


def fit(timings: Timings, cases: Sequence[Case], start: Constants | None = None) -> Constants:
    """By default it starts from the planner's present constants. The result has three digits."""
    kind = type(timings.planner.constants)
    present = np.array(dataclasses.astuple(timings.planner.constants))
    all_errors = [_Errors(timings, case) for case in cases]

    def residuals(changes: np.ndarray, guard: _Guard) -> np.ndarray:
        constants = kind(*(present * np.exp(changes)).tolist())
        return np.concatenate(
            [*(each(constants, guard) for each in all_errors), PRIOR_WEIGHT * changes]
        )

    changes = np.log(dataclasses.astuple(start or timings.planner.constants) / present)
    for guard in GUARDS:
        changes = optimize.least_squares(
            residuals,
            changes,
            args=(guard,),
            loss="soft_l1",
            f_scale=USUAL_ERROR,
            ftol=1e-3,
            max_nfev=MOST_STEPS,
        ).x
    return kind(*(float(f"{value:.3g}") for value in present * np.exp(changes)))


def held_out_choices(timings: Timings, cases: Sequence[Case]) -> list[Any]:
    """Each case's `timed_choice`, by constants fitted without its group."""
    groups = list(dict.fromkeys(case.group for case in cases))
    folds = [groups.index(case.group) % FOLDS for case in cases]
    fitted = {
        left_out: fit(
            timings, [c for c, fold in zip(cases, folds, strict=True) if fold != left_out]
        )
        for left_out in set(folds)
    }
    pairs = zip(cases, folds, strict=True)
    return [timed_choice(timings, case, fitted[fold]) for case, fold in pairs]
