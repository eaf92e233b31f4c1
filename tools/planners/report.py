"""Judges the choices that a planner really makes, from all its candidates."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from tools.planners.planners import Constants
from tools.planners.regret import cheapest_timed, estimated_us, regret, timed_cases
from tools.planners.store import Case, Timings


def _choices(timings: Timings, cases: Sequence[Case], constants: Constants) -> list[Any]:
    return [timings.planner.ranked(case.problem, timings.device, constants)[0] for case in cases]


def _figures(
    timings: Timings, cases: Sequence[Case], choices: Sequence[Any], constants: Constants
) -> Iterator[str]:
    pairs = list(zip(cases, choices, strict=True))
    timed = [t if t in case.us else cheapest_timed(timings, case, constants) for case, t in pairs]
    yield f"regret: {regret(cases, timed)}"
    ratios = [
        estimated_us(timings, tiling, constants) / case.us[tiling]
        for case, tiling in zip(cases, timed, strict=True)
    ]
    low, *_, high = statistics.quantiles(ratios, n=10, method="inclusive")
    median = statistics.median(ratios)
    yield f"estimate over time: median {median:.2f}, and {low:.2f} to {high:.2f} for four in five"
    if missing := sum(tiling not in case.us for case, tiling in pairs):
        yield f"choices not timed: {missing}. The cheapest timed tiling stands in; run `time`."


def lines(timings: Timings, other: Constants | None = None) -> Iterator[str]:
    """With `other` constants, also their figures and what they change in the benchmark."""
    cases, present = timed_cases(timings), timings.planner.constants
    yield (
        f"{timings.planner.name}: {sum(len(case.us) for case in cases)} tilings of {len(cases)} "
        f"problems, on {timings.device.name} with JAX {timings.jax_version}"
    )
    choices = _choices(timings, cases, present)
    yield from (f"  {line}" for line in _figures(timings, cases, choices, present))
    if other is None:
        return
    others = _choices(timings, cases, other)
    yield "  with the other constants:"
    yield from (f"    {line}" for line in _figures(timings, cases, others, other))
    for case, before, after in zip(cases, choices, others, strict=True):
        if case.in_benchmark and before != after:
            old, new = case.us.get(before), case.us.get(after)
            change = (
                f"{old:.1f} to {new:.1f} us, {new / old - 1:+.1%}" if old and new else "not timed"
            )
            yield f"    {case.source}: {change}"
