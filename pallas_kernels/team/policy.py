"""The shape of a launch: a league of teams of threads, and each team's scratch memory."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pallas_kernels.team.device import KIB, WARP_SIZE, Device, as_device
from pallas_kernels.team.indexing import round_up
from pallas_kernels.team.scratch import Allocation, Scratch, as_count

WARPGROUP_SIZE = 128  # Mosaic launches whole warpgroups.
WARPGROUP_WARPS = WARPGROUP_SIZE // WARP_SIZE
USUAL_LANES = 256  # Enough warps to wait on memory together, and several teams to an SM.
WORKSPACE_BYTES = 2**31  # All the level-1 scratch of a launch, unless its policy counts the teams.
MOST_TEAMS = 2**62  # A league rank is an int64, with room for a step past the last one.


class _Auto(enum.Enum):
    AUTO = "AUTO"

    def __repr__(self) -> str:
        return "team.AUTO"


AUTO: Any = _Auto.AUTO


@dataclasses.dataclass(frozen=True)
class TeamPolicy:
    """A league of teams. A team has `team_size` threads, and a thread has `vector_length` lanes.

    Planning needs no GPU. A `device` is a name such as "H100"; the default is JAX's default GPU,
    or an H100 if there is none.

    Args:
        league_size: The number of teams. It may be zero, or more than a GPU can launch at once.
        team_size: Any count whose product with `vector_length` is at most 1024, or `AUTO`.
        vector_length: A power of two up to 32, or `AUTO`.
        scratch: `Scratch` buffers, by name.
        teams_in_flight: At most this many teams are launched, and work through the league. It
            bounds level-1 scratch. The default is what keeps the GPU busy.
    """

    league_size: int
    team_size: int = AUTO
    vector_length: int = 1
    scratch: Mapping[str, Scratch] = dataclasses.field(default_factory=dict)
    teams_in_flight: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        counts = {"league_size": as_count("league_size", self.league_size, 0)}
        if counts["league_size"] > MOST_TEAMS:
            raise ValueError(
                f"league_size={self.league_size} is past the limit of 2**62; give each team more "
                "work."
            )
        for name, unset in ("team_size", AUTO), ("vector_length", AUTO), ("teams_in_flight", None):
            if (value := getattr(self, name)) is not unset:
                counts[name] = as_count(name, value, 1)
        length = counts.get("vector_length", 1)
        if WARP_SIZE % length:
            raise ValueError(
                f"vector_length={length} can't launch; use a power of two up to {WARP_SIZE}."
            )
        if counts.get("team_size", 1) * length > Device.max_team_size:
            raise ValueError(
                f"team_size={self.team_size} with vector_length={length} is "
                f"{self.team_size * length} lanes, and a team may have {Device.max_team_size}; "
                f"use a team_size of at most {Device.max_team_size // length}."
            )
        scratch = {} if self.scratch is None else self.scratch
        if not isinstance(scratch, Mapping) or not all(
            isinstance(name, str) and isinstance(s, Scratch) for name, s in scratch.items()
        ):
            raise TypeError(f'scratch={scratch!r} must be a dict such as {{"tile": Scratch(...)}}.')
        self.__dict__.update(counts, scratch=dict(scratch))

    def __hash__(self) -> int:
        sizes = self.league_size, self.team_size, self.vector_length, self.teams_in_flight
        return hash((sizes, frozenset(self.scratch.items())))

    def team_size_max(self, device: str | Device | None = None) -> int:
        """The largest team that can launch with this vector length and scratch."""
        device, length = as_device(device), self._vector_length
        for size in range(device.max_team_size // length, 1, -1):
            if not self._with(size)._why_too_much_scratch(device):
                return size
        check(self._with(1), device)
        return 1

    def team_size_recommended(self, device: str | Device | None = None) -> int:
        """What `AUTO` takes: the size that keeps most lanes at work, and else the most usual."""
        device, length = as_device(device), self._vector_length
        largest = self.team_size_max(device)
        sizes = [min(lanes // length, largest) for lanes in (USUAL_LANES, 128, 512, 1024)]
        return max(sizes, key=lambda size: size * resident_teams(self._with(size), device))

    def resolved(self, device: str | Device | None = None) -> "TeamPolicy":
        """This policy as it would launch, with no `AUTO`, or a `ValueError` if it can't."""
        device = as_device(device)
        auto = self.team_size is AUTO
        policy = self._with(self.team_size_recommended(device) if auto else self.team_size)
        check(policy, device)
        if policy.teams_in_flight or not (each := _bytes_at(policy, 1)):
            return policy
        busy = device.sm_count * resident_teams(policy, device)
        return dataclasses.replace(policy, teams_in_flight=min(busy, WORKSPACE_BYTES // each))

    @property
    def shared_bytes(self) -> int:
        """The level-0 scratch of one team. Each buffer rounds up to 1 KiB."""
        return _bytes_at(self.resolved() if self.team_size is AUTO else self, 0)

    @property
    def workspace_bytes(self) -> int:
        """The level-1 scratch of all the teams in flight."""
        open_ended = self.team_size is AUTO or (_bytes_at(self, 1) and not self.teams_in_flight)
        policy = self.resolved() if open_ended else self
        return grid_size(policy) * _bytes_at(policy, 1)

    @property
    def _vector_length(self) -> int:
        if self.vector_length is not AUTO:
            return self.vector_length
        room = WARP_SIZE if self.team_size is AUTO else max(USUAL_LANES // self.team_size, 1)
        return min(1 << (room.bit_length() - 1), WARP_SIZE)

    def _with(self, team_size: int) -> "TeamPolicy":
        return dataclasses.replace(self, team_size=team_size, vector_length=self._vector_length)

    def _why_too_much_scratch(self, device: Device) -> str | None:
        if self.shared_bytes > device.max_shared_bytes:
            return (
                f"scratch takes {self.shared_bytes} bytes of shared memory with "
                f"team_size={self.team_size}, and {device.name} allows a team "
                f"{device.max_shared_bytes}; use less, or move some to level=1."
            )
        if _bytes_at(self, 1) > WORKSPACE_BYTES:
            return (
                f"scratch takes {_bytes_at(self, 1)} bytes at level 1 with "
                f"team_size={self.team_size}, and a team may have {WORKSPACE_BYTES}; use less."
            )
        return None

    def __str__(self) -> str:
        if AUTO in (self.team_size, self.vector_length):
            return repr(self)
        memory = {"shared": self.shared_bytes, "workspace": self.workspace_bytes}
        used = "".join(f", {size // KIB} KiB {name}" for name, size in memory.items() if size)
        lanes = f" of {self.vector_length} lanes" if self.vector_length > 1 else ""
        return f"{grid_size(self)} x {self.team_size} threads{lanes}{used}"


# What follows is for launchers and planners, and takes a policy with no AUTO.


def check(policy: TeamPolicy, device: Device) -> None:
    """Refuses what would compile and then fail to launch."""
    if why := policy._why_too_much_scratch(device):
        raise ValueError(why)


def grid_size(policy: TeamPolicy) -> int:
    teams = min(policy.league_size, Device.max_grid_size)
    return min(teams, policy.teams_in_flight or teams)


def rank_type(policy: TeamPolicy) -> np.dtype:
    """Of a league rank, with room for a team's step past the last one."""
    step = grid_size(policy) if grid_size(policy) < policy.league_size else 0
    return np.dtype(np.int32 if policy.league_size + step < 2**31 else np.int64)


def lane_count(policy: TeamPolicy) -> int:
    return policy.team_size * policy.vector_length


def block_size(policy: TeamPolicy) -> int:
    """The CUDA threads launched for a team. Those past its last lane leave at once."""
    return round_up(lane_count(policy), WARPGROUP_SIZE)


def allocations(policy: TeamPolicy, level: int) -> dict[str, Allocation]:
    return {
        name: Allocation(
            math.prod(s.shape) * (policy.team_size if s.per == "thread" else 1), np.dtype(s.dtype)
        )
        for name, s in policy.scratch.items()
        if s.level == level
    }


def _bytes_at(policy: TeamPolicy, level: int) -> int:
    return sum(each.padded_bytes for each in allocations(policy, level).values())


def resident_teams(policy: TeamPolicy, device: Device, registers_per_thread: int = 32) -> int:
    """How many teams one SM runs at a time."""
    threads = block_size(policy)
    return min(
        device.shared_bytes_per_sm // (policy.shared_bytes + 2 * KIB),
        device.threads_per_sm // threads,
        device.registers_per_sm // (threads * round_up(registers_per_thread, 8)),
    )
