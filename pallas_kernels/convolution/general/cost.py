"""Estimates a tiling's time, to rank candidates.

The constants are a least-squares fit to the ranking of some 850 tilings of 33 layers on an H100.
The chosen tiling takes 4% longer than the best one timed on average, and 22% at worst.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import team
from pallas_kernels.convolution.general.problem import GROUPS, INPUTS, Operand, Problem
from pallas_kernels.convolution.general.terms import Terms, access_width
from pallas_kernels.convolution.general.tiling import (
    Cut,
    DirectTiling,
    RollingTiling,
    Tiling,
    is_unrolled,
    tap_step,
)
from pallas_kernels.convolution.problem import Axis

SCHEDULERS = 4  # On each SM, each issuing one warp's instruction in a cycle.
LINE_BYTES = 128  # What the first cache serves in a cycle.
MEMORY_BYTES_PER_CYCLE = 14.3
CACHE_BYTES_PER_CYCLE = 52.0  # From the second cache, for each SM.
MEMORY_LATENCY = 825.0
CACHE_LATENCY = 340.0
LAUNCH_CYCLES = 3500.0
SETUP_INSTRUCTIONS = 33.0
TURN_INSTRUCTIONS = 13.0
ACCESS_INSTRUCTIONS = 4.7
LONE_WARP_CYCLES = 1.2  # For each instruction of a warp that has its scheduler to itself.
LINE_CYCLES = 0.83
SHARPNESS = 3.0
MOVE_INSTRUCTIONS = 0.67
SHARED_SECTOR_COST = 2.4  # Of the memory's time, were every sector written by two warps.
DRIFT_COST = 0.41  # Warps on long strips drift apart, and their writes reach memory scattered.
DRIFT_TURNS = 6.0  # The strip's length at which half of that is paid.
REGISTER_DOUBT = 1.1  # The compiler may use this many more, and so need another wave of teams.
DIRECT_COST = 1.17  # The memory's time for the direct kernel, whose loads don't overlap products.
REREAD_COST = 0.2  # More, for data that it reads again and may not find in a cache.


class _Traffic(NamedTuple):
    """What it takes a warp to move a box between memory and its threads' registers."""

    values: int
    instructions: float
    lines: float
    nbytes: int  # Of one thread.
    shared_sectors: float  # The share of its sectors that another warp has part of.


class _Phase(NamedTuple):
    """A stretch of a thread's work that ends in a wait for memory."""

    repeats: float
    instructions: float
    lines: float
    latency: float


def _traffic(operand: Operand, counts: Sequence[int], lanes: Sequence[int]) -> _Traffic:
    """`lanes` is how many neighbouring threads differ along each axis."""
    values, width = math.prod(counts), access_width(counts, operand)
    itemsize, threads, span, rows = operand.dtype.itemsize, 1.0, float(width), 1.0
    for a in reversed(range(len(lanes))):
        along = min(lanes[a], team.WARP_SIZE / threads)
        threads *= along
        if along > 1 and operand.shape[a] > 1:
            if a >= len(lanes) + GROUPS:
                span += (along - 1) * counts[a] * operand.strides[a]
            else:
                rows *= along
    rows *= team.WARP_SIZE / threads  # Lanes beyond a small block work far from it.
    lines = min(rows * math.ceil(span * itemsize / LINE_BYTES), team.WARP_SIZE)
    conversions = values if itemsize < 4 else 0
    accesses = values // width
    instructions = accesses * ACCESS_INSTRUCTIONS + conversions
    pixel_bytes = math.prod(operand.shape[INPUTS:]) * itemsize
    aligned = pixel_bytes % team.SECTOR_BYTES == 0 and span * itemsize >= team.SECTOR_BYTES
    shared = 0 if aligned else team.SECTOR_BYTES / (team.SECTOR_BYTES + span * itemsize)
    return _Traffic(values, instructions, accesses * lines, values * itemsize, shared)


def _boxes(problem: Problem, tables: Sequence[Terms], lanes: Sequence[int]) -> list[_Traffic]:
    operands = problem.result, problem.data, problem.filter
    return [_traffic(x, [len(t[i]) for t in tables], lanes) for i, x in enumerate(operands)]


def real_products(problem: Problem, tables: Sequence[Terms]) -> int:
    products = math.prod(len(table.products) for table in tables)
    return products * (4 if team.is_complex(problem.sum_type) else 1)


def _product_cycles(problem: Problem, tables: Sequence[Terms]) -> int:
    return real_products(problem, tables) * (1 if problem.sum_type.char in "fF" else 2)


def registers(tiling: Tiling) -> int:
    result, data, filter = (math.prod(len(t[i]) for t in tiling.tables) for i in range(3))
    if isinstance(tiling, DirectTiling):
        base, values = 50, 1.15 * result + 0.45 * data + 0.2 * filter
    elif tiling.splits:
        base, values = 40, 1.1 * result + 1.5 * data + 1.05 * filter
    else:
        base, values = 20, 1.3 * result + data + 1.25 * filter
    return round(base + values * tiling.problem.sum_type.itemsize / 4)


def _soft_max(*cycles: float) -> float:
    """The largest, and more where others are close: they never overlap perfectly."""
    return sum(c**SHARPNESS for c in cycles) ** (1 / SHARPNESS)


def _cycles(
    tiling: Tiling,
    device: team.Device,
    phases: Sequence[_Phase],
    cached_bytes: float,
    partial_sums: int,
    memory_factor: float,
) -> float:
    problem, policy = tiling.problem, tiling.policy

    def wave(teams: int) -> float:
        warps = teams * policy.team_size // team.WARP_SIZE
        return sum(
            repeats
            * _soft_max(
                warps * instructions / SCHEDULERS,
                warps * lines * LINE_CYCLES,
                instructions * LONE_WARP_CYCLES + latency,
            )
            for repeats, instructions, lines, latency in phases
        )

    teams, computing = team.ceil_div(policy.league_size, device.sm_count), 0.0
    estimate = registers(tiling)
    for count in estimate, round(estimate * REGISTER_DOUBT):
        resident = max(team.resident_teams(policy, device, count), 1)
        waves, left = divmod(teams, resident)
        computing += (waves * wave(resident) + (wave(left) if left else 0)) / 2
    partial_bytes = partial_sums * problem.sum_type.itemsize
    from_memory = memory_factor * problem.nbytes / device.sm_count / MEMORY_BYTES_PER_CYCLE
    from_cache = (cached_bytes + partial_bytes) / device.sm_count / CACHE_BYTES_PER_CYCLE
    adding_up = LAUNCH_CYCLES + partial_bytes / device.sm_count / MEMORY_BYTES_PER_CYCLE
    total = LAUNCH_CYCLES + _soft_max(computing, from_memory, from_cache)
    return total + (adding_up if partial_sums else 0)


def _rolling_cycles(tiling: RollingTiling, device: team.Device) -> float:
    problem, walked = tiling.problem, tiling.walked
    window, data, filter = _boxes(problem, tiling.tables, tiling.tiles)
    share = tiling.rows / len(tiling.tables[walked].result)  # Of the window, that a turn finishes.
    axis, segments = problem.axes[walked], tiling.tiles[walked]
    strips = team.ceil_div(math.prod(tiling.tiles), tiling.threads)
    turns = team.ceil_div(tiling.cuts[walked].run, tiling.rows) + tiling.lead_in
    if not axis.repeats_data:
        skipped = (
            (max(axis.low, 0) + max(axis.high, 0)) // tiling.advance[1] * tiling.cuts[walked].step
        )
        turns -= min(skipped / segments, turns - 1)
    instructions = TURN_INSTRUCTIONS + _product_cycles(problem, tiling.tables) + data.instructions
    instructions += window.instructions * share
    if tiling.splits:
        instructions += window.values * (1 - share) * MOVE_INSTRUCTIONS
    # A turn's loads are in flight while the one before it multiplies.
    wait = max(MEMORY_LATENCY - instructions * LONE_WARP_CYCLES, 0)
    phases = [
        _Phase(1, SETUP_INSTRUCTIONS + filter.instructions, filter.lines, CACHE_LATENCY),
        _Phase(strips, data.instructions + window.instructions, data.lines, MEMORY_LATENCY),
        _Phase(strips * turns, instructions, data.lines + window.lines * share, wait),
    ]
    each = filter.nbytes + strips * turns * (data.nbytes + window.nbytes * share)
    partial_sums = tiling.splits * problem.filter.size if tiling.splits > 1 else 0
    drift = 0 if tiling.splits else turns / (turns + DRIFT_TURNS)
    factor = 1 + drift * (DRIFT_COST + SHARED_SECTOR_COST * window.shared_sectors)
    return _cycles(tiling, device, phases, each * tiling.threads, partial_sums, factor)


@functools.lru_cache(maxsize=4096)
def _turns(axis: Axis, cut: Cut) -> float:
    """Of a typical thread's loop along an axis."""
    if is_unrolled(axis, cut):
        return 1
    taps = team.ceil_div(axis.taps, tap_step(axis) * cut.parts)
    whole, left = divmod(taps, cut.chunk)
    turns = whole + min(left * 3 / cut.chunk, left)  # Single taps load more for each product.
    if axis.repeats_data:
        return turns
    window, meeting = (axis.taps - 1) * axis.dilation + 1, 0.0
    for fraction in 0.1, 0.3, 0.5, 0.7, 0.9:
        start = fraction * cut.last_origin(axis) * axis.stride - axis.low
        reach = cut.outputs[-1] * axis.stride
        meeting += max(min(axis.size * axis.spread - start, window) - max(-start - reach, 0), 0)
    return max(turns * meeting / (5 * window), 1)


def _direct_cycles(tiling: DirectTiling, device: team.Device) -> float:
    problem, tables = tiling.problem, tiling.tables
    tile, data, filter = _boxes(problem, tables, tiling.block)
    turns = math.prod(map(_turns, problem.axes, tiling.cuts))
    footprint = math.prod(map(min, tiling.footprint, problem.data.shape)) / tiling.splits
    threads, shared_sectors = math.prod(tiling.block), data.shared_sectors
    phases = [_Phase(1, SETUP_INSTRUCTIONS + tile.instructions, tile.lines, MEMORY_LATENCY)]
    if tiling.staged:
        staged = tiling.staged_data
        data = _traffic(staged, [len(table.data) for table in tables], tiling.block)
        width = team.access_width(staged.shape[INPUTS] * staged.shape[GROUPS], 4)
        phases.append(_Phase(staged.size / width / tiling.policy.team_size, 45, 8, CACHE_LATENCY))
    instructions = _product_cycles(problem, tables) + data.instructions + filter.instructions
    phases.append(
        _Phase(turns, TURN_INSTRUCTIONS + instructions, data.lines + filter.lines, CACHE_LATENCY)
    )
    pairs = zip(tiling.block, problem.axes, strict=True)
    filters = math.prod(block for block, axis in pairs if axis.paired)
    each = footprint * problem.data.dtype.itemsize + filters * turns * filter.nbytes
    cached_bytes = (each + threads * tile.nbytes) * tiling.splits * math.prod(tiling.blocks)
    partial_sums = tiling.splits * problem.result.size if tiling.splits > 1 else 0
    reads = turns * data.values * math.prod(tiling.tiles) * tiling.splits
    rereads = max(1 - problem.data.size / reads, 0)
    factor = DIRECT_COST + REREAD_COST * rereads + SHARED_SECTOR_COST * shared_sectors
    return _cycles(tiling, device, phases, cached_bytes, partial_sums, factor)


def cycles(tiling: Tiling, device: team.Device) -> float:
    if isinstance(tiling, RollingTiling):
        return _rolling_cycles(tiling, device)
    return _direct_cycles(tiling, device)
