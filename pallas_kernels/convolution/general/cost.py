"""Estimates a tiling's time, in cycles of one SM. It serves only to rank tilings."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import team
from pallas_kernels.convolution.general.problem import GROUPS, INPUTS, Operand, Problem
from pallas_kernels.convolution.general.terms import Terms, access_width, aligned_pieces
from pallas_kernels.convolution.general.tiling import (
    Cut,
    DirectTiling,
    RollingTiling,
    Tiling,
    is_unrolled,
    tap_step,
)
from pallas_kernels.convolution.problem import Axis
from pallas_kernels.team.device import overlapped


@dataclasses.dataclass(frozen=True)
class Constants:
    """What is particular to these kernels. `python -m tools.planners fit` fits them."""

    issue_cycles: float = 1.0  # Of a scheduler, for each instruction.
    lone_warp_cycles: float = 1.2  # The same, for a warp that has its scheduler to itself.
    setup_instructions: float = 33.0
    turn_instructions: float = 13.0
    access_instructions: float = 4.7
    conversion_instructions: float = 1.0  # For each value of under 32 bits.
    move_instructions: float = 0.67
    staging_instructions: float = 45.0  # For each access that copies a footprint,
    staging_lines: float = 8.0  # and the lines of L1 that a warp's access takes.
    line_cycles: float = 0.83
    l2_efficiency: float = 0.8125
    l2_latencies: float = 1.0  # In a wait for data that L2 holds.
    memory_efficiency: float = 0.7772
    memory_latencies: float = 1.0  # In a wait for data that it doesn't.
    sharpness: float = 3.0  # The higher, the better the SM's units overlap.
    register_doubt: float = 0.1  # The compiler may use this share more, and so need another wave.
    single_tap_cost: float = 3.0  # Taps left over from chunks load more for each product.
    # These are shares of the memory's time.
    shared_sector_cost: float = 2.4  # Were every sector written by two warps.
    drift_cost: float = 0.41  # Warps on long strips drift apart, and their writes are scattered.
    direct_cost: float = 1.17  # For the direct kernel, whose loads don't overlap its products.
    reread_cost: float = 0.2  # More, for data that it reads again and may not find in L1 or L2.
    drift_turns: float = 6.0  # The strip's length at which half of `drift_cost` is paid.


FITTED = Constants()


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


def _traffic(
    operand: Operand, counts: Sequence[int], lanes: Sequence[int], c: Constants
) -> _Traffic:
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
    lines = min(rows * math.ceil(span * itemsize / team.Device.line_bytes), team.WARP_SIZE)
    conversions = values if itemsize < 4 else 0
    accesses = values // width
    instructions = accesses * c.access_instructions + conversions * c.conversion_instructions
    pixel_bytes = math.prod(operand.shape[INPUTS:]) * itemsize
    aligned = pixel_bytes % team.SECTOR_BYTES == 0 and span * itemsize >= team.SECTOR_BYTES
    shared = 0 if aligned else team.SECTOR_BYTES / (team.SECTOR_BYTES + span * itemsize)
    return _Traffic(values, instructions, accesses * lines, values * itemsize, shared)


def _row_traffic(tiling: RollingTiling, name: str, c: Constants) -> _Traffic:
    """The same for a box of a planar "result" or "data", whose accesses lie along its rows."""
    problem, a, line_bytes = tiling.problem, tiling.problem.spatial[-1], team.Device.line_bytes
    operand, boxes = getattr(problem, name), [getattr(table, name) for table in tiling.tables]
    pieces = aligned_pieces(boxes[a], getattr(tiling, f"{name}_alignment")(a))
    rows, values = math.prod(map(len, boxes[:a])), math.prod(map(len, boxes))
    accesses = rows * sum(len(offsets) // width for width, offsets in pieces.items())
    itemsize, across = operand.dtype.itemsize, min(tiling.tiles[a], team.WARP_SIZE)
    span = operand.shape[a] * itemsize * across / tiling.tiles[a]
    lines = min(team.WARP_SIZE / across * (1 + (span - itemsize) / line_bytes), team.WARP_SIZE)
    conversions = values if itemsize < 4 else 0
    instructions = accesses * c.access_instructions + conversions * c.conversion_instructions
    shared = 0 if span % team.SECTOR_BYTES == 0 else team.SECTOR_BYTES / (team.SECTOR_BYTES + span)
    return _Traffic(values, instructions, accesses * lines, values * itemsize, shared)


def _boxes(
    problem: Problem, tables: Sequence[Terms], lanes: Sequence[int], c: Constants
) -> list[_Traffic]:
    operands = problem.result, problem.data, problem.filter
    return [_traffic(x, [len(t[i]) for t in tables], lanes, c) for i, x in enumerate(operands)]


def real_products(problem: Problem, tables: Sequence[Terms]) -> int:
    products = math.prod(len(table.products) for table in tables)
    return products * (4 if team.is_complex(problem.sum_type) else 1)


def _product_cycles(problem: Problem, tables: Sequence[Terms]) -> int:
    return real_products(problem, tables) * (1 if problem.sum_type.char in "fF" else 2)


def registers(tiling: Tiling) -> int:
    result, data, filter = (math.prod(len(t[i]) for t in tiling.tables) for i in range(3))
    if isinstance(tiling, DirectTiling):
        base, values = 50, 1.15 * result + 0.45 * data + 0.2 * filter
        values += filter * tiling.problem.has_slopes
    elif tiling.splits:
        base, values = 40, 1.1 * result + 1.5 * data + 1.05 * filter
        rows = len(tiling.tables[tiling.walked].result)
        values += (8 + result * tiling.rows / rows) * tiling.problem.has_slopes
    else:
        base, values = 20, 1.3 * result + data + 1.25 * filter
    return round(base + values * tiling.problem.sum_type.itemsize / 4)


def _cycles(
    tiling: Tiling,
    device: team.Device,
    c: Constants,
    phases: Sequence[_Phase],
    l2_bytes: float,
    partial_sums: int,
    memory_factor: float,
) -> float:
    problem, policy = tiling.problem, tiling.policy

    def wave(teams: int) -> float:
        warps = teams * policy.team_size // team.WARP_SIZE
        return sum(
            repeats
            * overlapped(
                warps * instructions * c.issue_cycles / device.schedulers,
                warps * lines * c.line_cycles,
                instructions * c.lone_warp_cycles + latency,
                sharpness=c.sharpness,
            )
            for repeats, instructions, lines, latency in phases
        )

    teams, computing = team.ceil_div(policy.league_size, device.sm_count), 0.0
    estimate = registers(tiling)
    for count in estimate, round(estimate * (1 + c.register_doubt)):
        resident = max(team.resident_teams(policy, device, count), 1)
        waves, left = divmod(teams, resident)
        computing += (waves * wave(resident) + (wave(left) if left else 0)) / 2
    partial_bytes = partial_sums * problem.sum_type.itemsize
    memory_rate = device.sm_count * c.memory_efficiency * device.memory_bytes_per_cycle
    l2_rate = device.sm_count * c.l2_efficiency * device.l2_bytes_per_cycle
    from_memory = memory_factor * problem.nbytes / memory_rate
    from_l2 = (l2_bytes + partial_bytes) / l2_rate
    adding_up = device.launch_cycles + partial_bytes / memory_rate
    total = device.launch_cycles + overlapped(
        computing, from_memory, from_l2, sharpness=c.sharpness
    )
    return total + (adding_up if partial_sums else 0)


def _waits(device: team.Device, c: Constants) -> tuple[float, float]:
    """For L2, and for memory."""
    return c.l2_latencies * device.l2_latency, c.memory_latencies * device.memory_latency


def _rolling_cycles(tiling: RollingTiling, device: team.Device, c: Constants) -> float:
    l2_wait, memory_wait = _waits(device, c)
    problem, walked = tiling.problem, tiling.walked
    window, data, filter = _boxes(problem, tiling.tables, tiling.tiles, c)
    if problem.is_planar:
        window, data = (_row_traffic(tiling, name, c) for name in ("result", "data"))
    if problem.has_slopes:  # Two loads and a store, where there was one load.
        values, instructions, lines, nbytes, shared = window
        window = _Traffic(values, 3 * instructions, 3 * lines, 3 * nbytes, shared)
    share = tiling.rows / len(tiling.tables[walked].result)  # Of the window, that a turn finishes.
    axis, segments = problem.axes[walked], tiling.tiles[walked]
    strips = team.ceil_div(math.prod(tiling.tiles), tiling.threads)
    turns = team.ceil_div(tiling.cuts[walked].run, tiling.rows) + tiling.lead_in
    if not axis.repeats_data:
        skipped = (
            (max(axis.low, 0) + max(axis.high, 0)) // tiling.advance[1] * tiling.cuts[walked].step
        )
        turns -= min(skipped / segments, turns - 1)
    instructions = c.turn_instructions + _product_cycles(problem, tiling.tables) + data.instructions
    instructions += window.instructions * share
    if tiling.splits:
        instructions += window.values * (1 - share) * c.move_instructions
    # A turn's loads are in flight while the one before it multiplies.
    wait = max(memory_wait - instructions * c.lone_warp_cycles, 0)
    phases = [
        _Phase(1, c.setup_instructions + filter.instructions, filter.lines, l2_wait),
        _Phase(strips, data.instructions + window.instructions, data.lines, memory_wait),
        _Phase(strips * turns, instructions, data.lines + window.lines * share, wait),
    ]
    each = filter.nbytes + strips * turns * (data.nbytes + window.nbytes * share)
    partial_sums = tiling.epilogue.splits * problem.filter.size if tiling.splits > 1 else 0
    drift = 0 if tiling.splits else turns / (turns + c.drift_turns)
    factor = 1 + drift * (c.drift_cost + c.shared_sector_cost * window.shared_sectors)
    return _cycles(tiling, device, c, phases, each * tiling.threads, partial_sums, factor)


@functools.lru_cache(maxsize=4096)
def _turns(axis: Axis, cut: Cut, single_tap_cost: float) -> float:
    """Of a typical thread's loop along an axis."""
    if is_unrolled(axis, cut):
        return 1
    taps = team.ceil_div(axis.taps, tap_step(axis) * cut.parts)
    whole, left = divmod(taps, cut.chunk)
    turns = whole + min(left * single_tap_cost / cut.chunk, left)
    if axis.repeats_data:
        return turns
    window, meeting = (axis.taps - 1) * axis.dilation + 1, 0.0
    for fraction in 0.1, 0.3, 0.5, 0.7, 0.9:
        start = fraction * cut.last_origin(axis) * axis.stride - axis.low
        reach = cut.outputs[-1] * axis.stride
        meeting += max(min(axis.size * axis.spread - start, window) - max(-start - reach, 0), 0)
    return max(turns * meeting / (5 * window), 1)


def _direct_cycles(tiling: DirectTiling, device: team.Device, c: Constants) -> float:
    l2_wait, memory_wait = _waits(device, c)
    problem, tables = tiling.problem, tiling.tables
    tile, data, filter = _boxes(problem, tables, tiling.block, c)
    turns = math.prod(map(_turns, problem.axes, tiling.cuts, itertools.repeat(c.single_tap_cost)))
    footprint = math.prod(map(min, tiling.footprint, problem.data.shape)) / tiling.splits
    threads, shared_sectors = math.prod(tiling.block), data.shared_sectors
    phases = [_Phase(1, c.setup_instructions + tile.instructions, tile.lines, memory_wait)]
    if tiling.staged:
        staged = tiling.staged_data
        data = _traffic(staged, [len(table.data) for table in tables], tiling.block, c)
        width = team.access_width(staged.shape[INPUTS] * staged.shape[GROUPS], 4)
        accesses = staged.size / width / tiling.policy.team_size
        phases.append(_Phase(accesses, c.staging_instructions, c.staging_lines, l2_wait))
    instructions = _product_cycles(problem, tables) + data.instructions + filter.instructions
    phases.append(
        _Phase(turns, c.turn_instructions + instructions, data.lines + filter.lines, l2_wait)
    )
    pairs = zip(tiling.block, problem.axes, strict=True)
    filters = math.prod(block for block, axis in pairs if axis.paired)
    each = footprint * problem.data.dtype.itemsize + filters * turns * filter.nbytes
    l2_bytes = (each + threads * tile.nbytes) * tiling.splits * math.prod(tiling.blocks)
    partial_sums = tiling.splits * problem.result.size if tiling.splits > 1 else 0
    reads = turns * data.values * math.prod(tiling.tiles) * tiling.splits
    rereads = max(1 - problem.data.size / reads, 0)
    factor = c.direct_cost + c.reread_cost * rereads + c.shared_sector_cost * shared_sectors
    return _cycles(tiling, device, c, phases, l2_bytes, partial_sums, factor)


def cycles(tiling: Tiling, device: team.Device, c: Constants = FITTED) -> float:
    if isinstance(tiling, RollingTiling):
        return _rolling_cycles(tiling, device, c)
    return _direct_cycles(tiling, device, c)
