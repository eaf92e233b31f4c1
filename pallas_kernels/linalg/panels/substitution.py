"""Solves with an upper triangle U or its adjoint. A thread solves a whole right side by itself."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.panels import passes
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.passes import Column
from pallas_kernels.team import Complex, Member, Value, conjugate


def is_infinite(x: Value) -> Value:
    return jnp.abs(team.real_part(x)) == np.inf


class Divisor(NamedTuple):
    """A reciprocal in two factors, since as one it could leave the range."""

    near_one: Value
    power: Value

    @classmethod
    def of(cls, member: Member, x: Value) -> "Divisor":
        """Its quotients are not finite if x is zero, or has overflowed."""
        scale, shrink = scaling.scale_and_reciprocal(scaling.power_below(x))
        x = x * jnp.where(scale > 0, shrink, np.nan)
        if isinstance(x, Complex):
            return cls(conjugate(x) * member.reciprocal(team.abs_squared(x)), shrink)
        return cls(member.reciprocal(x), shrink)

    @classmethod
    def of_any(cls, member: Member, x: Value) -> "Divisor":
        """Its quotients are zero if x is infinite, as they are in BLAS."""
        near_one, power = cls.of(member, x)
        return cls(team.select(~is_infinite(x), near_one, 0), power)

    def into(self, x: Value) -> Value:
        return x * self.near_one * self.power


Divide = Callable[[Member, Value], Divisor]


def solve_square(
    entry: Callable[[int, int], Value],
    finish: Callable[[int, Value], Value],
    sides: Sequence[Value],
    backwards: bool = False,
) -> list[Value]:
    """A small triangular system in registers. `finish` divides a row's sum by its diagonal."""
    x, order = list(sides), range(len(sides))[:: -1 if backwards else 1]
    for done, i in enumerate(order):
        for j in order[:done]:
            x[i] = team.multiply_add(entry(i, j), -x[j], x[i])
        x[i] = finish(i, x[i])
    return x


def _solve_diagonal_block(
    crew: Crew, u: Matrix, k: Value, sides: Value, divide: Divide, adjoint: bool
) -> Value:
    member, square = crew.member, u.load_square(k, crew.panel)

    def entry(i: int, j: int) -> Value:
        return conjugate(square[j][i]) if adjoint else square[i][j]

    diagonal = divide(member, member.stack([entry(i, i) for i in range(crew.panel)]))
    divisors = list(map(Divisor, *map(member.unstack, diagonal)))
    x = solve_square(entry, lambda i, s: divisors[i].into(s), member.unstack(sides), not adjoint)
    return member.stack(x)


def solve_adjoint(crew: Crew, u: Matrix, b: Matrix, divide: Divide = Divisor.of) -> None:
    """Replaces B with U⁻ᴴ B."""

    def solve(j: Value) -> None:
        def step(k: Value, _: None) -> None:
            known = passes.products(crew, u.from_column(k, crew.panel), b, Column(j), 0, k)
            sides = b.load(k, j, crew.panel) - known
            b.store(k, j, _solve_diagonal_block(crew, u, k, sides, divide, adjoint=True))

        crew.each_step(u.rows, crew.panel, step, None)

    crew.each_own(0, b.columns, solve)
    crew.barrier()


def solve_upper(crew: Crew, u: Matrix, b: Matrix, divide: Divide = Divisor.of) -> None:
    """Replaces B with U⁻¹ B."""

    def solve(j: Value) -> None:
        def step(done: Value, _: None) -> None:
            k = u.rows - crew.panel - done
            x = _solve_diagonal_block(crew, u, k, b.load(k, j, crew.panel), divide, adjoint=False)
            b.store(k, j, x)
            passes.update(crew, u.from_column(k, crew.panel), -x, b, Column(j), 0, k)

        crew.each_step(u.rows, crew.panel, step, None)

    crew.each_own(0, b.columns, solve)
    crew.barrier()
