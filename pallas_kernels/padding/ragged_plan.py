"""Chooses the launch that fills the padding of a ragged batch."""

import dataclasses
import math
from typing import Any

import numpy as np

from pallas_kernels import team

TEAM_SIZE = 256
STEPS = 4  # Vectors for each thread, so that a team with nothing to write still covers 16 KiB.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The array as (rows, positions, depth), with a length for each row."""

    rows: int
    positions: int
    depth: int
    dtype: np.dtype

    kernel = "ragged"
    reason = "it writes only the padding, in place"

    @property
    def width(self) -> int:
        """Elements in one vector."""
        return team.ACCESS_BYTES // self.dtype.itemsize

    @property
    def policy(self) -> team.TeamPolicy:
        size = self.rows * self.positions * self.depth
        return team.TeamPolicy(team.ceil_div(size, TEAM_SIZE * STEPS * self.width), TEAM_SIZE)

    def __str__(self) -> str:
        return f"{self.policy}, {STEPS} vectors of {self.width} a thread"


def plan(x: Any, axis: int) -> Plan:
    rows, depth = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    return Plan(rows, x.shape[axis], depth, np.dtype(x.dtype))
