"""The shape of a launch: a league of teams of threads, and each team's scratch memory."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.team.device import KIB, Device
from pallas_kernels.team.indexing import round_up

WARPGROUP_SIZE = 128  # Mosaic launches whole warpgroups.


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A buffer for each team, in shared memory (level 0) or in global memory (level 1).

    It starts with arbitrary contents.
    """

    shape: tuple[int, ...]
    dtype: DTypeLike
    level: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def allocated_bytes(self) -> int:
        return round_up(self.size * np.dtype(self.dtype).itemsize, KIB)

    @property
    def allocated_size(self) -> int:
        return self.allocated_bytes // np.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class TeamPolicy:
    league_size: int
    team_size: int
    scratch: Mapping[str, Scratch] = dataclasses.field(default_factory=dict)
    # At most this many teams are launched, and work through the league. It bounds level-1 scratch.
    teams_in_flight: int | None = None

    @property
    def grid_size(self) -> int:
        return min(self.league_size, self.teams_in_flight or self.league_size)

    def scratch_at(self, level: int) -> dict[str, Scratch]:
        return {name: buffer for name, buffer in self.scratch.items() if buffer.level == level}

    @property
    def shared_bytes(self) -> int:
        return sum(buffer.allocated_bytes for buffer in self.scratch_at(0).values())

    @property
    def workspace_bytes(self) -> int:
        return self.grid_size * sum(b.allocated_bytes for b in self.scratch_at(1).values())

    def check(self, device: Device) -> None:
        """Refuses what would compile and then fail to launch."""
        if not 0 < self.team_size <= device.max_team_size or self.team_size % WARPGROUP_SIZE:
            raise ValueError(
                f"team_size={self.team_size} can't launch; use a multiple of {WARPGROUP_SIZE} "
                f"up to {device.max_team_size}."
            )
        if not 0 < self.league_size <= device.max_league_size:
            raise ValueError(
                f"league_size={self.league_size} can't launch; use 1 to "
                f"{device.max_league_size} teams."
            )
        if self.shared_bytes > device.max_shared_bytes:
            raise ValueError(
                f"scratch takes {self.shared_bytes} bytes of shared memory, and {device.name} "
                f"allows a team {device.max_shared_bytes}; use less."
            )

    def resident_teams(self, device: Device, registers_per_thread: int) -> int:
        """How many teams one core runs at a time."""
        return min(
            device.shared_bytes_per_core // (self.shared_bytes + 2 * KIB),
            device.threads_per_core // self.team_size,
            device.registers_per_core // (self.team_size * round_up(registers_per_thread, 8)),
        )

    def __str__(self) -> str:
        memory = {"shared": self.shared_bytes, "workspace": self.workspace_bytes}
        used = "".join(f", {size // KIB} KiB {name}" for name, size in memory.items() if size)
        return f"{self.grid_size} x {self.team_size} threads{used}"
