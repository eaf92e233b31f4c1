"""Chooses the kernel and the launch for a batch of eigenproblems."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from pallas_kernels import team
from pallas_kernels.eigen.layout import Layout

MAX_ORDER = 512
LANE_TEAM_SIZE = 128
LARGEST_LANE_ORDER = {"float32": 11, "float64": 9, "complex64": 8, "complex128": 6}
SMALLEST_BISECTED_ORDER = {"float32": 30, "float64": 60}
REGISTERS = {"float32": 72, "float64": 104, "complex64": 96, "complex128": 104}
LARGEST_PAIRED_ORDER = 72
LARGEST_PRODUCT_BYTES = 256
TEAM_SIZES = 128, 256, 384, 512


@dataclasses.dataclass(frozen=True)
class LanePlan:
    batch: int
    order: int
    dtype: np.dtype
    vectors: bool = True

    kernel = "lane_jacobi"
    reason = "a matrix fits in one thread's registers"

    @property
    def pitch(self) -> int:
        """Between matrices in shared memory. Odd, so that threads fall in different banks."""
        return self.order**2 | 1

    @property
    def policy(self) -> team.TeamPolicy:
        scratch = {"matrices": team.Scratch((LANE_TEAM_SIZE, self.pitch), self.dtype)}
        league_size = team.ceil_div(self.batch, LANE_TEAM_SIZE)
        return team.TeamPolicy(league_size, LANE_TEAM_SIZE, scratch if self.vectors else {})

    def __str__(self) -> str:
        return f"{self.policy}, one {self.order}x{self.order} matrix a thread"


@dataclasses.dataclass(frozen=True)
class ProductPlan(LanePlan):
    kernel = "lane_products"


def no_product_kernel(n: int, dtype: np.dtype, derivative_order: int) -> str | None:
    if derivative_order > 1:
        return "the products of higher derivatives are XLA's"
    if not isinstance(n, int) or n * n * dtype.itemsize > LARGEST_PRODUCT_BYTES:
        return "the products of matrices past one thread's registers are XLA's"
    return None


@dataclasses.dataclass(frozen=True)
class TeamPlan:
    batch: int
    layout: Layout
    solver: str | None  # For values alone, the second launch's method: "ql" or "bisection".
    teams_in_flight: int | None = None
    solver_columns: int = 2

    @property
    def kernel(self) -> str:
        return f"householder_{self.solver or 'ql'}"

    @property
    def reason(self) -> str:
        if self.layout.in_workspace:
            return "a matrix is too large for shared memory"
        return "a matrix fits in shared memory, but not in one thread's registers"

    @property
    def policy(self) -> team.TeamPolicy:
        layout = self.layout
        league_size, scratch = (
            team.ceil_div(self.batch, layout.slots),
            layout.scratch(not self.solver),
        )
        return team.TeamPolicy(league_size, layout.team_size, scratch, self.teams_in_flight)

    @property
    def solver_layout(self) -> Layout:
        n, real = self.layout.order, team.part_type(self.layout.dtype)
        # QL's chains fill one warp. Bisection wants every thread.
        crew_size = (
            4 if self.solver == "ql" else team.ceil_div(team.round_up(n, 4), self.solver_columns)
        )
        team_size = team.round_up(crew_size, team.WARPGROUP_SIZE)
        return Layout(
            n, real, crew_size, team_size // crew_size, team_size, refinement=self.layout.refinement
        )

    @property
    def solver_policy(self) -> team.TeamPolicy:
        layout = self.solver_layout
        scratch = {"tridiagonal": layout.scratch(vectors=False)["tridiagonal"]}
        return team.TeamPolicy(team.ceil_div(self.batch, layout.slots), layout.team_size, scratch)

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


def _resident_teams(device: team.Device, plan: TeamPlan) -> int:
    return plan.policy.resident_teams(device, REGISTERS[plan.layout.dtype.name])


def _plans_in_shared_memory(device: team.Device, single: TeamPlan) -> Iterator[TeamPlan]:
    layout = single.layout
    threads = layout.crew_size if single.solver else max(layout.crew_size, layout.chunks)
    for team_size in TEAM_SIZES:
        for slots in range(1, team_size // threads + 1):
            larger = dataclasses.replace(layout, slots=slots, team_size=team_size)
            plan = dataclasses.replace(single, layout=larger)
            if _resident_teams(device, plan):
                yield plan


def _cheapest(device: team.Device, plans: list[TeamPlan]) -> list[TeamPlan]:
    """A core's time is about half waiting, once for each wave of teams, and half work."""
    resident = [_resident_teams(device, plan) for plan in plans]
    wait = max(teams * plan.layout.slots for teams, plan in zip(resident, plans, strict=True))

    def cost(plan: TeamPlan, at_once: int) -> float:
        teams, layout = team.ceil_div(plan.policy.league_size, device.cores), plan.layout

        def in_whole_warps(threads: int) -> float:
            return team.round_up(layout.slots * threads, team.WARP_SIZE) / threads

        work = in_whole_warps(layout.crew_size)
        if not plan.solver:
            work = (
                0.5 * work + 0.35 * in_whole_warps(layout.chunks) + in_whole_warps(1) / layout.order
            )
        # The more teams share a core, the less they keep in step.
        waves = max(1, teams / at_once)
        waves += (math.ceil(waves) - waves) / at_once
        return (waves * wait + teams * work) * layout.team_size**0.05

    return [p for p, _ in sorted(zip(plans, resident, strict=True), key=lambda pair: cost(*pair))]


def team_plan(device: team.Device, batch: int, n: int, dtype: np.dtype, vectors: bool) -> TeamPlan:
    bisects = n >= SMALLEST_BISECTED_ORDER[team.part_type(dtype).name]
    solver = None if vectors else "bisection" if bisects else "ql"
    crew_size = _crew_size(n, dtype)
    layout = Layout(
        n,
        dtype,
        crew_size,
        1,
        team.round_up(crew_size, team.WARPGROUP_SIZE),
        tiles_at_once=4 if n > LARGEST_PAIRED_ORDER else 1,
    )
    if plans := list(_plans_in_shared_memory(device, TeamPlan(batch, layout, solver))):
        return _cheapest(device, plans)[0]
    plan = TeamPlan(batch, dataclasses.replace(layout, in_workspace=True), solver)
    return dataclasses.replace(plan, teams_in_flight=device.cores)


@functools.lru_cache(1024)
def choose(
    device: team.Device, batch: int, n: int, dtype: np.dtype, vectors: bool
) -> LanePlan | TeamPlan:
    if n <= LARGEST_LANE_ORDER[dtype.name]:
        return LanePlan(batch, n, dtype, vectors)
    return team_plan(device, batch, n, dtype, vectors)


def unsupported(n: int) -> str | None:
    if n > MAX_ORDER:
        return f"a is {n} x {n}, and the kernels take matrices up to {MAX_ORDER} x {MAX_ORDER}"
    return None


def why_slower(
    device: team.Device, batch: int, n: int, dtype: np.dtype, vectors: bool
) -> str | None:
    """Where cuSOLVER measured faster on an H200. It can spread one matrix over many cores."""
    plan = choose(device, batch, n, dtype, vectors)
    if isinstance(plan, LanePlan):
        return None
    if plan.layout.in_workspace:
        if vectors:
            return "cuSOLVER is faster on matrices that are too large for shared memory"
        slower = batch < n // 8
    elif vectors and dtype == np.float64:
        # cuSOLVER has a faster route for a batch up to n = 128, and another for one matrix.
        slower = 1 < batch <= 32 if 112 < n <= 128 else batch == 1 and n > 128
    else:
        slower = False
    return "cuSOLVER is faster on so few matrices of this size" if slower else None
