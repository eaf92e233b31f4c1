"""The two inner loops: a panel's products with a column, and a panel's update of a column.

A column of a tall matrix is shared among several neighbouring threads, its *lanes*, which take
its blocks of rows in turn.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.plan import power_of_two_above
from pallas_kernels.team import Value

LONG_COLUMN_BYTES = 192


class Column(NamedTuple):
    """A thread's share of one column."""

    index: Value
    lanes: int = 1
    lane: Value = 0
    exists: Value = None  # If it may be past the last.

    def blocks(self, crew: Crew, start: Value, stop: Value) -> tuple[Value, Value, int]:
        """The range of its blocks' top rows."""
        stop = stop if self.exists is None else jnp.where(self.exists, stop, 0)
        return start + self.lane * crew.panel, stop, self.lanes * crew.panel


def lanes_for(crew: Crew, rows: int, columns: int) -> int:
    """With fewer than a line of banks' worth, lanes would meet in the same banks."""
    lanes = min(2 * crew.size // power_of_two_above(columns), rows // crew.panel, crew.size)
    if lanes < team.BANK_CHUNKS // 2 or rows < 2 * columns:
        return 1
    return min(max(power_of_two_above(lanes + 1) // 2, team.BANK_CHUNKS), team.WARP_SIZE)


def blocks_at_once(crew: Crew, length: int) -> int:
    """In an update by one vector. With large matrices an SM has few warps to hide a load's wait."""
    return 4 if length * crew.dtype.itemsize >= LONG_COLUMN_BYTES else 1


def each_column(
    crew: Crew, first: Value, stop: Value, lanes: int, body: Callable[[Column], None]
) -> None:
    """The body may use `products` and `update`, but no barrier."""
    if lanes == 1:
        crew.each_own(first, stop, lambda j: body(Column(j)))
        return
    place, lane = team.divide(crew.rank, lanes)

    def group(start: Value, _: None) -> None:
        body(Column(start + place, lanes, lane, start + place < stop))

    crew.member.loop(first, stop, crew.size // lanes, group, None)


def products(
    crew: Crew, panel: Matrix, matrix: Matrix, column: Column, start: Value, stop: Value
) -> Value:
    """The vector panelᴴ column, over these rows."""
    member, side, count = crew.member, crew.panel, panel.columns
    terms = np.array([(j, j * side + i, i) for i in range(side) for j in range(count)])

    def add(top: Value, sums: Value) -> Value:
        block, own = panel.load(top, 0, side, count), matrix.load(top, column.index, side)
        return member.add_products(sums, team.conjugate(block), own, terms)

    sums = member.loop(*column.blocks(crew, start, stop), add, member.zeros(count, crew.dtype))
    return team.collectives.join_in_warp(member, sums, operator.add, column.lanes)


def update(
    crew: Crew,
    panel: Matrix,
    factors: Value,
    matrix: Matrix,
    column: Column,
    start: Value,
    stop: Value,
) -> None:
    """Adds panel @ factors to these rows of the column."""
    member, count = crew.member, panel.columns

    def add(top: Value, blocks: int, _: None) -> None:
        rows = blocks * crew.panel
        terms = np.array([(i, j * rows + i, j) for j in range(count) for i in range(rows)])
        block, own = panel.load(top, 0, rows, count), matrix.load(top, column.index, rows)
        matrix.store(top, column.index, member.add_products(own, block, factors, terms))

    longest = blocks_at_once(crew, matrix.rows) if column.lanes == count == 1 else 1
    crew.in_runs(column.blocks(crew, start, stop), longest, add, None)
