"""Chooses the kernel and the tiling for a correlation. Pure Python: nothing is run or timed."""

import dataclasses
import functools
import heapq

from pallas_kernels import team
from pallas_kernels.filtering.direct import candidates, cost
from pallas_kernels.filtering.direct.problem import Problem
from pallas_kernels.filtering.direct.tiling import Shape, Tiling

FINALISTS = 24  # Tilings whose bank conflicts are counted, which is too slow to do for all.


@dataclasses.dataclass(frozen=True)
class Plan:
    kernel: str
    tiling: Tiling
    reason: str

    def __str__(self) -> str:
        tiling = self.tiling
        text = f"{tiling.policy}, tile {_by(tiling.tile)}, {tiling.run} outputs a thread"
        if self.kernel == "global":
            text += f", pieces of {_by(tiling.piece)} taps"
        return text + (f", split {tiling.splits} ways" if tiling.splits > 1 else "")


def _by(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _with_fewest_conflicts(tiling: Tiling, device: team.Device) -> tuple[float, Tiling]:
    """The tiling with its best row padding, and its cost."""
    best, fewest = tiling, cost.bank_conflicts(tiling)
    for padding in range(1, min(cost.BANKS, tiling.footprint[-1] // 2 + 2)):
        if fewest[0] == 1 or len(tiling.footprint) == 1:
            break
        padded = dataclasses.replace(tiling, row_padding=padding)
        if padded.fits(device) and (conflicts := cost.bank_conflicts(padded)) < fewest:
            best, fewest = padded, conflicts
    return cost.cycles(best, device, fewest), best


@functools.lru_cache(maxsize=256)
def plan(problem: Problem, device: team.Device) -> Plan:
    layouts = candidates.whole(problem)
    if tilings := [layout for layout in layouts if layout.fits(device)]:
        kernel, verb = "tiled", "fits"
    else:
        kernel, verb, tilings = "global", "exceeds", candidates.in_pieces(layouts, device)
    finalists = heapq.nsmallest(FINALISTS, tilings, key=lambda t: cost.cycles(t, device))
    _, best = min((_with_fewest_conflicts(t, device) for t in finalists), key=lambda pair: pair[0])
    limit = device.max_shared_bytes // team.KIB
    return Plan(kernel, best, f"a tile's footprint {verb} the {limit} KiB of shared memory")
