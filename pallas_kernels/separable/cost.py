"""A rough model of the fused kernel's time, in cycles of one Hopper core."""

import math

from pallas_kernels import team
from pallas_kernels.filtering.cost import (
    CACHE_BYTES_PER_CYCLE,
    MEMORY_BYTES_PER_CYCLE,
    SCHEDULERS,
    STAGING_LATENCY,
)
from pallas_kernels.separable.problem import Problem
from pallas_kernels.separable.tiling import Pass, Tiling


def _words(problem: Problem) -> int:
    return problem.sum_type.itemsize // 4


def _product_cost(problem: Problem) -> int:
    return _words(problem) * (2 * _words(problem) if problem.sum_type.kind == "i" else 1)


def pass_instructions(problem: Problem, team_size: int, step: Pass) -> float:
    """For one thread. A warp with no job in the last turn frees some of its time."""
    taps = problem.axes[step.axis].taps
    turns = (team.ceil_div(step.jobs, team_size) + step.jobs / team_size) / 2
    return turns * (step.run * (taps * _product_cost(problem) + 2) + 1.25 * taps + 20)


def registers(tiling: Tiling) -> int:
    problem = tiling.problem
    taps = max(axis.taps for axis in problem.axes)
    history = tiling.columns * (problem.axes[0].taps - 1)
    working = max(tiling.columns * tiling.slab, *(p.run for p in tiling.passes)) + taps
    return 24 + tiling.staged + 2 * tiling.columns + _words(problem) * (history + working)


def _slab_cycles(tiling: Tiling) -> float:
    problem, slab, columns = tiling.problem, tiling.slab, tiling.columns
    taps = problem.axes[0].taps
    instructions = 40 + slab * (4 * tiling.staged + 10)
    instructions += columns * (slab * (taps * _product_cost(problem) + 5) + taps)
    passes = sum(pass_instructions(problem, tiling.team_size, p) for p in tiling.passes)
    issue = (instructions + passes) * tiling.team_size / team.WARP_SIZE / SCHEDULERS

    footprint, outputs = tiling.boxes[0].shape, math.prod(tiling.boxes[-1].shape)
    rows = math.prod(footprint[:-1]) * (tiling.tiles[-1] > 1)
    read = math.prod(footprint) * problem.data_type.itemsize + 64 * rows
    written = outputs * problem.result_type.itemsize
    cache = (read + written) / CACHE_BYTES_PER_CYCLE
    memory = (outputs * problem.data_type.itemsize + written + 32 * rows) / MEMORY_BYTES_PER_CYCLE
    # The units work side by side, but never perfectly; a norm is a maximum with soft corners.
    return sum(unit**4 for unit in (issue, cache, memory)) ** 0.25


def cycles(tiling: Tiling, device: team.Device) -> float:
    policy, stream = tiling.policy, tiling.problem.axes[0]
    slabs = team.ceil_div(min(tiling.tile[0], stream.outputs) + stream.taps - 1, tiling.slab)
    teams_per_core = team.ceil_div(policy.league_size, device.cores)
    resident = min(teams_per_core, max(1, policy.resident_teams(device, registers(tiling))))
    busy = _slab_cycles(tiling)
    # Other teams fill a team's waits for its slab and at its barriers.
    stalls = (STAGING_LATENCY / 2 + busy / 2) / resident
    # A core is partly idle while its last teams finish.
    turns = (teams_per_core + team.round_up(teams_per_core, resident)) / 2
    return turns * (slabs + 1) * (busy + stalls)
