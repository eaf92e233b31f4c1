"""Chooses the tilings. The kernels are bound by memory, so a few rules do, with no model."""

import dataclasses
import math

from pallas_kernels import team
from pallas_kernels.convolution.causal.problem import (
    TEAM_SIZE,
    GradientTiling,
    Problem,
    Shape,
    Tiling,
)

LONG_CHUNK = 16  # Taps.
# For each kernel: the rows of a tile, and the registers that the weights may take.
FORWARD = 16, 32
BACKWARD = 8, 16
WIDEST = 4
RESIDENT_TEAMS = 4  # Of the backward kernel, on an SM.
WAVES = 2
SHORTEST_STRIP = 8  # In lengths of the filter. Each strip starts by reading one more of those.


def _tile(problem: Problem, most_rows: int, registers: int) -> tuple[int, int, int]:
    chunk = problem.taps if problem.is_short else LONG_CHUNK
    words = problem.sum_type.itemsize // 4
    widest = max(min(registers // chunk, WIDEST) // words, 1)
    width = math.gcd(problem.channels, 1 << widest.bit_length() - 1)
    rows = team.ceil_div(problem.tiles(1), problem.tiles(most_rows))
    return width, rows, chunk


def forward(problem: Problem) -> Tiling:
    return Tiling(problem, *_tile(problem, *FORWARD))


def backward(problem: Problem, summed: Shape, device: team.Device) -> GradientTiling:
    """With strips as long as still fill the device."""
    tiles = _tile(problem, *(BACKWARD if problem.is_short else FORWARD))
    whole = GradientTiling(problem, *tiles, summed, turns=problem.tiles(tiles[1]))
    threads = WAVES * RESIDENT_TEAMS * device.sm_count * TEAM_SIZE
    splits, sequences = max(threads // math.prod(whole.filters), 1), math.prod(whole.strips)
    # The partial sums stay smaller than the data.
    splits = min(splits, max(sequences * problem.tiles(1) // (4 * problem.taps), 1))
    turns = team.ceil_div(whole.turns, max(splits // sequences, 1))
    least = min(team.ceil_div(SHORTEST_STRIP * whole.chunk, whole.rows), whole.turns)
    tiling = dataclasses.replace(whole, turns=max(turns, least))
    strips = math.prod(tiling.strips)
    return dataclasses.replace(tiling, splits=team.ceil_div(strips, team.ceil_div(strips, splits)))
