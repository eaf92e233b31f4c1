"""Chooses the kernel and the launch for a batch of eigenproblems. The figures are from an H200."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import scratch, thread
from pallas_kernels.linalg.eigen.columns.layout import Layout

MAX_ORDER = 512
# Past these Jacobi runs out of registers, and compiles slowly. A team is then about as fast.
LARGEST_ORDER_IN_REGISTERS = {"float32": 11, "float64": 9, "complex64": 8, "complex128": 6}
# Two columns to a thread halve the overhead of a step. Past here too few matrices fit in an SM
# for that to keep it busy.
LARGEST_PAIRED_ORDER = 72
# Bisection's work grows with the bits. From here it is at most 1.3 times as slow as QL on a long
# batch, and twice as fast on a short one.
SMALLEST_BISECTED_ORDER = {"float32": 30, "float64": 60}
REGISTERS = {"float32": 72, "float64": 104, "complex64": 96, "complex128": 104}  # Roughly.
TEAM_SIZES = 128, 256, 384, 512


@dataclasses.dataclass(frozen=True)
class RegisterPlan:
    """One matrix to a thread."""

    batch: int
    order: int
    dtype: np.dtype
    vectors: bool = True

    kernel = "lane_jacobi"
    reason = "a matrix fits in one thread's registers"

    @property
    def policy(self) -> team.TeamPolicy:
        buffers = thread.writing_scratch(self.order**2, self.dtype) if self.vectors else {}
        return thread.policy(self.batch, buffers)

    def __str__(self) -> str:
        return f"{self.policy}, one {self.order}x{self.order} matrix a thread"


@dataclasses.dataclass(frozen=True)
class TeamPlan:
    """Several matrices to a team."""

    batch: int
    layout: Layout
    solver: str | None  # For values alone, the second launch's method: "ql" or "bisection".
    teams_in_flight: int | None = None

    @property
    def kernel(self) -> str:
        return f"householder_{self.solver or 'ql'}"

    @property
    def reason(self) -> str:
        if self.layout.in_workspace:
            return "a matrix is too large for shared memory"
        return "a matrix fits in shared memory, but not in one thread's registers"

    @functools.cached_property
    def policy(self) -> team.TeamPolicy:
        layout, buffers = self.layout, scratch.buffers(self.layout, vectors=not self.solver)
        league_size = team.ceil_div(self.batch, layout.slots)
        return team.TeamPolicy(
            league_size, layout.team_size, scratch=buffers, teams_in_flight=self.teams_in_flight
        )

    @property
    def solver_layout(self) -> Layout:
        n, real = self.layout.rows, team.part_type(self.layout.dtype)
        # QL's chains fill one warp. In bisection each thread finds two values.
        crew_size = 4 if self.solver == "ql" else team.round_up(n, 4) // 2
        team_size = team.round_up(crew_size, team.WARPGROUP_SIZE)
        return Layout(n, n, real, crew_size, team_size // crew_size, team_size)

    @property
    def solver_policy(self) -> team.TeamPolicy:
        layout = self.solver_layout
        names = ("tridiagonal", "row_factors") if self.solver == "ql" else ("tridiagonal",)
        buffers = {name: scratch.buffers(layout, vectors=True)[name] for name in names}
        return team.TeamPolicy(
            team.ceil_div(self.batch, layout.slots), layout.team_size, scratch=buffers
        )

    def resident_teams(self, device: team.Device) -> int:
        return team.resident_teams(self.policy, device, REGISTERS[self.layout.dtype.name])

    def __str__(self) -> str:
        text = f"{self.policy}, {self.layout.crew_size} threads a matrix"
        return f"{text}; then {self.solver_policy}" if self.solver else text


def _crew_size(n: int, dtype: np.dtype) -> int:
    """From n and the type alone, since it sets the order of sums."""
    width = team.ACCESS_BYTES // dtype.itemsize
    columns_per_thread = min(width, 2) if n <= LARGEST_PAIRED_ORDER else 1
    least = team.ceil_div(team.round_up(n, width), columns_per_thread)
    # Rounded up a little, so that most of a sum over the crew is by shuffles.
    return team.round_up(least, min(team.WARP_SIZE, 1 << max(0, least.bit_length() - 4)))


def _plans_in_shared_memory(device: team.Device, single: TeamPlan) -> Iterator[TeamPlan]:
    layout = single.layout
    threads = layout.crew_size if single.solver else max(layout.crew_size, layout.chunks)
    for team_size in TEAM_SIZES:
        for slots in range(1, team_size // threads + 1):
            larger = dataclasses.replace(layout, slots=slots, team_size=team_size)
            plan = dataclasses.replace(single, layout=larger)
            if plan.resident_teams(device):
                yield plan


def _cost(device: team.Device, plan: TeamPlan, capacity: int) -> float:
    """One SM's time, in units of the work on a matrix. It holds `capacity` of them at best."""
    layout, at_once = plan.layout, plan.resident_teams(device)
    teams = team.ceil_div(plan.policy.league_size, device.sm_count)

    def in_whole_warps(threads: int) -> float:
        return team.round_up(layout.slots * threads, team.WARP_SIZE) / threads

    work = in_whole_warps(layout.crew_size)
    if not plan.solver:  # The reflections, the rotations, and the chains that find those.
        work = 0.5 * work + 0.35 * in_whole_warps(layout.chunks) + in_whole_warps(1) / layout.rows
    # Each wave of teams also waits out one matrix's latency. Teams that share an SM drift apart,
    # which blurs the last wave.
    waves = max(1, teams / at_once)
    waves += (math.ceil(waves) - waves) / at_once
    # In a larger team, more threads wait at each barrier.
    return (waves * (0.5 * capacity + 6) + teams * work) * layout.team_size**0.1


def team_plan(device: team.Device, batch: int, n: int, dtype: np.dtype, vectors: bool) -> TeamPlan:
    bisects = n >= SMALLEST_BISECTED_ORDER[team.part_type(dtype).name]
    solver = None if vectors else "bisection" if bisects else "ql"
    crew_size = _crew_size(n, dtype)
    layout = Layout(n, n, dtype, crew_size, 1, team.round_up(crew_size, team.WARPGROUP_SIZE))
    if plans := list(_plans_in_shared_memory(device, TeamPlan(batch, layout, solver))):
        capacity = max(plan.resident_teams(device) * plan.layout.slots for plan in plans)
        return min(plans, key=lambda plan: _cost(device, plan, capacity))
    # A second team on each SM would push the workspaces out of the cache.
    return TeamPlan(batch, dataclasses.replace(layout, in_workspace=True), solver, device.sm_count)


@functools.lru_cache(1024)
def choose(
    device: team.Device, batch: int, n: int, dtype: np.dtype, vectors: bool
) -> RegisterPlan | TeamPlan:
    if n <= LARGEST_ORDER_IN_REGISTERS[dtype.name]:
        return RegisterPlan(batch, n, dtype, vectors)
    return team_plan(device, batch, n, dtype, vectors)


def unsupported(n: int) -> str | None:
    if n > MAX_ORDER:
        return f"a is {n} x {n}, and the kernels take matrices up to {MAX_ORDER} x {MAX_ORDER}"
    return None
