"""Gives vectors unit length, and the phase that makes their largest entry real and positive."""

import functools

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen.columns.crew import Crew
from pallas_kernels.linalg.lone_member import LoneMember
from pallas_kernels.team import Complex, Value, conjugate


def factor(member: LoneMember, pivot: Value, pivot_squared: Value, length_squared: Value) -> Value:
    if isinstance(pivot, Complex):
        return conjugate(pivot) * member.rsqrt(length_squared * pivot_squared)
    size = member.rsqrt(length_squared)
    return jnp.where(pivot < 0, -size, size)


def normalised(member: LoneMember, vector: Value, good: Value) -> Value:
    """A vector in one thread's registers. It becomes NaN unless `good`."""
    entries = member.unstack(vector)
    squares = list(map(team.abs_squared, entries))
    square, pivot, row = functools.reduce(
        lambda a, b: team.select(b[0] > a[0], b, a),
        zip(squares, entries, map(jnp.int32, range(len(entries))), strict=True),
    )
    turn = factor(member, pivot, square, sum(squares))
    vector = vector * team.select(good, turn, np.nan)
    if isinstance(vector, Complex):
        vector = team.real_where(member.arange(len(entries), row.dtype) == row, vector)
    return vector


def column_factors(crew: Crew, rows: Value, mask: Value) -> tuple[Value, Value]:
    """What normalises each of the thread's columns, and the row whose entry then is real."""

    def measure(top: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
        total, largest = state
        tile, tile_rows = crew.load_tile(top, mask), top + crew.tile_rows
        for entries, row in zip(crew.rows_of(tile), crew.rows_of(tile_rows), strict=True):
            square = team.abs_squared(entries)
            total += square
            largest = team.select(square > largest[0], (square, entries, row), largest)
        return total, largest

    dtype = crew.layout.dtype
    zeros = crew.filled(0, team.part_type(dtype))
    nothing = zeros, crew.filled(0, dtype), crew.filled(0, crew.columns.dtype)
    total, (square, pivots, pivot_rows) = crew.each_tile(rows, measure, (zeros, nothing))
    return factor(crew.member, pivots, square, total), pivot_rows
