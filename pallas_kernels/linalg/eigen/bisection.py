"""The eigenvalues of a tridiagonal matrix by bisection: each of a crew's columns finds its own.

That is more arithmetic than QL, but has no long serial chain. As many values lie below a point as
there are changes of sign along the determinants of the shifted matrix's trailing corners.

The determinants must stay in range. With the spectrum inside a radius R, and no coupling under
ε R / 4, a row multiplies the size max(R |previous|, |current|) by between ε² R / 48 and 2 R. So the
size is brought to 1 every few rows, and R is as large as that many rows allow.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.eigen import blocks, results, tridiagonal
from pallas_kernels.linalg.eigen.crew import SquareCrew
from pallas_kernels.linalg.eigen.tridiagonal import COUPLING, DIAGONAL
from pallas_kernels.team import Value

Interval = tuple[Value, Value]
ROWS_AT_ONCE = {"float32": 4, "float64": 8}
RADIUS = {"float32": 2.0**30, "float64": 2.0**126}


def _bounds(crew: SquareCrew, first: Value, last: Value, _: Interval) -> Interval:
    """Of a block's spectrum, by Gershgorin's discs."""

    def widen(row: Value, state: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
        low, high, above = state
        ((diagonal, coupling),) = tridiagonal.load_pairs(crew, crew.slot, row, 1)
        below = jnp.abs(coupling)
        radius = above + below
        return jnp.minimum(low, diagonal - radius), jnp.maximum(high, diagonal + radius), below

    ((corner, _),) = tridiagonal.load_pairs(crew, crew.slot, first, 1)
    start = corner, corner, jnp.zeros_like(corner)
    return crew.member.loop(first, last + 1, 1, widen, start)[:2]


def _scale_and_square(crew: SquareCrew, factors: Value) -> None:
    """Multiplies each row by its factor, and replaces each coupling with its square."""
    real = factors.dtype
    least_square = (float(np.finfo(real).eps) * RADIUS[real.name] / 4) ** 2
    diagonal, coupling = (tridiagonal.load_own(crew, i) for i in (DIAGONAL, COUPLING))
    square = jnp.where(coupling != 0, (coupling * factors) ** 2 + least_square, 0)
    crew.member.barrier()
    tridiagonal.store_own(crew, DIAGONAL, diagonal * factors)
    tridiagonal.store_own(crew, COUPLING, square)
    crew.member.barrier()


def _count_below(crew: SquareCrew, first: Value, last: Value, points: Value) -> Value:
    radius, rows_at_once = RADIUS[points.dtype.name], ROWS_AT_ONCE[points.dtype.name]

    def extend(top: Value, rows: int, state: tuple[Value, ...]) -> tuple[Value, ...]:
        previous, current, changes = state
        factor = scaling.ratio(1, scaling.power_below([previous * radius, current]))
        previous, current = previous * factor, current * factor
        for diagonal, square in reversed(tridiagonal.load_pairs(crew, crew.slot, top, rows)):
            previous, current = current, (diagonal - points) * current - square * previous
            changes += scaling.signs_differ(previous, current)
        return previous, current, changes

    ((corner, _),) = tridiagonal.load_pairs(crew, crew.slot, last, 1)
    previous, current = crew.filled(1, points.dtype), corner - points
    start = previous, current, scaling.signs_differ(previous, current)
    return crew.member.loop_back(first, last, rows_at_once, extend, start)[2]


def _bisect(crew: SquareCrew, first: Value, last: Value, interval: Interval) -> Interval:
    """Narrows the intervals of a block's columns. Column first + i finds its i-th value."""

    def halve(_: Value, interval: Interval) -> Interval:
        low, high = interval
        middle = (low + high) * 0.5
        is_below = crew.columns - first < _count_below(crew, first, last, middle)
        return team.select(is_below, (low, middle), (middle, high))

    steps = crew.member.opaque(np.finfo(interval[0].dtype).nmant)
    return crew.member.loop(0, steps, 1, halve, interval)


def eigenvalues(crew: SquareCrew) -> tuple[Value, Value]:
    """The thread's values, and their places in ascending order. Past the size they mean nothing."""
    member, real = crew.member, team.part_type(crew.layout.dtype)
    radius, zeros = RADIUS[real.name], crew.filled(0, real)
    has_splits = blocks.split(crew)

    def in_each_block(find: Callable[..., Interval], intervals: Interval) -> Interval:
        def step(first: Value, last: Value, intervals: Interval) -> Interval:
            inside = (crew.columns >= first) & (crew.columns <= last)
            return team.select(inside, find(crew, first, last, intervals), intervals)

        return blocks.for_each(crew, has_splits, step, intervals)

    low, high = in_each_block(_bounds, (zeros, zeros))
    # The lower limit keeps the factor finite for a block of zeros.
    powers = jnp.maximum(scaling.power_below([low, high]), float(np.finfo(real).tiny) * radius)
    factors = scaling.ratio(radius / 2, powers)
    _scale_and_square(crew, factors)
    low, high = in_each_block(_bisect, (low * factors, high * factors))
    values = (low + high) * (powers * (1 / radius))

    def merge(_: Value) -> Value:
        member.barrier()
        tridiagonal.store_own(crew, DIAGONAL, values)
        member.barrier()
        return results.sort(crew)[1]

    return values, member.when(has_splits, merge, crew.columns)
