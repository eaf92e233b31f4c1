"""A rough model of the fused kernel's time, in cycles of one Hopper SM.

Its constants are fitted to timings of a few hundred tilings on an H100.
"""

import math

from pallas_kernels import team
from pallas_kernels.filtering.direct.cost import (
    MEMORY_BYTES_PER_CYCLE,
    SCHEDULERS,
    STAGING_LATENCY,
    product_cost,
)
from pallas_kernels.filtering.separable.problem import Problem
from pallas_kernels.filtering.separable.tiling import SlabFilter, Tiling


def pass_instructions(problem: Problem, team_size: int, step: SlabFilter) -> float:
    """For one thread. A warp with no job in the last turn frees some of its time."""
    taps = problem.axes[step.axis].taps
    turns = (team.ceil_div(step.jobs, team_size) + step.jobs / team_size) / 2
    return turns * (step.run * (taps * product_cost(problem.sum_type) + 2) + 1.25 * taps + 20)


def registers(tiling: Tiling) -> int:
    """For one thread, fitted to what ptxas reports: its columns' history, and their next slab."""
    each = 1.25 * (tiling.problem.axes[0].taps - 1) + 1.5 * tiling.slab
    return 46 + int(tiling.problem.sum_type.itemsize // 4 * tiling.columns * each)


def _slab_instructions(tiling: Tiling) -> float:
    """For one thread: staging, the passes, and then the stream axis."""
    problem, slab, taps = tiling.problem, tiling.slab, tiling.problem.axes[0].taps
    staging = 40 + slab * (4 * tiling.staged + 10)
    passes = sum(pass_instructions(problem, tiling.team_size, step) for step in tiling.passes)
    streaming = tiling.columns * (slab * (taps * product_cost(problem.sum_type) + 5) + taps)
    return staging + passes + streaming


def _slab_bytes(tiling: Tiling) -> float:
    """Read from device memory. The cache serves some of the halo, which neighbours read too."""
    footprint, own = (math.prod(box.shape) for box in (tiling.boxes[0], tiling.boxes[-1]))
    torn_rows = footprint // tiling.boxes[0].shape[-1] * (tiling.tiles[-1] > 1)
    return (own + 0.65 * (footprint - own)) * tiling.problem.data_type.itemsize + 8 * torn_rows


def cycles(tiling: Tiling, device: team.Device) -> float:
    problem, policy, stream = tiling.problem, tiling.policy, tiling.problem.axes[0]
    slabs = team.ceil_div(min(tiling.tile[0], stream.outputs) + stream.taps - 1, tiling.slab)
    instructions = slabs * _slab_instructions(tiling)
    teams_per_sm = team.ceil_div(policy.league_size, device.sm_count)
    issue = 1.16 * teams_per_sm * instructions * tiling.team_size / team.WARP_SIZE / SCHEDULERS
    moved = policy.league_size * slabs * _slab_bytes(tiling)
    moved += problem.outputs * problem.result_type.itemsize
    memory = moved / device.sm_count / MEMORY_BYTES_PER_CYCLE
    # The teams that share an SM wait side by side, so each wave of them pays for that once.
    waves = team.ceil_div(
        teams_per_sm, max(1, team.resident_teams(policy, device, registers(tiling)))
    )
    waits = waves * (STAGING_LATENCY + 130 * slabs + instructions / 2)
    # The units work side by side, but never perfectly; a norm is a maximum with soft corners.
    return (issue**4 + memory**4) ** 0.25 + waits
