"""Chooses the kernel and the tiling for a convolution. Pure Python: nothing is run or timed."""

import dataclasses
import functools
import heapq
from collections.abc import Iterator

from pallas_kernels import team
from pallas_kernels.convolution.general import candidates, cost
from pallas_kernels.convolution.general.problem import Problem
from pallas_kernels.convolution.general.tiling import DirectTiling, RollingTiling, Tiling

FINALISTS = 12  # The direct kernel's tiles for which every block and split is costed.
MOST_SPATIAL_AXES = 12  # Each doubles the candidates and nests a loop. Twelve compile in 12 s.
MOST_AXES = 61  # Of the data. A thread's tables have two more, and NumPy indexes with up to 63.


@dataclasses.dataclass(frozen=True)
class Plan:
    kernel: str
    tiling: Tiling
    reason: str

    def __str__(self) -> str:
        tiling = self.tiling
        tile = "x".join(str(cut.run) for cut in tiling.cuts[tiling.problem.spatial.start :])
        products = cost.real_products(tiling.problem, tiling.tables)
        text = f"{tiling.policy}, tile {tile}, {products} products a turn"
        return text + (f", split {tiling.splits} ways" if tiling.splits > 1 else "")


def unsupported(axes: int, spatial_axes: int) -> str | None:
    if spatial_axes > MOST_SPATIAL_AXES:
        return f"there are {spatial_axes} spatial axes, and the kernels take {MOST_SPATIAL_AXES}"
    if axes > MOST_AXES:
        return f"the data has {axes} axes with vmap's, and the kernels take {MOST_AXES}"
    return None


def _staged(tiling: DirectTiling, device: team.Device) -> DirectTiling | None:
    staged = dataclasses.replace(tiling, staged=True)
    return staged if staged.policy.shared_bytes <= device.max_shared_bytes else None


def _direct(problem: Problem, device: team.Device, c: cost.Constants) -> Iterator[DirectTiling]:
    def cycles_when_split(tiling: DirectTiling) -> float:
        ways = list(candidates.splits(tiling, device))
        return min(cost.cycles(way, device, c) for way in ways[::-3])

    for tile in heapq.nsmallest(FINALISTS, candidates.direct_tiles(problem), cycles_when_split):
        for tiling in candidates.blocks(tile):
            if staged := _staged(tiling, device):
                yield staged
            yield from candidates.splits(tiling, device)


def ranked(
    problem: Problem, for_filter: bool, device: team.Device, c: cost.Constants = cost.FITTED
) -> list[Tiling]:
    """The finalists of both kernels, best first."""
    if for_filter:
        rolling, problem = candidates.rolling_gradients(problem, device), problem.for_filter()
    else:
        rolling = candidates.rolling(problem)
    tilings: list[Tiling] = [*rolling, *_direct(problem, device, c)]
    return sorted(tilings, key=lambda tiling: cost.cycles(tiling, device, c))


@functools.lru_cache(maxsize=256)
def plan(problem: Problem, for_filter: bool, device: team.Device) -> Plan:
    """For the problem's result, or for the gradient in its filter."""
    best = ranked(problem, for_filter, device)[0]
    limit = f"the {device.max_shared_bytes // team.KIB} KiB of shared memory"
    if isinstance(best, RollingTiling):
        return Plan("rolling", best, "a thread's registers hold the filters of its channels")
    if best.staged:
        return Plan("tiled", best, f"a tile's footprint fits {limit}")
    if _staged(best, device):
        return Plan("global", best, "the cache serves a tile's footprint as fast as shared memory")
    return Plan("global", best, f"a tile's footprint exceeds {limit}")
