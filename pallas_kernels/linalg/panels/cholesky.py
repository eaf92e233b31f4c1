"""A = Uᴴ U, a block of rows at a time. Each entry is found once, from the rows above it."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.panels import passes
from pallas_kernels.linalg.panels.crew import Crew, Matrix, Square
from pallas_kernels.linalg.panels.passes import Column
from pallas_kernels.linalg.panels.substitution import solve_square
from pallas_kernels.team import Value, conjugate


def _factorise_square(
    crew: Crew, square: Square, takes_infinity: bool
) -> tuple[list[Value], Value]:
    """In place, above the diagonal. Returns the diagonal's reciprocals, and the last pivot."""
    inverses = []
    for k, row in enumerate(square):
        pivot = team.real_part(row[k])
        rough = crew.member.compute("rsqrt", pivot.dtype, pivot)
        inverses.append(rough + 0.5 * rough * (1 - pivot * rough * rough))
        if takes_infinity:
            inverses[k] = jnp.where(pivot == np.inf, 0, inverses[k])
        row[k + 1 :] = [x * inverses[k] for x in row[k + 1 :]]
        for i in range(k + 1, len(row)):
            for j in range(i, len(row)):
                square[i][j] = team.multiply_add(conjugate(row[i]), -row[j], square[i][j])
    return inverses, pivot


def factorise(crew: Crew, a: Matrix, takes_infinity: bool = False) -> Value:
    """Leaves U in the upper triangle, and tells whether A is positive definite.

    Any further columns B become U⁻ᴴ B. With `takes_infinity`, an infinite pivot counts as positive:
    its row of U is zero, but for NaN on the diagonal.
    """
    member, side = crew.member, crew.panel

    def step(k: Value, is_definite: Value) -> Value:
        def subtract_rows_above(j: Value) -> None:
            known = passes.products(crew, a.from_column(k, side), a, Column(j), 0, k)
            a.store(k, j, a.load(k, j, side) - known)

        crew.each_own(k, a.columns, subtract_rows_above)
        crew.barrier()
        square = a.load_square(k, side)
        crew.barrier()
        inverses, last_pivot = _factorise_square(crew, square, takes_infinity)

        def divide(j: Value) -> None:
            sides = member.unstack(a.load(k, j, side))
            x = solve_square(
                lambda i, j: conjugate(square[j][i]), lambda i, s: s * inverses[i], sides
            )
            a.store(k, j, member.stack(x))

        crew.each_own(k, a.columns, divide)
        crew.barrier()
        # After a pivot that is not positive, each is NaN.
        return is_definite & (last_pivot > 0)

    return crew.each_step(a.rows, side, step, jnp.bool_(True))
