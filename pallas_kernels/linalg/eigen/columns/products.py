"""Rank-one updates of a crew's matrix and its product with a vector, all in one pass.

Shared memory's bandwidth is the limit, so an algorithm puts off each update until its next product.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.linalg.eigen.columns.crew import Crew
from pallas_kernels.team import Buffer, Value, conjugate

Column = tuple[Buffer, Value]  # A vector of whole chunks in scratch, and where it starts.


def update_and_multiply(
    crew: Crew,
    rows: Value,
    updates: Sequence[tuple[Column, Value]],
    multiplier: Column,
    *,
    read: Value,
    written: Value,
) -> Value:
    """Adds each update's column times the thread's factors, then returns multiplierᴴ A.

    It covers the chunks of the first `rows` rows, in the first `written` columns. Columns past the
    first `read` start as zero.
    """
    width = crew.layout.width
    factors = [crew.down_columns(factor) for _, factor in updates]
    reads, writes = crew.tile_columns < read, crew.tile_columns < written

    def chunk(column: Column, top: Value) -> Value:
        buffer, start = column
        return crew.across_columns(
            crew.member.load(buffer, start + top, offsets=range(width), width=width)
        )

    def step(count: int, first: Value, sums: Value) -> Value:
        tops = [first + i * width for i in range(count)]
        tiles = [crew.load_tile(top, reads) for top in tops]
        for i, top in enumerate(tops):
            for (column, _), factor in zip(updates, factors, strict=True):
                tiles[i] = team.multiply_add(chunk(column, top), factor, tiles[i])
            sums = team.multiply_add(conjugate(chunk(multiplier, top)), tiles[i], sums)
        for top, tile in zip(tops, tiles, strict=True):
            crew.store_tile(top, tile, writes)
        return sums

    rows, count, done = jnp.where(crew.rank < written, rows, 0), crew.layout.tiles_at_once, 0
    sums = crew.down_columns(crew.filled(0, crew.layout.dtype))
    if count > 1:
        done = team.divide(rows + (width - 1), count * width)[0] * (count * width)
        sums = crew.member.loop(0, done, count * width, functools.partial(step, count), sums)
    return crew.column_sums(crew.member.loop(done, rows, width, functools.partial(step, 1), sums))
