"""Turns a column's phase, so that its largest entry is real and positive. One thread does it."""

import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.plan import INDEX
from pallas_kernels.team import Complex, Value


def multiply(crew: Crew, matrix: Matrix, j: Value, factor: Value, real_row: Value = None) -> None:
    def step(top: Value, _: None) -> None:
        block = matrix.load(top, j, crew.panel) * factor
        if real_row is not None:
            block = team.real_where(top + crew.member.arange(crew.panel, INDEX) == real_row, block)
        matrix.store(top, j, block)

    crew.each_step(matrix.rows, crew.panel, step, None)


def turn(crew: Crew, matrix: Matrix, j: Value) -> Value:
    """Returns the phase that multiplied column j."""
    member = crew.member

    def search(top: Value, largest: tuple[Value, ...]) -> tuple[Value, ...]:
        block = matrix.load(top, j, crew.panel)
        sizes = team.abs_squared(block) if isinstance(block, Complex) else jnp.abs(block)
        for i, found in enumerate(zip(member.unstack(sizes), member.unstack(block), strict=True)):
            largest = team.select(found[0] > largest[0], (*found, top + i), largest)
        return largest

    one = team.constant(1, crew.dtype)
    nothing = team.constant(0, crew.real_type), one, jnp.int32(0)
    _, pivot, row = crew.each_step(matrix.rows, crew.panel, search, nothing)
    if isinstance(pivot, Complex):
        pivot *= scaling.scale_and_reciprocal(scaling.power_below(pivot))[1]
        phase = team.conjugate(pivot) * member.rsqrt(team.abs_squared(pivot))
    else:
        phase = jnp.where(pivot < 0, -one, one)
    multiply(crew, matrix, j, phase, row)
    return phase
