"""Estimates a tiling's time, in cycles of one SM. It serves only to rank tilings."""

import dataclasses
import math

from pallas_kernels import team
from pallas_kernels.convolution.tensor_core.editing import EDITED_ROWS, EDITORS
from pallas_kernels.convolution.tensor_core.problem import SUM_ROWS, SUM_TYPE
from pallas_kernels.convolution.tensor_core.tiling import RUN, ForwardTiling, GradientTiling, Tiling
from pallas_kernels.team import ROW_BYTES
from pallas_kernels.team.device import overlapped


@dataclasses.dataclass(frozen=True)
class Constants:
    """What is particular to these kernels. `python -m tools.planners fit` fits them."""

    memory_efficiency: float = 0.9058
    row_cost: float = 0.75  # For TMA to load a row, over the row's time at L2's rate.
    product_cycles: float = 0.5  # For each column of a wgmma on 32 bytes of each row.
    # A narrow one waits for shared memory instead: for its 64 rows, and for each column.
    rows_cycles: float = 24.0
    column_cycles: float = 0.25

    # The forward kernel.
    sharpness: float = 2.4  # The higher, the better the SM's units overlap.
    step_cycles: float = 40.0  # Of bookkeeping,
    halo_step_cycles: float = 80.0  # and more where taps share a box,
    weights_step_cycles: float = 70.0  # and where weights pass through their ring.
    load_latencies: float = 2.647  # Of L2, until a load's first row arrives.
    miss_latencies: float = 0.4  # Of memory, more for each tile whose data L2 doesn't hold.
    box_wait: float = 0.5  # The share of a box's copy that adds to that wait.
    round_cycles: float = 80.0  # To write a round of results,
    round_column_cycles: float = 3.0  # and more for each column,
    round_line_cycles: float = 8.0  # and for each line of the tile.
    store_cycles: float = 12.0  # Of TMA, for each position in a round.
    queue_cycles: float = 13.0  # Of a slice of L2, for each SM that asks for the same weights.
    tail_cycles: float = 11.0  # For each column of the last tile, whose writing nothing hides.
    activation_column_cycles: float = 12.0  # Where no other warpgroup multiplies meanwhile.
    lone_step_cost: float = 2.5  # On the bookkeeping, where one does that and this one is alone.

    # The weight gradient's kernel.
    gradient_sharpness: float = 15.0
    mma_run_cycles: float = 11.2  # In TF32: for each run of positions,
    mma_column_cycles: float = 0.7  # and more for each of its columns,
    mma_load_cycles: float = 14.0  # and to load a run of data into registers.
    tile_cycles: float = 20.0
    contention_cycles: float = 0.15  # That the products lose to each row that TMA writes.
    lap_l2_latencies: float = 0.5882  # In a stage's lap of the ring, where L2 holds the operands,
    lap_memory_latencies: float = 0.8  # and where it doesn't.
    least_tile_cycles: float = 200.0
    sum_store_cycles: float = 1.0  # For each byte in a row of the sums.
    add_up_efficiency: float = 0.6176  # Of memory, in the launch that adds the splits' sums.
    edit_cycles: float = 400.0  # To apply an activation's slopes to a stage,
    edit_round_cycles: float = 650.0  # and more for each round of rows in each box.


FITTED = Constants()


def _instruction(columns: int, c: Constants) -> float:
    return max(c.product_cycles * columns, c.rows_cycles + c.column_cycles * columns)


def _row_cycles(tiling: Tiling, row_bytes: int, c: Constants) -> float:
    """A row that straddles two lines of L2 takes two requests."""
    requests = 2 if row_bytes % tiling.device.line_bytes else 1
    return requests * c.row_cost * ROW_BYTES / tiling.device.l2_bytes_per_cycle


def _memory_bytes(tiling: Tiling) -> float:
    problem = tiling.problem
    read = len(tiling.schedule.data_phases) / math.prod(axis.stride for axis in problem.axes)
    result_type = problem.dtype if problem.role == "w" else problem.result_type
    data = read * math.prod(problem.data_shape) * problem.dtype.itemsize
    trips = 3 if problem.has_slopes else 1
    return data + trips * math.prod(problem.result_shape) * result_type.itemsize


def _misses_l2(tiling: Tiling) -> bool:
    """Only half of L2 is near an SM."""
    return _memory_bytes(tiling) > tiling.device.l2_bytes / 2


def _from_memory(nbytes: float, device: team.Device, efficiency: float) -> float:
    return nbytes / (device.sm_count * efficiency * device.memory_bytes_per_cycle)


def _stalls(tiling: ForwardTiling, step: float, box: float, c: Constants) -> float:
    """A tile's waits for a ring that can't look far enough ahead to hide a load."""
    loads, latency = tiling.schedule.loads, c.load_latencies * tiling.device.l2_latency
    data, weights = (tiling.scratch[name].shape[0] for name in ("data_ring", "weights_ring"))
    miss = c.miss_latencies * tiling.device.memory_latency * _misses_l2(tiling)
    arrival = latency + c.box_wait * box + miss / len(loads)
    late = sum(max(arrival - ((data - 1) * len(load.taps) - 1) * step, 0) for load in loads)
    weights_late = 0 if tiling.keeps_weights else max(latency - (weights - 2) * step, 0)
    return max(tiling.chunks * late / data, tiling.steps * weights_late / weights)


def _forward(tiling: ForwardTiling, c: Constants) -> float:
    problem, schedule, device = tiling.problem, tiling.schedule, tiling.device
    instructions = tiling.warpgroups * 4 * tiling.depth // problem.row
    bookkeeping = c.step_cycles + c.halo_step_cycles * any(schedule.halo)
    bookkeeping += c.weights_step_cycles * (not tiling.keeps_weights)
    bookkeeping *= c.lone_step_cost if tiling.alternates else 1
    products = instructions * _instruction(tiling.columns, c)
    step = overlapped(products, bookkeeping, sharpness=c.sharpness)
    box = math.prod(tiling.box) * _row_cycles(tiling, problem.pixel * problem.dtype.itemsize, c)

    positions, lines = math.prod(tiling.tile), math.prod(tiling.tile) // math.prod(tiling.line)
    rounds = len(schedule.loads_by_phase) * problem.result_type.itemsize / 2
    writing = c.round_cycles + c.round_column_cycles * tiling.columns + c.round_line_cycles * lines
    if problem.has_activation and not tiling.alternates:
        writing += c.activation_column_cycles * tiling.columns
    computing = tiling.steps * step + rounds * writing + _stalls(tiling, step, box, c)

    weight_rows = 0 if tiling.keeps_weights else tiling.steps * tiling.weight_bytes // ROW_BYTES
    copying = len(schedule.loads) * tiling.chunks * box + c.store_cycles * rounds * positions
    copying += weight_rows * _row_cycles(tiling, ROW_BYTES, c)
    # Every SM asks for the same weights, and few of them lie in few slices of L2.
    all_rows = problem.outputs * problem.taps * problem.inputs / problem.row
    present = min(problem.outputs / (SUM_ROWS * tiling.channel_groups), 1)
    queueing = c.queue_cycles * device.sm_count * present * weight_rows / all_rows

    tile = overlapped(computing, copying, queueing, sharpness=c.sharpness)
    tiles = team.ceil_div(tiling.tiles, tiling.policy.league_size)
    memory = _from_memory(_memory_bytes(tiling), device, c.memory_efficiency)
    busy = overlapped(tiles * tile, memory, sharpness=c.sharpness)
    return device.launch_cycles + busy + c.tail_cycles * tiling.columns


def _gradient_products(tiling: GradientTiling, c: Constants) -> float:
    """Of one warpgroup, for one tile."""
    runs = math.prod(tiling.tile) // RUN
    if tiling.problem.dtype != SUM_TYPE:
        return runs / 2 * _instruction(tiling.columns, c)
    # TF32 goes through registers, and rows that two taps share are loaded once.
    shifts = [block * tiling.block_distance for block in range(tiling.jobs.blocks)]
    loaded = {run + shift for run in tiling.data_runs for shift in shifts}
    each = c.mma_run_cycles + c.mma_column_cycles * tiling.columns
    return runs * each + c.mma_load_cycles * len(loaded)


def _gradient(tiling: GradientTiling, c: Constants) -> float:
    problem, policy, device = tiling.problem, tiling.policy, tiling.device
    data_rows = len(tiling.jobs.boxes[0]) * math.prod(tiling.box)
    cotangent_rows = tiling.data_start // ROW_BYTES
    computing = c.tile_cycles + tiling.warpgroups * _gradient_products(tiling, c)
    computing += c.contention_cycles * (data_rows + cotangent_rows)
    copying = data_rows * _row_cycles(tiling, problem.pixel * problem.dtype.itemsize, c)
    copying += cotangent_rows * _row_cycles(tiling, problem.outputs * problem.dtype.itemsize, c)
    if _misses_l2(tiling):
        latency = c.lap_memory_latencies * device.memory_latency
    else:
        latency = c.lap_l2_latencies * device.l2_latency
    editing = 0.0
    if problem.has_slopes:
        rounds = team.ceil_div(math.prod(tiling.tile), EDITORS * EDITED_ROWS)
        editing = c.edit_cycles + c.edit_round_cycles * rounds * tiling.cotangent_boxes
    # A stage is loaded, edited, multiplied, and released one product late.
    lap = (latency + copying + editing + 2 * computing) / policy.scratch["ring"].shape[0]
    limits = computing, copying, editing, lap, c.least_tile_cycles
    tile = overlapped(*limits, sharpness=c.gradient_sharpness)

    waves = team.ceil_div(policy.league_size, device.sm_count)
    turns = waves * team.ceil_div(tiling.tiles, tiling.splits)
    storing = c.sum_store_cycles * tiling.warpgroups * tiling.columns * tiling.parts_type.itemsize
    memory = _from_memory(_memory_bytes(tiling), device, c.memory_efficiency)
    total = overlapped(turns * tile, memory, sharpness=c.gradient_sharpness)
    total += waves * (device.launch_cycles + copying + storing)
    if tiling.splits > 1:
        partial_bytes = tiling.splits * tiling.gradient_size * SUM_TYPE.itemsize
        total += device.launch_cycles + _from_memory(partial_bytes, device, c.add_up_efficiency)
    return total


def cycles(tiling: ForwardTiling | GradientTiling, c: Constants = FITTED) -> float:
    return _forward(tiling, c) if isinstance(tiling, ForwardTiling) else _gradient(tiling, c)
