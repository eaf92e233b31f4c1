"""A rough model of a tiling's time, in cycles of one SM. It ranks tilings and methods."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.fft.tiling import Tiling
from pallas_kernels.filtering.fft.transform import Shape, bits_of
from pallas_kernels.team.device import overlapped


@dataclasses.dataclass(frozen=True)
class Constants:
    """What is particular to these kernels. `python -m tools.planners fit` fits them."""

    bit_instructions: float = 1.7  # For each point and each bit of a transform's length.
    pass_instructions: float = 1.1  # For each point that is twiddled and exchanged.
    access_instructions: float = 4.32  # For each element that is loaded or stored.
    boundary_instructions: float = 4.51  # More, where a boundary repeats the data.
    product_instructions: float = 6.63
    double_cost: float = 1.3  # Of the arithmetic, in float64.
    exchange_passes: float = 2.01  # Over the banks, for each word of a warp that is exchanged.
    line_cycles: float = 0.756  # For each cache line that a warp's access touches.
    sector_cycles: float = 0.284  # And for each sector.
    torn_cycles: float = 2.27  # For each sector that a warp's store fills only in part.
    spectrum_cycles: float = 0.72  # For each line of a stored spectrum.
    memory_efficiency: float = 0.858
    sharpness: float = 1.48  # The higher, the better the SM's units overlap.
    lone_latencies: float = 0.218  # Of memory, that a team waits for in each transform.
    lone_issue: float = 1.99  # Cycles between a warp's instructions, with an SM to itself.
    lone_share: float = 0.292  # Of its SM's busy time, that a team takes beside those.
    team_sharpness: float = 1.47  # The higher, the better the teams on an SM overlap.
    crossing_cost: float = 0.94
    parking_cost: float = 1.23
    launches: float = 0.438


FITTED = Constants()


class _Access(NamedTuple):
    """What one load or store of a warp touches."""

    lines: float
    sectors: float
    torn: float


@functools.lru_cache(maxsize=4096)
def _access(tiling: Tiling, shape: Shape, itemsize: int) -> _Access:
    transform = tiling.transform
    first, _ = transform.places(transform.passes[0], np.arange(team.WARP_SIZE))
    strides = [
        stride * (size > 1) for size, stride in zip(shape, team.strides_of(shape), strict=True)
    ]
    places = [
        team.flat_index(team.unravel(i, transform.shape), strides) * itemsize
        for i in first.tolist()
    ]
    lines, sectors = (
        len({p // n for p in places}) for n in (team.Device.line_bytes, team.SECTOR_BYTES)
    )
    return _Access(lines, sectors, sectors - len(set(places)) * itemsize / team.SECTOR_BYTES)


def _launch_cycles(
    tiling: Tiling,
    device: team.Device,
    c: Constants,
    jobs: int,
    transforms: float,
    accesses: list[tuple[float, _Access]],
    extra_instructions: float,
    memory_bytes: int,
) -> float:
    """Each of a job's `accesses` has a count, in whole tiles."""
    transform = tiling.transform
    warps, words = transform.team_size / team.WARP_SIZE, transform.dtype.itemsize // 4
    elements, exchanges = math.prod(tiling.lengths) / transform.team_size, len(transform.passes) - 1
    bits = bits_of(round(1 / transform.scale))
    arithmetic = (
        c.bit_instructions * bits + c.pass_instructions * exchanges + c.product_instructions / 2
    )
    instructions = transforms * tiling.points * arithmetic * (c.double_cost if words > 2 else 1)
    instructions += elements * (
        extra_instructions + c.access_instructions * sum(n for n, _ in accesses)
    )
    issue = warps * instructions / device.schedulers
    exchanging = (
        transforms * tiling.points * words * (c.exchange_passes * exchanges + c.spectrum_cycles / 2)
    )
    moving = elements * sum(
        n
        * (c.line_cycles * each.lines + c.sector_cycles * each.sectors + c.torn_cycles * each.torn)
        for n, each in accesses
    )
    memory = memory_bytes / jobs / (c.memory_efficiency * device.memory_bytes_per_cycle)
    busy = overlapped(issue, warps * (exchanging + moving), memory, sharpness=c.sharpness)
    alone = (
        transforms * c.lone_latencies * device.memory_latency
        + c.lone_issue * instructions
        + c.lone_share * busy
    )
    own_jobs = team.ceil_div(jobs, device.sm_count)
    rounds = team.ceil_div(own_jobs, tiling.sharing(jobs, device))
    return c.launches * device.launch_cycles + overlapped(
        own_jobs * busy, rounds * alone, sharpness=c.team_sharpness
    )


def cycles(
    tiling: Tiling, device: team.Device, c: Constants = FITTED, has_spectra: bool = False
) -> float:
    problem, volume = tiling.problem, math.prod(tiling.lengths)
    data = _access(tiling, problem.data_shape, problem.data_type.itemsize)._replace(torn=0)
    filter = _access(tiling, problem.filter_shape, problem.filter_type.itemsize)._replace(torn=0)
    result = _access(tiling, problem.result_shape, problem.result_type.itemsize)
    # A masked access costs less, and most that are masked in every thread disappear.
    stored = math.prod(tiling.tile) / volume
    taps = (
        math.prod(
            n if axis.taps == 1 else piece
            for axis, n, piece in zip(problem.axes, tiling.lengths, tiling.piece, strict=True)
        )
        / volume
    )
    repeats = any(axis.repeats_data for axis in problem.axes)
    turns, launch = tiling.turns, functools.partial(_launch_cycles, tiling, device, c)
    accesses = [(turns, data), (stored, result), (turns * taps * tiling.crosses, filter)]
    transforms = 2 * turns + 1 if tiling.crosses else 2
    boundaries = turns * c.boundary_instructions * repeats
    total = launch(tiling.jobs, transforms, accesses, boundaries, problem.total_bytes)
    if tiling.crosses:
        total *= c.parking_cost if tiling.parked else c.crossing_cost
    elif not has_spectra:
        count = math.prod(tiling.spectra)
        spectra_bytes = count * tiling.transform.size * tiling.transform.dtype.itemsize
        total += launch(count, 1, [(taps, filter)], 0, 2 * spectra_bytes)
    if tiling.splits > 1:
        partial_bytes = tiling.splits * math.prod(problem.result_shape) * problem.sum_type.itemsize
        total += (
            device.launch_cycles + partial_bytes / device.sm_count / device.memory_bytes_per_cycle
        )
    return total
