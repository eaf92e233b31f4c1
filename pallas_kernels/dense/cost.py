"""Estimates a tiling's time, in cycles of one Hopper core. It serves only to rank tilings."""

import math

from pallas_kernels import team
from pallas_kernels.dense.tiling import ForwardTiling, GradientTiling

CACHE_BYTES = 34  # That the L2 cache delivers to each core in a cycle, when all of them read.
MEMORY_BYTES = 1500  # That memory delivers to all cores in a cycle.
LATENCY = 1500  # Of a copy.


def _instruction(columns: int) -> float:
    """Of 64 rows by 32 bytes. A narrow one waits for its weights from shared memory."""
    return max(columns / 2, 24 + columns / 4)


def _overlapped(*times: float) -> float:
    """Nearly the longest of them: work of about equal length never overlaps perfectly."""
    return sum(time**6 for time in times) ** (1 / 6)


def forward(tiling: ForwardTiling) -> float:
    problem, schedule = tiling.problem, tiling.schedule
    steps, loads = len(schedule.taps) * tiling.chunks, len(schedule.loads) * tiling.chunks
    phases, instructions = len(schedule.loads_by_phase), 4 * tiling.depth // problem.row
    products = steps * max(tiling.warpgroups * instructions * _instruction(tiling.columns), 250)
    result_bytes = problem.result_type.itemsize
    stores = phases * result_bytes / 2 * (300 + 2 * tiling.columns)
    moved = loads * tiling.box_bytes + steps * tiling.weight_bytes
    moved += phases * tiling.warpgroups * math.prod(tiling.tile) * 64 * result_bytes
    data_stages, weight_stages = (tiling.scratch[name].shape[0] for name in ("data_ring", "weights_ring"))
    waits = LATENCY * max(loads / (data_stages - 1), steps / (weight_stages - 1))
    tile = _overlapped(products + stores, moved / CACHE_BYTES, waits)
    first_load = tiling.box_bytes / CACHE_BYTES
    return team.ceil_div(tiling.tiles, tiling.device.cores) * tile + first_load + 4 * tiling.columns


def gradient(tiling: GradientTiling) -> float:
    problem, policy, positions = tiling.problem, tiling.policy, math.prod(tiling.tile)
    if problem.dtype.itemsize == 2:
        products = positions / 16 * _instruction(tiling.columns)
    else:
        products = positions / 8 * (16 + tiling.columns)  # Its loads from shared memory.
    products = 100 + products * max(tiling.warpgroups, 1.2)
    waits = LATENCY / max(policy.scratch["ring"].shape[0] - 2, 0.5)
    tile = _overlapped(products, tiling.loaded_bytes / CACHE_BYTES, waits)
    stores = tiling.warpgroups * 64 * tiling.columns * 4 / 20
    turns = team.ceil_div(tiling.tiles, tiling.splits) * tile + tiling.loaded_bytes / CACHE_BYTES
    waves = team.ceil_div(policy.league_size, tiling.device.cores)
    adding = 4000 + 4 * tiling.splits * tiling.gradient_size / MEMORY_BYTES
    return waves * (LATENCY + turns + stores) + (adding if tiling.splits > 1 else 0)
