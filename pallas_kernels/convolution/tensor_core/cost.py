"""Estimates a tiling's time, in cycles of one Hopper SM. It serves only to rank tilings.

The constants are fitted to about 2000 timed tilings of 70 layers, on an H100 and an H200.
"""

import math

from pallas_kernels import team
from pallas_kernels.convolution.tensor_core.problem import SUM_ROWS, SUM_TYPE, Problem
from pallas_kernels.convolution.tensor_core.tiling import RUN, ForwardTiling, GradientTiling, Tiling
from pallas_kernels.team import ROW_BYTES

MEMORY_BYTES = 2200  # That memory delivers to all SMs in a cycle.
CACHE_SIZE = 25e6  # The half of the L2 cache that is near an SM.
ROW_CYCLES = 1.5  # To load a row from the cache.
LAUNCH = 4000


def _overlapped(*times: float, power: float) -> float:
    """Nearly the longest: work of about equal length overlaps less, the lower the power."""
    return sum(time**power for time in times) ** (1 / power)


def _instruction(columns: int) -> float:
    """A product of 32 bytes of each line. A narrow one waits for its 64 rows of shared memory."""
    return max(columns / 2, 24 + columns / 4)


def _row_cycles(problem: Problem, channels: int) -> float:
    """A row that straddles two lines of the cache takes two requests."""
    return ROW_CYCLES * (2 if channels * problem.dtype.itemsize % ROW_BYTES else 1)


def _memory_bytes(tiling: Tiling) -> float:
    problem = tiling.problem
    read = len(tiling.schedule.data_phases) / math.prod(axis.stride for axis in problem.axes)
    result_type = problem.dtype if problem.role == "w" else problem.result_type
    data = read * math.prod(problem.data_shape) * problem.dtype.itemsize
    return data + math.prod(problem.result_shape) * result_type.itemsize


def _stalls(tiling: ForwardTiling, step: float, box: float) -> float:
    """A tile's waits for a ring that can't look far enough ahead to hide a load."""
    loads, latency = tiling.schedule.loads, 900
    data, weights = (tiling.scratch[name].shape[0] for name in ("data_ring", "weights_ring"))
    arrival = latency + box + 330 * (_memory_bytes(tiling) > CACHE_SIZE) / len(loads)
    late = sum(max(arrival - ((data - 1) * len(load.taps) - 1) * step, 0) for load in loads)
    weights_late = 0 if tiling.keeps_weights else max(latency - (weights - 2) * step, 0)
    return max(tiling.chunks * late / data, tiling.steps * weights_late / weights)


def forward(tiling: ForwardTiling) -> float:
    problem, schedule = tiling.problem, tiling.schedule
    instructions = tiling.warpgroups * 4 * tiling.depth // problem.row
    bookkeeping = 40 + 80 * any(schedule.halo) + 70 * (not tiling.keeps_weights)
    step = _overlapped(instructions * _instruction(tiling.columns), bookkeeping, power=2.4)
    box = math.prod(tiling.box) * _row_cycles(problem, problem.pixel)

    positions, lines = math.prod(tiling.tile), math.prod(tiling.tile) // math.prod(tiling.line)
    rounds = len(schedule.loads_by_phase) * problem.result_type.itemsize / 2
    computing = tiling.steps * step + rounds * (80 + 3 * tiling.columns + 8 * lines)

    weight_rows = 0 if tiling.keeps_weights else tiling.steps * tiling.weight_bytes // ROW_BYTES
    copying = len(schedule.loads) * tiling.chunks * box + weight_rows * ROW_CYCLES
    copying += 12 * rounds * positions
    # Every SM asks for the same weights, and few of them lie in few slices of the cache.
    all_rows = problem.outputs * problem.taps * problem.inputs / problem.row
    present = min(problem.outputs / (SUM_ROWS * tiling.channel_groups), 1)
    queueing = 13 * tiling.device.sm_count * present * weight_rows / all_rows

    tile = _overlapped(computing + _stalls(tiling, step, box / 2), copying, queueing, power=2.4)
    tiles = team.ceil_div(tiling.tiles, tiling.policy.league_size)
    memory = _memory_bytes(tiling) / MEMORY_BYTES
    return LAUNCH + _overlapped(tiles * tile, memory, power=2.4) + 11 * tiling.columns


def _gradient_products(tiling: GradientTiling) -> float:
    """Of one warpgroup, for one tile."""
    runs = math.prod(tiling.tile) // RUN
    if tiling.problem.dtype != SUM_TYPE:
        return runs / 2 * _instruction(tiling.columns)
    # TF32 goes through registers, and rows that two taps share are loaded once.
    shifts = [block * tiling.block_distance for block in range(tiling.jobs.blocks)]
    loaded = {run + shift for run in tiling.data_runs for shift in shifts}
    return 0.7 * runs * (16 + tiling.columns) + 14 * len(loaded)


def gradient(tiling: GradientTiling) -> float:
    problem, policy = tiling.problem, tiling.policy
    data_rows = len(tiling.jobs.boxes[0]) * math.prod(tiling.box)
    cotangent_rows = tiling.cotangent_boxes * math.prod(tiling.tile)
    computing = 20 + tiling.warpgroups * _gradient_products(tiling)
    computing += 0.15 * (data_rows + cotangent_rows)
    copying = data_rows * _row_cycles(problem, problem.pixel)
    copying += cotangent_rows * _row_cycles(problem, problem.outputs)
    # A stage is loaded, multiplied, and released one product late.
    lap = (660 if _memory_bytes(tiling) > CACHE_SIZE else 200) + copying + 2 * computing
    tile = _overlapped(computing, copying, lap / policy.scratch["ring"].shape[0], 200, power=15)

    waves = team.ceil_div(policy.league_size, tiling.device.sm_count)
    turns = waves * team.ceil_div(tiling.tiles, tiling.splits)
    storing = tiling.warpgroups * tiling.columns * tiling.parts_type.itemsize
    summing = _overlapped(turns * tile, _memory_bytes(tiling) / MEMORY_BYTES, power=15)
    adding = LAUNCH + 4 * tiling.splits * tiling.gradient_size / 1500 if tiling.splits > 1 else 0
    return summing + waves * (LAUNCH + copying + storing) + adding
