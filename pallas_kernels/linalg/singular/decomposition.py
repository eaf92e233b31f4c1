"""Decomposes a crew's matrix in scratch. A wide matrix is decomposed by its adjoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.panels import householder, moving
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.jobs import Jobs
from pallas_kernels.linalg.panels.plan import INDEX, Array, Plan, crew_size, padded, seat
from pallas_kernels.linalg.singular import bidiagonal, bisection, iteration, sweep
from pallas_kernels.team import Buffer, Value

VALUES, SIGNS = 0, 1  # The columns of `stored_values`.


def plan(
    device: team.Device,
    a: Any,
    jobs: int,
    more: Mapping[str, Array],
    vectors: bool = True,
    full_matrices: bool = False,
) -> Plan:
    n, m = (padded(size, a.dtype) for size in sorted(a.shape[-2:]))
    real, columns = team.part_type(a.dtype), m if full_matrices and vectors else n
    arrays = {
        "long vectors": Array(m, columns, a.dtype),
        **({"short vectors": Array(n, n, a.dtype)} if vectors else {}),
        **householder.arrays(m, a.dtype, at_once=None if vectors else 2),
        "taus": Array(n, 2, a.dtype, is_packed=True),
        "bidiagonal": Array(2 * n, 2, real, is_packed=True),
        "order": Array(n, 1, INDEX, is_packed=True),
        **more,
    }
    size = crew_size(m, columns, a.dtype)
    return seat(device, Plan("bidiagonal_qr", jobs, a.dtype, arrays, size))


def stored_values(crew: Crew) -> Matrix:
    """They take the place of what the sweeps read, so that an SM may hold one more matrix."""
    return crew["bidiagonal"].from_column(bidiagonal.TO_SWEEP, 1).folded(2)


@dataclasses.dataclass(frozen=True)
class Decomposition:
    """A = scale U diag(values * signs) Vᴴ. "order" lists the columns from the largest value."""

    crew: Crew
    count: int  # Of values.
    is_wide: bool
    good: Value
    scale: Value  # Kept apart, since a value may overflow where a solution does not.
    values: Value  # At the thread's `own_rows`, and in `stored_values`. They are zero past `count`.
    signs: Value
    places: Value  # Of those values, in descending order.
    right_is_improper: Value  # If asked for rotations: whether V, once sorted, has determinant -1.

    @property
    def u(self) -> Matrix:
        return self.crew["short vectors" if self.is_wide else "long vectors"]

    @property
    def v(self) -> Matrix:
        return self.crew["long vectors" if self.is_wide else "short vectors"]

    @property
    def largest(self) -> Value:
        return stored_values(self.crew).get(self.crew["order"].get(0), VALUES)

    def write_values(self, result: Buffer, start: Value) -> None:
        wanted = self.crew.live & (self.crew.own_rows(stored_values(self.crew).rows) < self.count)
        values = moving.nan_unless(self.good, self.values * self.scale)
        self.crew.member.store(result, start, values, wanted, offsets=self.places)


def is_odd(crew: Crew, counts: Value) -> Value:
    """Whether the crew's vectors of counts or flags add up to an odd number."""
    return crew.join(crew.member.fold(counts.astype(INDEX))) & 1 == 1


def _sort(crew: Crew, n: int, sizes: Value) -> tuple[Value, Value]:
    """The places of the thread's values, and how many earlier ones each must pass."""
    rows = crew.own_rows(stored_values(crew).rows)

    def compare(i: Value, counts: tuple[Value, Value]) -> tuple[Value, Value]:
        other = jnp.abs(crew["bidiagonal"].get(2 * i + 1, bidiagonal.SWEPT))
        is_passed, passes = (i < rows) & (other < sizes), (i > rows) & (other > sizes)
        return counts[0] + is_passed.astype(INDEX), counts[1] + passes.astype(INDEX)

    passed, passed_by = crew.each_step(n, 1, compare, (rows * 0, rows * 0))
    return rows - passed + passed_by, passed


def decompose(
    crew: Crew, jobs: Jobs, given: Buffer, shape: tuple[int, ...], proper: bool = False
) -> Decomposition:
    """With `proper`, the smallest value has the determinant's sign."""
    (n, m), is_wide = sorted(shape[-2:]), shape[-2] < shape[-1]
    long, taus, stored = crew["long vectors"], crew["taus"], stored_values(crew)
    vectors = [long, crew["short vectors"]] if "short vectors" in crew.plan.arrays else []
    matrix = long.from_column(0, stored.rows)
    scale = moving.read_scaled(crew, jobs.matrix(crew, given, shape, is_wide), matrix, is_wide)
    bidiagonal.reduce(crew, matrix, n, vectors[1] if vectors else None)
    for side, (q, columns) in enumerate(zip(vectors, (min(long.columns, m), n), strict=False)):
        householder.multiply_out(crew, q, taus.from_column(side, 1), columns)
    good = scale > 0
    if vectors:
        good &= iteration.diagonalise(crew, n, vectors)
    else:
        bisection.diagonalise(crew, n)

    rows, diagonal = crew.own_rows(stored.rows), bidiagonal.band(crew, n, bidiagonal.DIAGONAL)
    places, passed = _sort(crew, n, jnp.abs(diagonal))
    is_negative, right_is_improper = diagonal < 0, None
    if proper:  # A real reflection has determinant -1, and a rotation 1.
        left, right = (taus.get(rows, side, rows < n) != 0 for side in range(2))
        right_is_improper = is_odd(crew, right.astype(INDEX) + passed)
        is_negative ^= is_odd(crew, left ^ right ^ is_negative) & (places == n - 1)
    signs = moving.signs(crew, is_negative)
    # What the sweeps add to a zero is no part of the matrix.
    is_zero = jnp.abs(diagonal) <= 8 * sweep.least_entry(crew.real_type)
    values = jnp.where(is_zero, np.zeros((), crew.real_type), diagonal * signs)
    stored.set(rows, VALUES, values, rows < stored.rows)
    stored.set(rows, SIGNS, signs, rows < stored.rows)
    crew["order"].set(places, 0, rows, rows < n)
    crew.barrier()
    return Decomposition(crew, n, is_wide, good, scale, values, signs, places, right_is_improper)
