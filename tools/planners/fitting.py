"""Fits a planner's constants to its timings, by least squares on the logarithms of both."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize

from tools.planners.planners import Constants
from tools.planners.regret import cheapest_timed, estimated_us
from tools.planners.store import Case, Timings

FOLDS = 4
MOST_STEPS = 15
USUAL_ERROR = 0.05  # A larger one counts by its size, and not by its square.
SCALE_WEIGHT = 0.5  # Of a problem's common error, which matters only between models.
PRIOR_WEIGHT = 0.1  # Keeps a constant that the timings say little about near its present value.
# A tiling that would slow a benchmark's problem by over TOLERANCE should cost MARGIN more than one
# that wouldn't.
TOLERANCE, MARGIN, GUARD_WEIGHT = 1.015, 0.003, 10.0


class _Errors:
    """Of one case's estimates."""

    def __init__(self, timings: Timings, case: Case):
        self.timings, self.tilings = timings, list(case.us)
        us = np.array(list(case.us.values()))
        self.measured = np.log(us)
        self.weights = (us.min() / us) ** 2  # A slow tiling need only look slow.
        present = case.us[cheapest_timed(timings, case, timings.planner.constants)]
        self.barred = (us > TOLERANCE * present) & case.in_benchmark

    def __call__(self, constants: Constants) -> np.ndarray:
        estimates = np.log([estimated_us(self.timings, t, constants) for t in self.tilings])
        errors = estimates - self.measured
        common = np.average(errors, weights=self.weights)
        leads = estimates[~self.barred].min() + MARGIN - estimates[self.barred]
        guards = GUARD_WEIGHT * np.maximum(leads, 0)
        return np.concatenate([self.weights * (errors - common), [SCALE_WEIGHT * common], guards])


def fit(timings: Timings, cases: Sequence[Case]) -> Constants:
    """Starts from the planner's present constants. The result has three digits."""
    kind = type(timings.planner.constants)
    present = np.array(dataclasses.astuple(timings.planner.constants))
    all_errors = [_Errors(timings, case) for case in cases]

    def residuals(changes: np.ndarray) -> np.ndarray:
        constants = kind(*(present * np.exp(changes)).tolist())
        return np.concatenate([*(each(constants) for each in all_errors), PRIOR_WEIGHT * changes])

    changes = optimize.least_squares(
        residuals,
        np.zeros(len(present)),
        loss="soft_l1",
        f_scale=USUAL_ERROR,
        ftol=1e-3,
        max_nfev=MOST_STEPS,
    ).x
    return kind(*(float(f"{value:.3g}") for value in present * np.exp(changes)))


def held_out_choices(timings: Timings, cases: Sequence[Case]) -> list[Any]:
    """Each case's choice among its timed tilings, by constants fitted without its group."""
    groups = list(dict.fromkeys(case.group for case in cases))
    folds = [groups.index(case.group) % FOLDS for case in cases]
    fitted = {
        left_out: fit(
            timings, [c for c, fold in zip(cases, folds, strict=True) if fold != left_out]
        )
        for left_out in set(folds)
    }
    pairs = zip(cases, folds, strict=True)
    return [cheapest_timed(timings, case, fitted[fold]) for case, fold in pairs]
