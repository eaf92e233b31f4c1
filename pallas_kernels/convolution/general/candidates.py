"""The tilings worth costing for a convolution."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from pallas_kernels import team
from pallas_kernels.convolution.general import cost
from pallas_kernels.convolution.general.problem import GROUPS, INPUTS, OUTPUTS, Problem
from pallas_kernels.convolution.general.tiling import (
    Cut,
    DirectTiling,
    RollingTiling,
    Tiling,
    output_step,
    rolling_step,
    tap_step,
)
from pallas_kernels.convolution.problem import Axis

MAX_REGISTERS = 232  # Of 255, since the estimate is rough and spills are slow.
MAX_PRODUCTS = 1600  # In a turn. More overflow the instruction cache, and are slow to compile.
MAX_ROLLING_WEIGHTS = 128
LONGEST_UNROLLED = 32  # Taps along an axis.


def _even(count: int, most: int) -> int:
    """The size of the fewest equal pieces, of at most this size, that cover `count`."""
    return team.ceil_div(count, team.ceil_div(count, most))


def _evens(count: int, limits: Iterable[int]) -> list[int]:
    return sorted({_even(count, most) for most in limits})


def _divisors(count: int, most: int) -> list[int]:
    """Those that keep wide accesses aligned, and the count itself if it is small."""
    divisors = {math.gcd(count, 2**power) for power in range(most.bit_length())}
    return sorted(divisors | ({count} if count <= most else set()))


def _powers_of_two(most: int) -> list[int]:
    return [2**power for power in range(max(most, 1).bit_length())]


def _with_cuts(problem: Problem, cuts: dict[int, Cut]) -> tuple[Cut, ...]:
    count = len(problem.axes)
    return tuple(cuts.get(a) or cuts.get(a - count) or Cut() for a in range(count))


def _fits_registers(tiling: Tiling) -> bool:
    products = cost.real_products(tiling.problem, tiling.tables)
    return 0 < products <= MAX_PRODUCTS and cost.registers(tiling) <= MAX_REGISTERS


def _most_splits(problem: Problem, sums: int) -> int:
    """Partial sums may take half as much memory as the operands and the result."""
    return max(problem.nbytes // (2 * sums * problem.sum_type.itemsize), 1)


def can_roll_along(spatial: Sequence[Axis], inputs: int = 1) -> bool:
    return (
        bool(spatial)
        and all(1 in (axis.stride, axis.spread) for axis in spatial)
        and inputs * math.prod(axis.taps for axis in spatial) <= MAX_ROLLING_WEIGHTS
        # Gaps that wide leave a window of rows that is mostly idle.
        and all(axis.spread * axis.dilation <= 16 or axis.spread == 1 for axis in spatial)
    )


def _can_roll(problem: Problem) -> bool:
    batch, spatial = problem.axes[: problem.spatial.start], problem.axes[problem.spatial.start : -3]
    sums_no_batch = all(axis.taps == 1 for axis in batch)
    return sums_no_batch and can_roll_along(spatial, problem.axes[INPUTS].taps)


def _planar_cuts(problem: Problem, usual: list[Cut], stores: bool) -> list[Cut]:
    """Along rows that lie together, where a run should suit wide accesses.

    A run in several stores fills each sector bit by bit, which only a wide filter makes up for.
    """
    axis = problem.axes[problem.spatial[-1]]
    aligned = (Cut(run * axis.spread) for run in _powers_of_two(min(axis.outputs, 16)))
    width = team.access_width(axis.outputs, problem.result.dtype.itemsize)
    most = max(team.ceil_div(axis.taps, 3), axis.spread) if stores else math.inf
    return [
        cut for cut in sorted({*usual, *aligned}) if cut.run // math.gcd(cut.run, width) <= most
    ]


def _rolling_tiles(problem: Problem, splits: int) -> Iterator[RollingTiling]:
    """With strips of one turn."""
    axes, walked = problem.axes, problem.spatial[0]
    options = []
    for a in problem.spatial:
        step, spread = rolling_step(axes[a]), axes[a].spread
        limits = [1, 2, 4] if problem.is_planar and a == walked else [1, 2]
        if a == problem.spatial[-1]:
            limits += [4, 8] if a == walked else [3, 4, 6, 7, 8, 11, 14]
        runs = _evens(team.ceil_div(axes[a].outputs, step * spread), limits)
        options.append([Cut(run * spread, step) for run in runs])
    if problem.is_planar:
        options[-1] = _planar_cuts(problem, options[-1], stores=not splits)
    outputs = axes[OUTPUTS].outputs
    channels = [(1, o) for o in _divisors(outputs, 8)]
    if outputs <= 8:
        channels += [(g, outputs) for g in _divisors(axes[GROUPS].outputs, 8)[1:]]
    for spatial, (g, o) in itertools.product(itertools.product(*options), channels):
        cuts = {**dict(zip(problem.spatial, spatial, strict=True)), GROUPS: Cut(g), OUTPUTS: Cut(o)}
        tiling = RollingTiling(problem, _with_cuts(problem, cuts), spatial[0].run, splits)
        if _fits_registers(tiling):
            yield tiling


def _strip_lengths(tiling: RollingTiling) -> Iterator[RollingTiling]:
    walked, cut = tiling.walked, tiling.cuts[tiling.walked]
    turns = team.ceil_div(tiling.tiles[walked], cut.step)
    counts = [*_powers_of_two(turns), 3, 7]
    for length in sorted({team.ceil_div(turns, count) for count in counts}):
        cuts = (
            *tiling.cuts[:walked],
            cut._replace(run=cut.run * length),
            *tiling.cuts[walked + 1 :],
        )
        yield dataclasses.replace(tiling, cuts=cuts)


def rolling(problem: Problem) -> Iterator[RollingTiling]:
    if _can_roll(problem):
        for tiling in _rolling_tiles(problem, 0):
            yield from _strip_lengths(tiling)


def rolling_gradients(problem: Problem, device: team.Device) -> Iterator[RollingTiling]:
    """For the gradient in this problem's filter."""
    if not _can_roll(problem):
        return
    for tile in _rolling_tiles(problem, 1):
        resident = team.resident_teams(tile.policy, device, cost.registers(tile))
        wave = resident * device.sm_count * tile.policy.team_size // tile.threads
        most = _most_splits(problem, problem.filter.size)
        for tiling in _strip_lengths(tile):
            strips = math.prod(tiling.tiles) // tile.threads
            for splits in _evens(strips, (max(min(n * wave // 2, most), 1) for n in (1, 2, 4))):
                if problem.is_planar and splits >= team.WARP_SIZE:
                    splits = team.round_up(splits, team.WARP_SIZE)
                yield dataclasses.replace(tiling, splits=splits)


def _spatial_cuts(axis: Axis, place: int) -> list[Cut]:
    """`place` counts from the innermost spatial axis, which gets the long runs."""
    step = rolling_step(axis) if axis.spread == 1 else output_step(axis)
    if axis.outputs <= step:  # No two outputs share data.
        step = output_step(axis)
    limits = [(1, 4, 8, 16, 32), (1, 2, 4, 8), (1,)][min(place, 2)]
    runs = _evens(team.ceil_div(axis.outputs, step), limits)
    taps = team.ceil_div(axis.taps, tap_step(axis))
    if place == 0:
        chunks = {1, *(n for n in (_even(taps, 8), _even(taps, 16)) if taps % n < 3), min(taps, 8)}
        chunks |= {taps} if taps <= LONGEST_UNROLLED else set()
    else:
        chunks = {1, taps} if taps <= 8 and place == axis.spread == 1 else {1}
    return [Cut(run, step if run > 1 else 1, chunk) for run in runs for chunk in sorted(chunks)]


def _channel_cuts(problem: Problem) -> Iterator[dict[int, Cut]]:
    """Several groups share a thread only if it has the whole of each."""
    inputs, groups, outputs = problem.axes[INPUTS:]
    count = inputs.size

    def of_inputs(i: int) -> Cut:
        return Cut(chunk=i) if inputs.taps > 1 else Cut(run=i)

    for i, o in itertools.product(_divisors(count, 8)[-3:], _divisors(outputs.outputs, 8)[-3:]):
        yield {INPUTS: of_inputs(i), OUTPUTS: Cut(o)}
    if problem.group_size <= 4:
        for g in _divisors(groups.outputs, 8)[1:]:
            yield {INPUTS: of_inputs(count), GROUPS: Cut(g), OUTPUTS: Cut(outputs.outputs)}
    yield {}  # The least registers, so that some tiling always fits.


def direct_tiles(problem: Problem) -> Iterator[DirectTiling]:
    """Each in the first of its `blocks`, with no splits."""
    spatial = problem.spatial[::-1]
    options = [_spatial_cuts(problem.axes[a], place) for place, a in enumerate(spatial)]
    for cuts, channels in itertools.product(itertools.product(*options), _channel_cuts(problem)):
        all_cuts = _with_cuts(problem, {**dict(zip(spatial, cuts, strict=True)), **channels})
        if math.prod(cut.run * cut.chunk for cut in all_cuts) <= 2 * MAX_PRODUCTS:
            tiling = next(blocks(DirectTiling(problem, all_cuts)))
            if _fits_registers(tiling):
                yield tiling


def blocks(tiling: DirectTiling) -> Iterator[DirectTiling]:
    """Some lanes along the channels, and the rest of a team along the other axes."""
    size, spatial = team.WARPGROUP_SIZE, tiling.problem.spatial
    channels = OUTPUTS, GROUPS, INPUTS
    for lanes in team.WARP_SIZE, 16, 8:
        # Each is an axis, and the threads that the block may have once that axis is added.
        order = [(a, lanes) for a in channels]
        order += [(a, 8 * lanes) for a in spatial[-2:-1]]  # Long runs leave rows more to share.
        order += [(a, size) for a in (*reversed(range(spatial.stop)), *channels)]
        block = [1] * len(tiling.cuts)
        for a, threads in order:
            room = min(threads, size) * block[a] // math.prod(block)
            block[a] = _even(tiling.tiles[a], max(room, 1))
        cuts = tuple(cut._replace(block=n) for cut, n in zip(tiling.cuts, block, strict=True))
        yield dataclasses.replace(tiling, cuts=cuts)


def splits(tiling: DirectTiling, device: team.Device) -> Iterator[DirectTiling]:
    """The outermost taps are split first, until the threads fill the device a few times."""
    problem = tiling.problem
    useful = 4 * device.sm_count * device.threads_per_sm // math.prod(tiling.tiles)
    for count in _powers_of_two(min(useful, _most_splits(problem, problem.result.size))):
        cuts = []
        for axis, cut in zip(problem.axes, tiling.cuts, strict=True):
            chunks = team.ceil_div(axis.taps, cut.chunk * tap_step(axis))
            cuts.append(cut._replace(parts=_even(chunks, count)))
            count //= cuts[-1].parts
        yield dataclasses.replace(tiling, cuts=tuple(cuts))
