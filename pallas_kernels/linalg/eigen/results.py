"""Writes a crew's results in ascending order, and zeros past its matrix's size."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import tridiagonal, unit_vectors
from pallas_kernels.linalg.eigen.columns import writing
from pallas_kernels.linalg.eigen.crew import SquareCrew
from pallas_kernels.team import Buffer, Value


def sort(crew: SquareCrew) -> tuple[Value, Value, Value]:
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


def write_values(crew: SquareCrew, w: Buffer, values: Value, ranks: Value, good: Value) -> None:
    values = jnp.where(crew.columns < crew.size, jnp.where(good, values, np.nan), 0)
    writing.write_vector(crew, w, crew.order, ranks, values)


def write_vectors(crew: SquareCrew, v: Buffer, ranks: Value, good: Value) -> None:
    """Each of unit length, with its largest entry real and positive. NaN unless `good`."""
    used = crew.tile_columns < crew.size
    factors, pivot_rows = unit_vectors.column_factors(crew, crew.size, used)
    factors, pivot_rows = map(crew.down_columns, (team.select(good, factors, np.nan), pivot_rows))

    def normalised(top: Value, rows: Value) -> Value:
        tile = team.real_where(rows == pivot_rows, crew.load_tile(top, used) * factors)
        return team.select(used & (rows < crew.size), tile, 0)

    writing.write_matrix(crew, v, (crew.order, crew.order), ranks, normalised)
