"""Seats crews in teams, and gives each crew its arrays in scratch. The figures are from an H200."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pallas_kernels import team

INDEX = np.dtype(np.int32)
LONGEST_SHORT_SIDE = 128
SMALLEST_CREW, LARGEST_CREW = 8, 512  # Eight threads' chunks are one access to shared memory.
LARGEST_SHARED_TEAM = 256  # Of several crews.
REGISTERS = 128  # Of a thread, roughly.
MOST_JOINED = 24  # The real numbers in one `Crew.join`.


def panel_width(dtype: np.dtype) -> int:
    """Rows and columns are padded to a multiple of it. A thread holds a square of this side."""
    return 4 if dtype.itemsize <= 8 else 2


def padded(count: int, dtype: np.dtype) -> int:
    return team.round_up(count, panel_width(dtype))


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def crew_size(rows: int, columns: int, dtype: np.dtype) -> int:
    """From the shape and the type alone, since it sets the order of sums."""
    rows, columns = padded(rows, dtype), padded(columns, dtype)
    # Small crews waste less on each step's fixed work, while an SM holds enough of them.
    columns_each = 2.5 if columns <= 64 else 2
    rows_each = 16 if columns <= 8 else 8 if rows <= 160 else 4
    wanted = max(columns / columns_each, rows / rows_each, SMALLEST_CREW)
    if wanted > team.WARP_SIZE and min(rows, columns) > 96:
        wanted = max(wanted, columns)  # So few fit in an SM that each needs more warps.
    return min(power_of_two_above(math.ceil(wanted)), LARGEST_CREW)


class Array(NamedTuple):
    """One of a crew's arrays, stored column by column."""

    rows: int
    columns: int
    dtype: np.dtype
    in_workspace: bool = False  # Whether it is in global memory, for want of shared.
    is_packed: bool = False  # Whether its columns adjoin, for no pass goes along its rows.

    @property
    def chunk(self) -> int:
        """The rows in one access."""
        return team.ACCESS_BYTES // self.dtype.itemsize

    @property
    def pitch(self) -> int:
        """Between columns. An odd count of chunks puts neighbours in different banks."""
        chunks = team.ceil_div(self.rows, self.chunk)
        return self.rows if self.is_packed else (chunks | 1) * self.chunk

    def stride(self, crew_size: int) -> int:
        """Between crews. Those of one warp use different banks when a thread takes an entry."""
        chunks = team.ceil_div(self.columns * self.pitch, self.chunk)
        skew = min(crew_size // self.chunk, team.BANK_CHUNKS // 2)
        return (
            chunks + (skew - chunks) % team.BANK_CHUNKS * (crew_size < team.WARP_SIZE)
        ) * self.chunk


@dataclasses.dataclass(frozen=True)
class Plan:
    """A crew does one job: a matrix, with some of its right sides if it has any."""

    kernel: str
    jobs: int
    dtype: np.dtype
    arrays: Mapping[str, Array]
    crew_size: int
    slots: int = 1  # The crews in a team.
    teams_in_flight: int | None = None

    @property
    def uses_workspace(self) -> bool:
        return any(array.in_workspace for array in self.arrays.values())

    @property
    def reason(self) -> str:
        if self.uses_workspace:
            return "a problem is too large for shared memory"
        return "a problem fits in shared memory, but not in one thread's registers"

    @property
    def warps(self) -> int:
        """Of a crew."""
        return team.ceil_div(self.crew_size, team.WARP_SIZE)

    @functools.cached_property
    def policy(self) -> team.TeamPolicy:
        scratch = {
            name: team.Scratch((self.slots, x.stride(self.crew_size)), x.dtype, int(x.in_workspace))
            for name, x in self.arrays.items()
        }
        if self.warps > 1:
            for dtype in team.part_type(self.dtype), INDEX:
                shape = self.slots, self.warps, MOST_JOINED
                scratch[f"shares of {dtype}"] = team.Scratch(shape, dtype)
        return team.TeamPolicy(
            team.ceil_div(self.jobs, self.slots),
            self.slots * self.crew_size,
            scratch=scratch,
            teams_in_flight=self.teams_in_flight,
        )

    def resident_crews(self, device: team.Device) -> int:
        """On one SM."""
        return self.slots * team.resident_teams(self.policy, device, REGISTERS)

    def fills_an_sm(self, device: team.Device) -> bool:
        return self.resident_crews(device) == 1

    def __str__(self) -> str:
        return f"{self.policy}, {self.crew_size} threads a matrix"


def _in_workspace_until_it_fits(device: team.Device, plan: Plan) -> Plan:
    """Moves the later of the largest arrays first."""
    while not plan.resident_crews(device):
        shared = {name: x for name, x in plan.arrays.items() if not x.in_workspace}
        name = max(reversed(shared), key=lambda name: shared[name].rows * shared[name].columns)
        arrays = {**plan.arrays, name: shared[name]._replace(in_workspace=True)}
        # More teams would push their workspaces out of the cache.
        plan = dataclasses.replace(plan, arrays=arrays, teams_in_flight=device.sm_count)
    return plan


def seat(device: team.Device, single: Plan) -> Plan:
    """The smallest team of whole warps with which an SM holds the most crews."""
    size = single.crew_size
    fewest = max(team.WARP_SIZE // size, 1)
    single = _in_workspace_until_it_fits(device, dataclasses.replace(single, slots=fewest))
    counts = range(fewest, max(LARGEST_SHARED_TEAM // size, fewest) + 1, fewest)
    plans = [dataclasses.replace(single, slots=slots) for slots in counts]
    needed = team.ceil_div(single.jobs, device.sm_count)
    return max(plans, key=lambda plan: min(plan.resident_crews(device), needed))
