"""Chooses a rank kernel and its tiling, by rough counts of instructions. Nothing is timed."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from pallas_kernels import team
from pallas_kernels.filtering.rank import bitonic, by_sorting, networks
from pallas_kernels.filtering.rank.boxes import Boxes
from pallas_kernels.filtering.rank.by_network import ByNetwork
from pallas_kernels.filtering.rank.by_sorting import BySorting
from pallas_kernels.filtering.rank.choosing import Choosing
from pallas_kernels.filtering.rank.moving import Picking, Spreading
from pallas_kernels.filtering.rank.problem import Problem, Shape
from pallas_kernels.filtering.rank.runs import Runs
from pallas_kernels.filtering.rank.tiling import Tiling, free_axes, grown, spread_block
from pallas_kernels.filtering.rank.words import Words

Kernel = ByNetwork | BySorting | Boxes | Runs | Choosing | Picking | Spreading

MOST_NETWORK_STEPS = 5200  # More are slow to compile.
MOST_NETWORK_BYTES = 900  # Of a thread's inputs. More spill.
MOST_NETWORK_OUTPUTS = 16
MOST_NETWORK_EXTREME = 27  # Elements. Larger windows gain from passes in shared memory.

# In instructions of one thread.
STAGING_COST = 8  # For each element of a box.
TEAM_COST = 150  # For each thread's start.
BLOCK_COST = 30
SCATTERED_STORE_COST = 6  # For each output, and each that lies between it and the next thread's.
SORTING_COST = 14  # For each element in each trip.
SEARCH_COST = 2  # For each block and each sorted element.
WORKSPACE_SLOWDOWN = 8

TEAMS_PER_SM = 6, 4, 2, 1  # The shares of shared memory that a team may be given.


@dataclasses.dataclass(frozen=True)
class Plan:
    launch: Kernel

    @property
    def kernel(self) -> str:
        return self.launch.name

    @property
    def reason(self) -> str:
        return self.launch.reason

    def __str__(self) -> str:
        tiling = self.launch.tiling
        tile, block = ("x".join(map(str, shape)) for shape in (tiling.tile, tiling.block))
        layers = f", {tiling.layers} tiles to a word" * (tiling.layers > 1)
        return f"{self.launch.policy}, tile {tile}, blocks of {block}{layers}"


def _time(kernel: Kernel, device: team.Device, block_cost: float, team_cost: float = 0) -> float:
    """Of the busiest SM. Teams that share it fill each other's waits."""
    tiling, size = kernel.tiling, kernel.tiling.team_size
    work = team_cost + TEAM_COST * size + STAGING_COST * tiling.layers * tiling.staged
    work += team.round_up(math.prod(tiling.blocks), size) * (BLOCK_COST + block_cost)
    each = team.ceil_div(tiling.teams, device.sm_count)
    together = min(team.resident_teams(kernel.policy, device), each, max(TEAMS_PER_SM))
    return work * each * (1 + 1 / together) * WORKSPACE_SLOWDOWN**tiling.level


def _fastest(
    kernel_for: Callable[[Tiling], Kernel],
    least: Tiling,
    device: team.Device,
    block_cost: float,
    turns: tuple[int, ...] = (1, 2, 4),
) -> Kernel:
    """Among tiles grown from `least`, to some blocks for each thread and some share of memory."""

    def within(blocks: int, shared_bytes: int, tiling: Tiling) -> bool:
        fits = kernel_for(tiling).policy.shared_bytes <= shared_bytes
        return fits and math.prod(tiling.blocks) <= blocks

    tilings = set()
    for blocks in (turn * least.team_size for turn in turns):
        for share in TEAMS_PER_SM:
            allowed = functools.partial(within, blocks, device.max_shared_bytes // share - team.KIB)
            if allowed(least):
                tilings.add(tiling := grown(least, allowed))
                if math.prod(tiling.blocks) == blocks:
                    break
        spilled = dataclasses.replace(least, level=1)
        tilings.add(grown(spilled, functools.partial(within, blocks, 0)))
    kernels = map(kernel_for, sorted(tilings, key=lambda t: (t.blocks, t.level)))
    return min(kernels, key=lambda kernel: _time(kernel, device, block_cost))


def _network_cost(problem: Problem, rank: int, words: Words, block: Shape) -> float:
    """For each word of outputs. It is infinite if the network is too large."""
    places, network = networks.ranks(problem.footprint, rank, block)
    is_wide = words.word_type.itemsize == 8
    inputs, steps = len(places) * words.word_type.itemsize, len(network.steps) * (1 + 3 * is_wide)
    if inputs > MOST_NETWORK_BYTES or steps > MOST_NETWORK_STEPS:
        return math.inf
    width = team.access_width(math.gcd(block[-1], problem.shape[-1]), problem.dtype.itemsize)
    loads = len(places) / team.access_width(block[-1], words.word_type.itemsize)
    stores = SCATTERED_STORE_COST * (block[-1] // width - 1)
    return (BLOCK_COST + steps + loads) / math.prod(block) + stores


def _network_blocks(problem: Problem, cost: Callable[[Shape], float]) -> Iterator[Shape]:
    """Each doubles the one before, along the axis that gains most."""
    block = (1,) * len(problem.axes)
    while True:
        yield block
        roomy = [a for a in free_axes(problem) if block[a] < problem.shape[a]]
        if not roomy or math.prod(block) == MOST_NETWORK_OUTPUTS or cost(block) == math.inf:
            return
        block = min((tuple(n << (a == b) for b, n in enumerate(block)) for a in roomy), key=cost)


def _by_network(problem: Problem, rank: int, device: team.Device) -> tuple[Kernel, float] | None:
    """With its time, or None if the window is too large."""
    words = Words.packed(problem.dtype, device)
    if problem.footprint.count * words.word_type.itemsize > MOST_NETWORK_BYTES:
        return None
    cost = functools.partial(_network_cost, problem, rank, words)
    block = min(_network_blocks(problem, cost), key=cost)
    if (block_cost := cost(block) * math.prod(block)) == math.inf:
        return None
    least = Tiling.of_one(problem, block, team_size=128, solid=True, layers=words.layers)
    kernel = _fastest(lambda tiling: ByNetwork(tiling, words, rank), least, device, block_cost)
    return kernel, _time(kernel, device, block_cost)


def _by_sorting(problem: Problem, rank: int, device: team.Device) -> tuple[Kernel, float]:
    least = Tiling.of_one(problem, spread_block(problem, by_sorting.MOST_OUTPUTS))

    def sorting_at_most(length: int) -> tuple[Kernel, float]:
        tiling = grown(least, lambda tiling: math.prod(tiling.box) <= length)
        length = BySorting(tiling, rank).length
        team_size = min(max(length // bitonic.HELD, team.WARPGROUP_SIZE), 512)
        kernel = BySorting(dataclasses.replace(tiling, team_size=team_size), rank)
        if kernel.policy.shared_bytes > device.max_shared_bytes:
            kernel = BySorting(dataclasses.replace(kernel.tiling, level=1), rank)
        sorting = SORTING_COST * length * bitonic.trips(length)
        return kernel, _time(kernel, device, SEARCH_COST * length, sorting)

    shortest = BySorting(least, rank).length
    return min((sorting_at_most(shortest << i) for i in range(5)), key=lambda pair: pair[1])


@functools.lru_cache(maxsize=256)
def for_rank(problem: Problem, device: team.Device, rank: int) -> Plan:
    options = _by_network(problem, rank, device), _by_sorting(problem, rank, device)
    return Plan(min(filter(None, options), key=lambda pair: pair[1])[0])


@functools.lru_cache(maxsize=256)
def for_extreme(problem: Problem, device: team.Device, greatest: bool, has_structure: bool) -> Plan:
    footprint, dtype = problem.footprint, problem.dtype
    is_small = 1 < footprint.count <= MOST_NETWORK_EXTREME and not has_structure
    if is_small and (small := _by_network(problem, greatest * (footprint.count - 1), device)):
        return Plan(small[0])
    words = Words.unpacked(dtype) if has_structure else Words.packed(dtype, device)
    if footprint.is_box and not has_structure:
        least = Tiling.of_one(problem, spread_block(problem, 8), layers=words.layers)
        boxes = functools.partial(Boxes, words=words, greatest=greatest)
        return Plan(_fastest(boxes, least, device, 100, turns=(1, 4, 16)))
    block = spread_block(problem, 128 // words.word_type.itemsize // words.layers)
    least = Tiling.of_one(problem, block, layers=words.layers)
    runs = functools.partial(Runs, words=words, greatest=greatest, has_structure=has_structure)
    return Plan(_fastest(runs, least, device, math.prod(block) * footprint.count, turns=(1,)))


def _walking(
    kernel_for: Callable[[Tiling], Kernel], problem: Problem, device: team.Device, outputs: int
) -> Plan:
    least = Tiling.of_one(problem, spread_block(problem, outputs), team_size=128)
    return Plan(_fastest(kernel_for, least, device, 3 * outputs * problem.footprint.count))


@functools.lru_cache(maxsize=256)
def for_choosing(problem: Problem, device: team.Device, has_structure: bool) -> Plan:
    return _walking(lambda tiling: Choosing(tiling, has_structure), problem, device, 8)


@functools.lru_cache(maxsize=256)
def for_moving(problem: Problem, device: team.Device, transposed: bool) -> Plan:
    return _walking(Spreading if transposed else Picking, problem, device, 16)
