"""How far choices are from the best. A *regret* is a choice's time over the best timed one's."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from tools.planners.planners import Constants
from tools.planners.store import Case, Timings


class Regret(NamedTuple):
    mean: float
    worst: float

    def __str__(self) -> str:
        return f"mean {self.mean:.3f}, worst {self.worst:.2f}"


def timed_cases(timings: Timings) -> list[Case]:
    return [case for case in timings.cases if len(case.us) > 1]


def estimated_us(timings: Timings, tiling: Any, constants: Constants) -> float:
    return timings.planner.cycles(tiling, timings.device, constants) / timings.device.cycles_per_us


def choice(timings: Timings, case: Case, constants: Constants) -> Any:
    return timings.planner.ranked(case.problem, timings.device, constants)[0]


def timed_choice(timings: Timings, case: Case, constants: Constants) -> Any:
    """The planner's first finalist that has a time, or else the cheapest tiling that has one."""
    ranked = timings.planner.ranked(case.problem, timings.device, constants)
    finalist = next((tiling for tiling in ranked if tiling in case.us), None)
    return finalist or min(case.us, key=lambda tiling: estimated_us(timings, tiling, constants))


def regret(cases: Sequence[Case], choices: Sequence[Any]) -> Regret:
    pairs = zip(cases, choices, strict=True)
    ratios = [case.us[choice] / min(case.us.values()) for case, choice in pairs]
    return Regret(statistics.mean(ratios), max(ratios))
