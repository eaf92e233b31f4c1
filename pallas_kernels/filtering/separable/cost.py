"""A rough model of the fused kernel's time, in cycles of one SM."""

import dataclasses
import math

from pallas_kernels import team
from pallas_kernels.filtering.direct.cost import product_cost
from pallas_kernels.filtering.separable.problem import Problem
from pallas_kernels.filtering.separable.tiling import SlabFilter, Tiling
from pallas_kernels.team.device import overlapped


@dataclasses.dataclass(frozen=True)
class Constants:
    """What is particular to this kernel. `python -m tools.planners fit` fits them."""

    issue_cycles: float = 1.16  # Of a scheduler, for each instruction.
    # Instructions beside the products. To stage a slab:
    slab_instructions: float = 40.0
    plane_instructions: float = 10.0
    element_instructions: float = 4.0
    # In a pass:
    job_instructions: float = 20.0
    output_instructions: float = 2.0
    tap_instructions: float = 1.25
    # Along the stream axis:
    store_instructions: float = 5.0
    history_instructions: float = 1.0  # For each tap, to move a column's values on by a slab.
    memory_efficiency: float = 0.924
    halo_misses: float = 0.65  # The share of a halo that L2 doesn't have from a neighbour's reads.
    torn_row_bytes: float = 8.0
    sharpness: float = 4.0  # The higher, the better arithmetic and memory overlap.
    staging_latencies: float = 2.4242  # Of memory, before a team's first slab.
    slab_wait: float = 130.0
    instruction_wait: float = 0.5


FITTED = Constants()


def pass_instructions(problem: Problem, team_size: int, step: SlabFilter, c: Constants) -> float:
    """For one thread. A warp with no job in the last turn frees some of its time."""
    taps = problem.axes[step.axis].taps
    turns = (team.ceil_div(step.jobs, team_size) + step.jobs / team_size) / 2
    each = taps * product_cost(problem.sum_type) + c.output_instructions
    return turns * (step.run * each + c.tap_instructions * taps + c.job_instructions)


def registers(tiling: Tiling) -> int:
    """For one thread, fitted to what ptxas reports: its columns' history, and their next slab."""
    each = 1.25 * (tiling.problem.axes[0].taps - 1) + 1.5 * tiling.slab
    return 46 + int(tiling.problem.sum_type.itemsize // 4 * tiling.columns * each)


def _slab_instructions(tiling: Tiling, c: Constants) -> float:
    """For one thread: staging, the passes, and then the stream axis."""
    problem, slab, taps = tiling.problem, tiling.slab, tiling.problem.axes[0].taps
    staging = slab * (c.element_instructions * tiling.staged + c.plane_instructions)
    passes = sum(pass_instructions(problem, tiling.team_size, step, c) for step in tiling.passes)
    each = taps * product_cost(problem.sum_type) + c.store_instructions
    streaming = tiling.columns * (slab * each + c.history_instructions * taps)
    return c.slab_instructions + staging + passes + streaming


def _slab_bytes(tiling: Tiling, c: Constants) -> float:
    """Read from device memory."""
    footprint, own = (math.prod(box.shape) for box in (tiling.boxes[0], tiling.boxes[-1]))
    torn_rows = footprint // tiling.boxes[0].shape[-1] * (tiling.tiles[-1] > 1)
    elements = own + c.halo_misses * (footprint - own)
    return elements * tiling.problem.data_type.itemsize + c.torn_row_bytes * torn_rows


def cycles(tiling: Tiling, device: team.Device, c: Constants = FITTED) -> float:
    problem, policy, stream = tiling.problem, tiling.policy, tiling.problem.axes[0]
    slabs = team.ceil_div(min(tiling.tile[0], stream.outputs) + stream.taps - 1, tiling.slab)
    instructions = slabs * _slab_instructions(tiling, c)
    teams_per_sm = team.ceil_div(policy.league_size, device.sm_count)
    warps = teams_per_sm * tiling.team_size / team.WARP_SIZE
    issue = c.issue_cycles * warps * instructions / device.schedulers
    moved = policy.league_size * slabs * _slab_bytes(tiling, c)
    moved += problem.outputs * problem.result_type.itemsize
    memory = moved / device.sm_count / (c.memory_efficiency * device.memory_bytes_per_cycle)
    # The teams that share an SM wait side by side, so each wave of them pays for that once.
    waves = team.ceil_div(
        teams_per_sm, max(1, team.resident_teams(policy, device, registers(tiling)))
    )
    wait = c.staging_latencies * device.memory_latency
    wait += c.slab_wait * slabs + c.instruction_wait * instructions
    return device.launch_cycles + overlapped(issue, memory, sharpness=c.sharpness) + waves * wait
