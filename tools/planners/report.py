"""Judges the choices that a planner really makes, from all its candidates."""

import statistics
from collections.abc import Iterator, Sequence

from tools.planners.planners import Constants
from tools.planners.regret import choice, estimated_us, regret, timed_cases, timed_choice
from tools.planners.store import Case, Timings


def _figures(timings: Timings, cases: Sequence[Case], constants: Constants) -> Iterator[str]:
    timed = [timed_choice(timings, case, constants) for case in cases]
    yield f"regret: {regret(cases, timed)}"
    ratios = [
        estimated_us(timings, tiling, constants) / case.us[tiling]
        for case, tiling in zip(cases, timed, strict=True)
    ]
    low, *_, high = statistics.quantiles(ratios, n=10, method="inclusive")
    median = statistics.median(ratios)
    yield f"estimate over time: median {median:.2f}, and {low:.2f} to {high:.2f} for four in five"
    if missing := sum(choice(timings, case, constants) not in case.us for case in cases):
        yield f"choices not timed: {missing}. The first timed finalist stands in; run `time`."


def lines(timings: Timings, other: Constants | None = None) -> Iterator[str]:
    """With `other` constants, also their figures and what they change in the benchmark."""
    cases, present = timed_cases(timings), timings.planner.constants
    yield (
        f"{timings.planner.name}: {sum(len(case.us) for case in cases)} tilings of {len(cases)} "
        f"problems, on {timings.device.name} with JAX {timings.jax_version}"
    )
    yield from (f"  {line}" for line in _figures(timings, cases, present))
    if other is None:
        return
    yield "  with the other constants:"
    yield from (f"    {line}" for line in _figures(timings, cases, other))
    for case in cases:
        before, after = choice(timings, case, present), choice(timings, case, other)
        if case.in_benchmark and before != after:
            old, new = case.us.get(before), case.us.get(after)
            change = (
                f"{old:.1f} to {new:.1f} us, {new / old - 1:+.1%}" if old and new else "not timed"
            )
            yield f"    {case.source}: {change}"
