"""Gaussian elimination with partial pivoting."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import team
from pallas_kernels.linalg.panels import passes
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.passes import Column
from pallas_kernels.linalg.panels.plan import INDEX, LONGEST_SHORT_SIDE, Array, panel_width
from pallas_kernels.linalg.panels.substitution import Divisor, is_infinite, solve_square
from pallas_kernels.team import Complex, Value

_ROW_BITS = LONGEST_SHORT_SIDE - 1


def arrays(dtype: np.dtype) -> dict[str, Array]:
    return {"pivot rows": Array(panel_width(dtype), panel_width(dtype), dtype)}


def _sizes(column: Value) -> Value:
    return functools.reduce(operator.add, map(jnp.abs, jax.tree.leaves(column)))


def _pivot_row(crew: Crew, column: Value, rows: Value, eligible: Value) -> Value:
    """The first of the largest entries, to 13 bits or more. One key holds a size and its row."""
    sizes = _sizes(column)
    bits = lax.bitcast_convert_type(sizes, f"int{8 * sizes.dtype.itemsize}")
    leading = (bits >> 32).astype(INDEX) if bits.dtype != INDEX else bits
    keys = jnp.where(eligible, (leading & (2**31 - 1 - _ROW_BITS)) | (_ROW_BITS - rows), -1)
    return _ROW_BITS - (crew.join(crew.member.fold(keys, jnp.maximum), jnp.maximum) & _ROW_BITS)


def _exact_pivot_row(crew: Crew, column: Value, rows: Value, eligible: Value) -> Value:
    """The first of the largest entries. NaN counts as zero, so a row of padding never wins."""
    member, sizes = crew.member, _sizes(column)
    sizes = jnp.where(eligible & (sizes > 0), sizes, 0)
    largest = crew.join(member.fold(sizes, jnp.maximum), jnp.maximum)
    winners = jnp.where(eligible & (sizes == largest), rows, np.iinfo(INDEX).max)
    return crew.join(member.fold(winners, jnp.minimum), jnp.minimum)


def _multipliers(crew: Crew, column: Value, pivot: Value) -> Value:
    """A multiple of the pivot's row must leave exact zeros. Under a zero pivot all are zero."""
    is_zero = functools.reduce(operator.and_, (part == 0 for part in jax.tree.leaves(pivot)))
    divisor = Divisor.of(crew.member, team.select(is_zero, team.constant(1, crew.dtype), pivot))
    ratios = divisor.into(column)
    if isinstance(column, Complex):
        same = (column.real == pivot.real) & (column.imag == pivot.imag) & ~is_zero
        return team.select(same, team.constant(1, crew.dtype), ratios)
    return ratios + divisor.into(column - ratios * pivot)


def _multipliers_of_any(crew: Crew, column: Value, pivot: Value) -> Value:
    """Under an infinite pivot, those of finite entries are zero."""
    return team.select(is_infinite(pivot), column * 0.0, _multipliers(crew, column, pivot))


def _factorise_panel(
    crew: Crew, a: Matrix, k: Value, choose: Callable[..., Value], divide: Callable[..., Value]
) -> list[Value]:
    """Returns the row that changed places with each of the panel's first.

    The rows stay in their threads, which keep track of where each now belongs.
    """
    member, side, shared = crew.member, crew.panel, crew["pivot rows"]
    rows = k + crew.own_rows(a.rows)
    exist, pivots = rows < a.rows, []
    panel = [a.get(rows, k + j, exist) for j in range(side)]
    for j in range(side):
        pivots.append(choose(crew, panel[j], rows, exist & (rows >= k + j)))
        is_pivot = rows == pivots[j]
        for i in range(j, side):
            shared.set(rows * 0 + i, j, panel[i], is_pivot)
        crew.barrier()
        pivot_row = member.unstack(shared.load(0, j, side))
        rows = jnp.where(is_pivot, k + j, jnp.where(rows == k + j, pivots[j], rows))
        below = rows > k + j
        multipliers = team.select(below, divide(crew, panel[j], pivot_row[j]), 0)
        panel[j] = team.select(below, multipliers, panel[j])
        for i in range(j + 1, side):
            panel[i] = team.multiply_add(multipliers, -pivot_row[i], panel[i])
    for j in range(side):
        a.set(rows, k + j, panel[j], exist)
    crew.barrier()
    return pivots


def _exchange(a: Matrix, k: Value, pivots: list[Value], column: Value) -> None:
    for i, pivot in enumerate(pivots):
        upper_entry, lower_entry = a.get(k + i, column), a.get(pivot, column)
        a.set(pivot, column, upper_entry)
        a.set(k + i, column, lower_entry)


def _apply_panel(crew: Crew, a: Matrix, k: Value, pivots: list[Value]) -> None:
    """To the columns on its right."""
    member, side = crew.member, crew.panel
    lower = a.load_square(k, side)

    def eliminate_in(j: Value) -> None:
        _exchange(a, k, pivots, j)
        sides = member.unstack(a.load(k, j, side))
        top = member.stack(solve_square(lambda i, j: lower[i][j], lambda _, s: s, sides))
        a.store(k, j, top)
        passes.update(crew, a.from_column(k, side), -top, a, Column(j), k + side, a.rows)

    crew.each_own(k + side, a.columns, eliminate_in)
    crew.barrier()


def eliminate(crew: Crew, a: Matrix) -> Value:
    """Leaves U in the upper triangle, keeps no L, and counts the exchanges of rows.

    Any further columns B become L⁻¹ P B.
    """

    def step(k: Value, exchanges: Value) -> Value:
        pivots = _factorise_panel(crew, a, k, _pivot_row, _multipliers)
        _apply_panel(crew, a, k, pivots)
        return exchanges + sum((pivot != k + i).astype(INDEX) for i, pivot in enumerate(pivots))

    return crew.each_step(a.rows, crew.panel, step, jnp.int32(0))


def factorise(crew: Crew, a: Matrix, record: Callable[[Value, Value], None]) -> Value:
    """Leaves L and U as LAPACK does, and calls record(k, the row that changed places with row k).

    Returns the place to which each of the thread's `own_rows` has moved.
    """

    def step(k: Value, places: Value) -> Value:
        pivots = _factorise_panel(crew, a, k, _exact_pivot_row, _multipliers_of_any)
        crew.each_own(0, k, functools.partial(_exchange, a, k, pivots))
        _apply_panel(crew, a, k, pivots)
        for i, pivot in enumerate(pivots):
            record(k + i, pivot)
            # A sum, since Mosaic takes a selected vector as unsigned, and a loop's state can't be.
            gap = pivot - (k + i)
            places += jnp.where(places == pivot, -gap, jnp.where(places == k + i, gap, 0))
        return places

    return crew.each_step(min(a.rows, a.columns), crew.panel, step, crew.own_rows(a.rows))
