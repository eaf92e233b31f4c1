"""The eigenvalues of a tridiagonal matrix by bisection: each of a crew's columns finds its own.

That is more arithmetic than QL, but has no long serial chain. As many values lie below a point as
there are changes of sign along the determinants of the shifted matrix's trailing blocks.

The determinants must stay in range. With the spectrum inside a radius R, and no coupling under
ε R / 4, a row multiplies the size max(R |previous|, |current|) by between ε² R / 48 and 2 R. So the
size is brought to 1 every few rows, and R is as large as that many rows allow.
"""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.eigen import scaling, tridiagonal
from pallas_kernels.eigen.crew import Crew
from pallas_kernels.team import Value

ROWS_AT_ONCE = {"float32": 4, "float64": 8}
RADIUS = {"float32": 2.0**30, "float64": 2.0**126}


def _bounds(crew: Crew, last: Value) -> tuple[Value, Value]:
    """Of the spectrum, by Gershgorin's discs."""

    def widen(row: Value, state: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
        low, high, above = state
        ((diagonal, coupling),) = tridiagonal.load_pairs(crew, crew.slot, row, 1)
        below = jnp.abs(coupling)
        radius = above + below
        return jnp.minimum(low, diagonal - radius), jnp.maximum(high, diagonal + radius), below

    ((first, _),) = tridiagonal.load_pairs(crew, crew.slot, 0, 1)
    return crew.member.loop(0, last + 1, 1, widen, (first, first, jnp.zeros_like(first)))[:2]


def _scale_and_square(crew: Crew, factor: Value) -> None:
    """Multiplies the matrix by `factor`, and replaces each coupling with its square."""
    member, real = crew.member, factor.dtype
    least_square = (float(np.finfo(real).eps) * RADIUS[real.name] / 4) ** 2

    def rewrite(row: Value, _: None) -> None:
        ((diagonal, coupling),) = tridiagonal.load_pairs(crew, crew.slot, row, 1)
        coupling *= factor
        pair = diagonal * factor, coupling * coupling + least_square
        tridiagonal.store_pairs(crew, crew.slot, row, [pair])

    member.barrier()
    member.loop(crew.rank, crew.layout.order, crew.layout.crew_size, rewrite, None)
    member.barrier()


def _count_below(crew: Crew, last: Value, points: Value) -> Value:
    radius, rows_at_once = RADIUS[points.dtype.name], ROWS_AT_ONCE[points.dtype.name]

    def extend(first: Value, rows: int, state: tuple[Value, ...]) -> tuple[Value, ...]:
        previous, current, changes = state
        factor = scaling.ratio(1, scaling.power_below([previous * radius, current]))
        previous, current = previous * factor, current * factor
        for diagonal, square in reversed(tridiagonal.load_pairs(crew, crew.slot, first, rows)):
            previous, current = current, (diagonal - points) * current - square * previous
            changes += scaling.signs_differ(previous, current)
        return previous, current, changes

    ((corner, _),) = tridiagonal.load_pairs(crew, crew.slot, last, 1)
    previous, current = crew.filled(1, points.dtype), corner - points
    start = previous, current, scaling.signs_differ(previous, current)
    return crew.member.loop_back(0, last, rows_at_once, extend, start)[2]


def eigenvalues(crew: Crew) -> Value:
    """In ascending order along the crew's columns. Those past its size mean nothing."""
    real, last = team.part_type(crew.layout.dtype), jnp.maximum(crew.size - 1, 0)
    bounds, radius = _bounds(crew, last), RADIUS[real.name]
    # The lower limit keeps the factor finite for a matrix of zeros.
    power = jnp.maximum(scaling.power_below(bounds), float(np.finfo(real).tiny) * radius)
    factor = scaling.ratio(radius / 2, power)
    _scale_and_square(crew, factor)

    def halve(_: Value, interval: tuple[Value, Value]) -> tuple[Value, Value]:
        low, high = interval
        middle = (low + high) * 0.5
        is_below = crew.columns < _count_below(crew, last, middle)
        return team.select(is_below, (low, middle), (middle, high))

    interval = tuple(crew.filled(0, real) + bound * factor for bound in bounds)
    steps = jnp.where(crew.rank < crew.size, np.int32(np.finfo(real).nmant), 0)
    low, high = crew.member.loop(0, steps, 1, halve, interval)
    return (low + high) * (power / radius)
