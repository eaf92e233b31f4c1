"""Reflections H = I - tau v vᴴ, applied to a crew's matrix up to a panel of them at a time.

Reflection k's v is zero above row k and 1 in it. The rest is its *tail*, which is kept under the
matrix's diagonal. Those being applied are written out whole in "reflectors".
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from pallas_kernels import team
from pallas_kernels.linalg import reflections
from pallas_kernels.linalg.panels import moving, passes
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.passes import Column
from pallas_kernels.linalg.panels.plan import Array, panel_width
from pallas_kernels.linalg.panels.substitution import solve_square
from pallas_kernels.team import Value, conjugate


def arrays(rows: int, dtype: np.dtype, at_once: int | None = None) -> dict[str, Array]:
    """With room for so many reflections, or else for a panel."""
    return {"reflectors": Array(rows, at_once or panel_width(dtype), dtype, is_packed=True)}


class Reflection(NamedTuple):
    remainder: Value  # The real entry that Hᴴ leaves of the column.
    tau: Value
    to_tail: Value  # What multiplies the column's entries to make the tail.


def form(crew: Crew, head: Value, tail_squared: Value) -> Reflection:
    """For a column with this first entry, and this square of the rest."""
    member = crew.member
    remainder, pivot, *_ = reflections.form(member, tail_squared + team.abs_squared(head), head)
    tau = pivot * member.reciprocal(-remainder)
    to_tail = conjugate(pivot) * member.reciprocal(team.abs_squared(pivot))
    return Reflection(remainder, *team.select(remainder != 0, (tau, to_tail), 0))


def form_as_lapack(crew: Crew, head: Value, tail_squared: Value) -> Reflection:
    """A column that is already a real multiple of the first axis stays. Minus zero is negative."""
    real = team.real_part(head)
    sign = moving.signs(crew, lax.bitcast_convert_type(real, f"int{8 * real.dtype.itemsize}") < 0)
    remainder, tau, to_tail = form(crew, head * sign, tail_squared)
    reflects = tail_squared != 0
    if isinstance(head, team.Complex):
        reflects |= head.imag != 0
    factors = team.select(reflects, (tau, to_tail * sign), 0)
    return Reflection(team.select(reflects, remainder * sign, real), *factors)


def whole_vector(crew: Crew, rows: Value, k: Value, tail: Value) -> Value:
    """Reflection k's v at these rows. Above them `tail` may hold anything."""
    return team.select(rows > k, tail, moving.ones_where(crew, rows == k))


def apply(
    crew: Crew,
    vectors: Sequence[Value],
    taus: Sequence[Value],
    matrix: Matrix,
    top: Value,
    columns: tuple[Value, int],
    adjoint: bool,
) -> None:
    """Multiplies a range of columns by the reflections' product, or by its adjoint.

    Each vector is given at the thread's `own_rows`, and is zero above the block at row `top`.
    """
    member, count = crew.member, len(vectors)
    panel, rows = crew["reflectors"].from_column(0, count), crew.own_rows(matrix.rows)
    for j, vector in enumerate(vectors):
        panel.set(rows, j, vector, rows < matrix.rows)
    pairs = itertools.combinations(range(count), 2)
    overlaps = {(i, j): member.fold(conjugate(vectors[i]) * vectors[j]) for i, j in pairs}
    overlaps = overlaps and crew.join(overlaps)
    crew.barrier()

    def overlap(i: int, j: int) -> Value:
        return conjugate(overlaps[j, i]) if adjoint else overlaps[i, j]

    def times_tau(i: int, x: Value) -> Value:
        return x * (conjugate(taus[i]) if adjoint else taus[i])

    def reflect(column: Column) -> None:
        products = member.unstack(passes.products(crew, panel, matrix, column, top, matrix.rows))
        # Each reflection sees the column as the ones before it have left it.
        factors = member.stack(solve_square(overlap, times_tau, products, backwards=not adjoint))
        passes.update(crew, panel, -factors, matrix, column, top, matrix.rows)

    passes.each_column(crew, *columns, passes.lanes_for(crew, matrix.rows, columns[1]), reflect)
    crew.barrier()


def triangularise(
    crew: Crew,
    a: Matrix,
    taus: Matrix,
    heads: Matrix,
    form: Callable[[Crew, Value, Value], Reflection] = form,
) -> None:
    """Leaves R in the upper triangle and the tails under it. `heads` is a panel's square."""
    member, side, rows = crew.member, crew.panel, crew.own_rows(a.rows)
    exist = rows < a.rows

    def step(k: Value, _: None) -> None:
        panel = [a.get(rows, k + j, exist) for j in range(side)]
        vectors, found = [], []
        for j in range(side):
            for i in range(j, side):
                heads.set(rows * 0 + i, j, panel[i], rows == k + j)
            tail = team.select(rows > k + j, panel[j], 0)
            sums = [member.fold(conjugate(tail) * column) for column in panel[j + 1 :]]
            tail_squared, sums = crew.join((member.fold(team.abs_squared(tail)), sums))
            crew.barrier()
            head = member.unstack(heads.load(0, j, side))
            remainder, tau, to_tail = form(crew, head[j], tail_squared)
            v = whole_vector(crew, rows, k + j, tail * to_tail)
            for i, total in enumerate(sums, j + 1):
                factor = conjugate(tau) * team.multiply_add(conjugate(to_tail), total, head[i])
                panel[i] = team.multiply_add(v, -factor, panel[i])
            column = team.select(rows == k + j, team.convert(remainder, crew.dtype), v)
            a.set(rows, k + j, team.select(rows < k + j, panel[j], column), exist)
            vectors.append(v)
            found.append(tau)
        taus.store(k, 0, member.stack(found), mask=crew.leads)
        apply(crew, vectors, found, a, k, (k + side, a.columns), adjoint=True)

    crew.each_step(taus.rows, side, step, None)


def multiply_out(crew: Crew, q: Matrix, taus: Matrix, columns: int) -> None:
    """Replaces the tails with so many columns of the reflections' product, from the last back."""
    side, rows, count = crew.panel, crew.own_rows(q.rows), taus.rows
    exist = rows < q.rows
    if columns > count:
        rest = q.from_column(count, columns - count)
        moving.fill(crew, rest, lambda at: moving.ones_where(crew, at.rows == at.columns + count))

    def step(done: Value, _: None) -> None:
        k, vectors = count - side - done, []
        for j in range(side):
            vectors.append(whole_vector(crew, rows, k + j, q.get(rows, k + j, exist)))
            q.set(rows, k + j, moving.ones_where(crew, rows == k + j), exist)
        found = crew.member.unstack(taus.load(k, 0, side))
        apply(crew, vectors, found, q, k, (k, columns), adjoint=False)

    crew.each_step(count, side, step, None)
