"""A planner's timings on one card, as JSON lines: a heading, and then one for each problem."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from pallas_kernels import team
from tools.planners.encoding import decode, encode
from tools.planners.planners import Planner

H200_FOLDER = Path(__file__).parent / "timings" / "h200"


@dataclasses.dataclass
class Case:
    source: str  # The benchmark's row or the sample that first posed the problem.
    in_benchmark: bool
    problem: tuple
    us: dict[Any, float] = dataclasses.field(default_factory=dict)  # For each tiling.

    @property
    def group(self) -> str:
        """Shared by a row's variants and gradients, which are too alike to test each other."""
        return self.source.split(", ")[0]


@dataclasses.dataclass
class Timings:
    planner: Planner
    cases: list[Case]
    # These two are set by the first timing.
    device: team.Device = team.ASSUMED_DEVICE
    jax_version: str | None = None

    def _known(self, case: Case) -> list[Any]:
        return [self.device, *self.planner.parts(*case.problem)]

    def save(self, folder: Path) -> None:
        lines = [{"device": encode(self.device, team.Device), "jax": self.jax_version}]
        for case in self.cases:
            known, kind = self._known(case), self.planner.tiling_type
            line = {"source": case.source, "in_benchmark": case.in_benchmark}
            line["problem"] = encode(case.problem, self.planner.problem_type)
            line["us"] = [[encode(t, kind, known), round(us, 2)] for t, us in case.us.items()]
            lines.append(line)
        folder.mkdir(parents=True, exist_ok=True)
        # A run that is killed must leave a whole file.
        draft = folder / f"{self.planner.name}.draft"
        draft.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
        draft.replace(_path(self.planner, folder))


def _path(planner: Planner, folder: Path) -> Path:
    return folder / f"{planner.name}.jsonl"


def load(planner: Planner, folder: Path) -> Timings:
    """With no cases, if the folder has no file for this planner."""
    if not (path := _path(planner, folder)).exists():
        return Timings(planner, [])
    heading, *lines = map(json.loads, path.read_text().splitlines())
    timings = Timings(planner, [], decode(heading["device"], team.Device), heading["jax"])
    for line in lines:
        problem = decode(line["problem"], planner.problem_type)
        case = Case(line["source"], line["in_benchmark"], problem)
        known = timings._known(case)
        case.us = {decode(t, planner.tiling_type, known): us for t, us in line["us"]}
        timings.cases.append(case)
    return timings
