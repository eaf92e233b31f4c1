"""How many matrices a team holds in its shared memory, with a crew for each. From an H200."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import scratch
from pallas_kernels.linalg.eigen.columns.layout import Layout

# Two columns to a thread halve the overhead of a step. Past here too few matrices fit in an SM
# for that to keep it busy.
LARGEST_PAIRED_ORDER = 72
# Bisection's work grows with the bits. From here it is at most 1.3 times as slow as QL on a long
# batch, and twice as fast on a short one.
SMALLEST_BISECTED_ORDER = {"float32": 30, "float64": 60}
REGISTERS = {"float32": 72, "float64": 104, "complex64": 96, "complex128": 104}  # Roughly.
TEAM_SIZES = 128, 256, 384, 512


@dataclasses.dataclass(frozen=True)
class CrewPlan:
    batch: int
    layout: Layout
    leaves: scratch.Product

    kernel = "householder_ql"
    reason = "a matrix fits in shared memory, but not in one thread's registers"

    @functools.cached_property
    def policy(self) -> team.TeamPolicy:
        layout, buffers = self.layout, scratch.buffers(self.layout, self.leaves)
        league_size = team.ceil_div(self.batch, layout.slots)
        return team.TeamPolicy(league_size, layout.team_size, scratch=buffers)

    def resident_teams(self, device: team.Device) -> int:
        return team.resident_teams(self.policy, device, REGISTERS[self.layout.dtype.name])

    def __str__(self) -> str:
        return f"{self.policy}, {self.layout.crew_size} threads a matrix"


@dataclasses.dataclass(frozen=True)
class ValuePlan:
    """For the values alone of tridiagonal matrices, of which a team can hold far more."""

    batch: int
    order: int
    dtype: np.dtype  # It is real.
    method: Literal["ql", "bisection"]
    values_per_thread: int = 1  # In bisection.
    parts: int = 1  # The teams that share each matrix's values, to spread a short batch.

    @property
    def layout(self) -> Layout:
        # QL's chains fill one warp.
        crew_size = (
            4 if self.method == "ql" else team.round_up(self.order, 4) // self.values_per_thread
        )
        team_size = team.round_up(crew_size, team.WARPGROUP_SIZE)
        n, slots = self.order, team_size // crew_size
        return Layout(n, n, self.dtype, crew_size, slots, team_size)

    @property
    def policy(self) -> team.TeamPolicy:
        layout = self.layout
        names = ("tridiagonal", "row_factors") if self.method == "ql" else ("tridiagonal",)
        buffers = {name: scratch.buffers(layout, "vectors")[name] for name in names}
        if self.method == "bisection":
            buffers["counts"] = team.Scratch((layout.slots, self.order), np.int32)
        league_size = team.ceil_div(self.batch, layout.slots) * self.parts
        return team.TeamPolicy(league_size, layout.team_size, scratch=buffers)


def for_values(device: team.Device, batch: int, n: int, dtype: np.dtype) -> ValuePlan:
    if n < SMALLEST_BISECTED_ORDER[dtype.name]:
        return ValuePlan(batch, n, dtype, "ql")
    parts = min(team.ceil_div(n, team.WARPGROUP_SIZE), max(device.sm_count // batch, 1))
    # Two values share their loads, but a short batch needs more warps to hide each step's latency.
    is_short = batch * n <= 256 * device.sm_count or parts > 1
    return ValuePlan(batch, n, dtype, "bisection", 1 if is_short else 2, parts)


def _crew_size(n: int, dtype: np.dtype) -> int:
    """From n and the type alone, since it sets the order of sums."""
    width = team.ACCESS_BYTES // dtype.itemsize
    columns_per_thread = min(width, 2) if n <= LARGEST_PAIRED_ORDER else 1
    least = team.ceil_div(team.round_up(n, width), columns_per_thread)
    # Rounded up a little, so that most of a sum over the crew is by shuffles.
    return team.round_up(least, min(team.WARP_SIZE, 1 << max(0, least.bit_length() - 4)))


def _candidates(
    device: team.Device, batch: int, n: int, dtype: np.dtype, leaves: scratch.Product
) -> Iterator[CrewPlan]:
    crew_size = _crew_size(n, dtype)
    chunks = team.ceil_div(n * dtype.itemsize, team.ACCESS_BYTES)
    threads = max(crew_size, chunks) if leaves == "vectors" else crew_size
    for team_size in TEAM_SIZES:
        for slots in range(1, team_size // threads + 1):
            plan = CrewPlan(batch, Layout(n, n, dtype, crew_size, slots, team_size), leaves)
            if plan.resident_teams(device):
                yield plan


def _cost(device: team.Device, plan: CrewPlan, capacity: int) -> float:
    """One SM's time, in units of the work on a matrix. It holds `capacity` of them at best."""
    layout, at_once = plan.layout, plan.resident_teams(device)
    teams = team.ceil_div(plan.policy.league_size, device.sm_count)

    def in_whole_warps(threads: int) -> float:
        return team.round_up(layout.slots * threads, team.WARP_SIZE) / threads

    work = in_whole_warps(layout.crew_size)
    if plan.leaves == "vectors":  # The reflections, the rotations, and the chains that find those.
        work = 0.5 * work + 0.35 * in_whole_warps(layout.chunks) + in_whole_warps(1) / layout.rows
    # Each wave of teams also waits out one matrix's latency. Teams that share an SM drift apart,
    # which blurs the last wave.
    waves = max(1, teams / at_once)
    waves += (math.ceil(waves) - waves) / at_once
    # In a larger team, more threads wait at each barrier.
    return (waves * (0.5 * capacity + 6) + teams * work) * layout.team_size**0.1


def choose(
    device: team.Device, batch: int, n: int, dtype: np.dtype, leaves: scratch.Product
) -> CrewPlan | None:
    """None if a matrix doesn't fit."""
    plans = list(_candidates(device, batch, n, dtype, leaves))
    capacity = max((plan.resident_teams(device) * plan.layout.slots for plan in plans), default=0)
    return min(plans, key=lambda plan: _cost(device, plan, capacity), default=None)
