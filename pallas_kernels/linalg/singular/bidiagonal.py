"""Householder reduction of a tall matrix to a real upper bidiagonal B = Lᴴ A R.

Step k clears column k under the diagonal, and then row k past the entry beside it. "bidiagonal"
gets B in its column `SWEPT`, as pairs: the entry above each diagonal one, and then that one.
"""

import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.panels import householder, moving, passes
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.plan import power_of_two_above
from pallas_kernels.team import Value, conjugate

SWEPT, TO_SWEEP = 0, 1  # The columns of "bidiagonal".
LEFT, RIGHT = 0, 1  # The columns of "taus".
DIAGONAL = 1  # Its place along the `band`.


def band(crew: Crew, n: int, offset: int) -> Value:
    """At the thread's rows: 0 for the entries above the diagonal, 1 for its own, and so on."""
    places = 2 * crew.own_rows(n) + offset
    return crew["bidiagonal"].get(places, SWEPT, places < 2 * n)


def _reflect_rows(crew: Crew, a: Matrix, v: Matrix, tau: Value, k: Value) -> None:
    """A H from row k down, where v is zero before k + 1. A thread takes a few whole rows."""
    member, side = crew.member, crew.panel
    count = min(power_of_two_above(team.ceil_div(a.rows, crew.size)), a.array.chunk)
    first = (k + 1) & -side

    def entries(columns: int) -> list[tuple[int, int, int]]:
        """Of a block: each one's place, row and column."""
        return [(j * count + i, i, j) for j in range(columns) for i in range(count)]

    def reflect(piece: Value) -> None:
        top = piece * count

        def multiply(left: Value, sums: Value) -> Value:
            terms = np.array([(i, place, j) for place, i, j in entries(side)])
            block, row = a.load(top, left, count, side), v.load(left, 0, side)
            return member.add_products(sums, block, row, terms)

        def update(left: Value, blocks: int, _: None) -> None:
            columns = blocks * side
            block, row = a.load(top, left, count, columns), conjugate(v.load(left, 0, columns))
            block = member.add_products(block, factors, row, np.array(entries(columns)))
            a.store(top, left, block, columns)

        zeros = member.zeros(count, crew.dtype)
        factors = member.loop(first, a.columns, side, multiply, zeros) * -tau
        longest = passes.blocks_at_once(crew, a.columns)
        crew.in_runs((first, a.columns, side), longest, update, None)

    crew.each_own(team.divide(k + 1, count)[0], a.rows // count, reflect)
    crew.barrier()


def reduce(crew: Crew, a: Matrix, n: int, right: Matrix | None) -> None:
    """Of the first n columns. L's tails stay in `a`, and R's go to `right`, which may be None."""
    member, taus, result = crew.member, crew["taus"], crew["bidiagonal"]
    rows, columns = crew.own_rows(a.rows), crew.own_rows(a.columns)
    row_vector = crew["reflectors"].from_column(1, 1)

    def reflection(k: Value, places: Value, line: Value, head: Value) -> tuple[Value, ...]:
        tail = team.select(places > k, line, 0)
        found = householder.form(crew, head, crew.join(member.fold(team.abs_squared(tail))))
        v = householder.whole_vector(crew, places, k, tail * found.to_tail)
        return v, found.tau, found.remainder

    def step(k: Value, above: Value) -> Value:
        v, tau, diagonal = reflection(k, rows, a.get(rows, k, rows < a.rows), a.get(k, k))
        a.set(rows, k, v, (rows > k) & (rows < a.rows))
        taus.set(k, LEFT, tau, crew.leads)
        result.store(2 * k, SWEPT, member.stack([above, diagonal]), mask=crew.leads)
        householder.apply(crew, [v], [tau], a, k & -crew.panel, (k + 1, n), adjoint=True)

        inside, goes_on = columns < a.columns, k + 1 < n
        row, head = conjugate(a.get(k, columns, inside)), conjugate(a.get(k, k + 1, goes_on))
        v, tau, beside = reflection(k + 1, columns, row, head)
        row_vector.set(columns, 0, v, inside)
        if right is not None:
            right.set(columns, k + 1, v, inside & goes_on)
        taus.set(k + 1, RIGHT, tau, crew.leads & goes_on)
        crew.barrier()
        _reflect_rows(crew, a, row_vector, tau, k)
        return beside

    for array in (taus,) if right is None else (taus, right):
        moving.fill(crew, array, lambda at: member.zeros(len(at.rows), crew.dtype))
    crew.each_step(n, 1, step, team.constant(0, crew.real_type))
