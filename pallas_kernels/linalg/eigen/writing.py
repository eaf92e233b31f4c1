"""Writes a crew's results in ascending order, and zeros past its matrix's size."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import scaling, tridiagonal
from pallas_kernels.linalg.eigen.crew import Crew
from pallas_kernels.team import Buffer, Value


def sort(crew: Crew) -> tuple[Value, Value, Value]:
    """The thread's values, their places in ascending order, and whether the matrix has no NaN."""
    member, layout, columns, size = crew.member, crew.layout, crew.columns, crew.size
    diagonal = member.scratch["tridiagonal"]
    values = tridiagonal.load_own(crew, tridiagonal.DIAGONAL)

    def count(i: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
        other = member.load(diagonal, tridiagonal.place(layout, crew.slot, i))
        before = (other < values) | ((other == values) & (i < columns))
        return jnp.where(before, state[0] + 1, state[0]), state[1] + other

    start = crew.filled(0, columns.dtype), team.constant(0, values.dtype)
    ranks, total = member.loop(0, size, 1, count, start)
    good = jnp.abs(total) < np.inf
    return values, jnp.where(good & (columns < size), ranks, columns), good


def write_values(crew: Crew, w: Buffer, values: Value, ranks: Value, good: Value) -> None:
    n, columns = crew.layout.order, crew.columns
    values = jnp.where(columns < crew.size, jnp.where(good, values, np.nan), 0)
    crew.member.store(w, crew.index * n, values, crew.live & (columns < n), offsets=ranks)


def write_vectors(crew: Crew, v: Buffer, ranks: Value, good: Value) -> None:
    """Each of unit length, with its largest entry real and positive. NaN unless `good`."""
    member, n, size = crew.member, crew.layout.order, crew.size
    used = crew.tile_columns < size

    def measure(top: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
        total, largest = state
        tile, rows = crew.load_tile(top, used), top + crew.tile_rows
        for entries, row in zip(crew.rows_of(tile), crew.rows_of(rows), strict=True):
            square = team.abs_squared(entries)
            total += square
            largest = team.select(square > largest[0], (square, entries, row), largest)
        return total, largest

    zeros = crew.filled(0, team.part_type(v.dtype))
    nothing = zeros, crew.filled(0, v.dtype), crew.filled(0, ranks.dtype)
    total, (square, pivots, pivot_rows) = crew.each_tile(size, measure, (zeros, nothing))
    factors = scaling.unit_factor(member, pivots, square, total)
    factors, pivot_rows = map(crew.down_columns, (team.select(good, factors, np.nan), pivot_rows))
    offsets = crew.tile_rows * n + crew.down_columns(ranks)

    def write(top: Value, _: None) -> None:
        rows = top + crew.tile_rows
        tile = team.real_where(rows == pivot_rows, crew.load_tile(top, used) * factors)
        tile = team.select(used & (rows < size), tile, 0)
        wanted = crew.live & (crew.tile_columns < n) & (rows < n)
        member.store(v, (crew.index * n + top) * n, tile, wanted, offsets=offsets)

    crew.each_tile(member.opaque(n), write, None)
