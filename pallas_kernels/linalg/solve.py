"""The crews' kernel for solves and inverses: a matrix and a block of right sides, side by side."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.panels import cholesky, lu, moving, substitution
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.jobs import Jobs, Window
from pallas_kernels.linalg.panels.moving import Entries
from pallas_kernels.linalg.panels.plan import Array, Plan, crew_size, padded, seat
from pallas_kernels.team import Buffer, Member, Value

LEAST_SIDES = 32  # A job takes this many right sides, or as many as the matrix has columns.
MOST_BYTES = 200 * team.KIB  # But it takes fewer if that keeps it in shared memory.


def _jobs(a: Any, b: Any) -> Jobs:
    n, b = a.shape[-1], a if b is None else b
    room = MOST_BYTES // (padded(n, a.dtype) * a.dtype.itemsize) - n
    most_sides = max(min(n, room) if room >= LEAST_SIDES else n, LEAST_SIDES)
    return Jobs(
        jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[:-2], b.shape[-1], most_sides
    )


def plan(device: team.Device, a: Any, b: Any = None, *, structure: str, **_: Any) -> Plan:
    jobs, n = _jobs(a, b), padded(a.shape[-1], a.dtype)
    arrays = {"matrix": Array(n, n + jobs.block_sides, a.dtype)}
    arrays |= lu.arrays(a.dtype) if structure == "general" else {}
    kernel = {"general": "panel_lu", "positive": "panel_cholesky"}.get(structure, "substitution")
    size = crew_size(n, max(n, 2 * jobs.block_sides), a.dtype)
    return seat(device, Plan(kernel, jobs.count, a.dtype, arrays, size))


@dataclasses.dataclass(frozen=True)
class System:
    """How the stored matrix stands for the system's."""

    structure: str = "general"
    transposed: bool = False
    conjugated: bool = False
    unit_diagonal: bool = False

    @property
    def is_triangular(self) -> bool:
        return self.structure in ("lower", "upper")

    @property
    def is_lower(self) -> bool:
        """Whether the system is, so that the crew keeps its adjoint."""
        return self.is_triangular and (self.structure == "lower") != self.transposed

    @property
    def reads_transposed(self) -> bool:
        """A crew keeps any triangle as an upper one."""
        if self.structure == "general":
            return self.transposed
        if self.structure == "positive":
            return self.transposed != self.conjugated
        return self.structure.startswith("lower")

    @property
    def reads_conjugated(self) -> bool:
        if self.structure.endswith(
            "factor"
        ):  # The transpose of a Hermitian matrix is its conjugate.
            return self.reads_transposed ^ self.transposed ^ self.conjugated
        return self.conjugated != self.is_lower

    def read(self, crew: Crew, window: Window, square: Matrix) -> Value:
        """Pads the matrix with the identity, and tells whether it is finite."""
        if self.structure == "positive":
            return moving.read_hermitian(crew, window, square, None)

        def prepare(values: Value, at: Entries) -> Value:
            given = (at.rows < window.rows) & (at.columns < window.rows)
            if self.structure != "general":
                given &= at.rows < at.columns if self.unit_diagonal else at.rows <= at.columns
            values = team.conjugate(values) if self.reads_conjugated else values
            return team.select(given, values, moving.ones_where(crew, at.on_diagonal))

        return moving.read(crew, window, square, prepare) < np.inf


def launch(
    plan: Plan,
    target: team.Target,
    a: jax.Array,
    b: jax.Array | None = None,
    as_blas: bool = False,
    **how: Any,
) -> list[jax.Array]:
    """With no `b`, the inverse. With `as_blas`, a bad entry spoils only the sums that it is in."""
    jobs, system = _jobs(a, b), System(**how)
    divide = substitution.Divisor.of_any if as_blas else substitution.Divisor.of
    x_shape = *jobs.batch, a.shape[-1], jobs.sides

    def body(member: Member, given: Buffer, x: Buffer, right: Buffer | None = None) -> None:
        crew = Crew(member, plan)
        matrix = crew["matrix"]
        sides = matrix.from_column(matrix.rows, jobs.block_sides)
        window = jobs.matrix(crew, given, a.shape, system.reads_transposed)
        good = system.read(crew, window, matrix.from_column(0, matrix.rows))
        if b is None or right is None:
            first = jobs.first_side(crew).astype(np.int32)
            ones = functools.partial(moving.ones_where, crew)
            moving.fill(crew, sides, lambda at: ones(at.rows == first + at.columns))
        else:
            moving.read(crew, jobs.right_sides(crew, right, b.shape), sides)

        if system.structure == "general":
            lu.eliminate(crew, matrix)
        elif system.structure == "positive":
            good &= cholesky.factorise(crew, matrix)
        elif system.is_lower or not system.is_triangular:
            substitution.solve_adjoint(crew, matrix, sides, divide)
        if not system.is_lower:
            substitution.solve_upper(crew, matrix, sides, divide)
        window, good = jobs.right_sides(crew, x, x_shape), jnp.bool_(True) if as_blas else good
        moving.write(crew, window, lambda at: moving.nan_unless(good, moving.stored(sides, at)))

    inputs = {"given": a} if b is None else {"given": a, "right": b}
    outputs = {"x": jax.ShapeDtypeStruct(x_shape, a.dtype)}
    return team.launch(
        body, plan.policy, target, name=f"{plan.kernel}_solve", inputs=inputs, outputs=outputs
    )
