"""Chooses the launches that zero the padding of a blocked array: one for each padded axis."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_kernels import team
from pallas_kernels.padding.tail import Tail

TEAM_SIZE = 256
# Where most sectors hold no padding, narrow stores take 25% less time than masking, whose loads
# also bring in a neighbouring sector. Past this many, their instructions cost more than that.
MOST_STORES_PER_SECTOR = 8

_REASONS = {
    "rows": "the padding is whole sectors, which are stored and never read",
    "dense": "the padding shares sectors with data, so they are masked and stored whole",
    "general": "it stores zeros under a mask over the inner block",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """The array as (outer, extent, periods, period), with padding only in [:, -1].

    A period is one inner block, or as few as make it aligned. Each has the same padding.
    """

    route: str
    outer: int
    extent: int
    periods: int
    period: int
    starts: np.ndarray  # Where in a period each vector that is visited starts.
    padding: np.ndarray  # For each of those vectors, which of its elements are padding.
    masked: np.ndarray  # Which of them are masked and stored whole. The rest are all padding.

    @property
    def steps(self) -> int:
        """Vectors for each thread. Narrow stores take up to 20% less time with four."""
        return 4 if self.route == "general" else 2

    @property
    def width(self) -> int:
        return self.padding.shape[1]

    @property
    def visits(self) -> tuple[int, int, int]:
        return self.outer, self.periods, len(self.starts)

    @property
    def policy(self) -> team.TeamPolicy:
        teams = team.ceil_div(math.prod(self.visits), TEAM_SIZE * self.steps)
        return team.TeamPolicy(teams, TEAM_SIZE)

    def __str__(self) -> str:
        return f"{self.policy}, {len(self.starts)} vectors of {self.width} in every {self.period}"


@dataclasses.dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]

    @property
    def _routes(self) -> list[str]:
        return list(dict.fromkeys(launch.route for launch in self.launches))

    @property
    def kernel(self) -> str:
        return "+".join(self._routes)

    @property
    def reason(self) -> str:
        return "; ".join(_REASONS[route] for route in self._routes)

    def __str__(self) -> str:
        return "; ".join(map(str, self.launches))


def _touched(mask: np.ndarray, size: int) -> np.ndarray:
    """The mask, grown to cover every aligned group of `size` that it has a part of."""
    return mask.reshape(-1, size).any(1).repeat(size)


def _launch(x: Any, tail: Tail) -> Launch:
    axis, itemsize = tail.outer_axis % x.ndim, x.dtype.itemsize
    block, blocks = math.prod(tail.block), math.prod(x.shape[axis + 1 : -len(tail.block)])
    # A sector's elements, or as many as stay aligned.
    sector = math.gcd(blocks * block, team.SECTOR_BYTES // itemsize)
    period = math.lcm(block, sector)
    mask = np.tile(np.broadcast_to(tail.mask(), tail.block).ravel(), period // block)
    mixed = _touched(mask, sector) & _touched(~mask, sector)

    widest = team.access_width(period, itemsize)
    widths = [widest >> halvings for halvings in range(widest.bit_length())]
    # The widest store that holds padding alone.
    width = next(n for n in widths if (_touched(mask, n) == mask).all())
    route, visited = "general", mask
    if sector * itemsize == team.SECTOR_BYTES:
        sectors, stores = (mask | mixed).sum() // sector, mask.sum() // width
        if not mixed.any():
            route = "rows"
        elif 2 * sectors * sector > period or stores > MOST_STORES_PER_SECTOR * sectors:
            route, visited, width = "dense", mask | mixed, widest
    (vectors,) = visited[::width].nonzero()
    sizes = math.prod(x.shape[:axis]), x.shape[axis], blocks * block // period, period
    masked = mixed[::width][vectors] & (route == "dense")
    return Launch(route, *sizes, vectors * width, mask.reshape(-1, width)[vectors], masked)


def plan(x: Any, tails: Sequence[Tail]) -> Plan:
    return Plan(tuple(_launch(x, tail) for tail in tails))
