"""The eigenvalues of a tridiagonal matrix by bisection: each of a crew's columns finds its own.

That is more arithmetic than QL, but has no long serial chain. As many values lie below a point as
there are changes of sign along the determinants of the shifted matrix's trailing corners.

The determinants must stay in range. With the spectrum inside a radius R, and no coupling under
ε R / 4, a row multiplies the size max(R |previous|, |current|) by between ε² R / 48 and 2 R. So the
size is brought to 1 every few rows, and R is as large as that many rows allow.
"""

import functools
from collections.abc import Callable
from typing import Any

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
            following = crew.member.rounded_once((diagonal - points) * current - square * previous)
            previous, current = current, following
            changes += scaling.signs_differ(previous, current)
        return previous, current, changes

    ones = crew.filled(1, points.dtype)
    start = 0 * ones, ones, crew.filled(0, crew.columns.dtype)
    return crew.member.loop_back(first, last + 1, rows_at_once, extend, start)[2]


def _grid(first: Value, last: Value, interval: Interval) -> tuple[Value, Callable[[Value], Value]]:
    """A block's first few halvings, which leave no more cells than it has rows; and their edges."""
    low, high = interval
    rows = scaling.power_below((last - first + 1).astype(low.dtype))
    cell = (high - low) * scaling.ratio(1, rows)
    return scaling.exponent_of(rows), lambda number: low + number.astype(low.dtype) * cell


def _count_at_edge(
    crew: SquareCrew, interval: Interval, first: Value, last: Value, _: Any
) -> Value:
    """All columns would try the same few points at first, so each counts at one of them."""
    halvings, edge = _grid(first, last, interval)
    return _count_below(crew, first, last, edge((crew.columns - first) & ((1 << halvings) - 1)))


def _bisect(crew: SquareCrew, first: Value, last: Value, interval: Interval) -> Interval:
    """Narrows the intervals of a block's columns. Column first + i finds its i-th value."""
    member, (halvings, edge) = crew.member, _grid(first, last, interval)

    def look_up(done: Value, cell: Value) -> Value:
        middle = cell + (1 << (halvings - 1 - done))
        count = member.load(
            member.scratch["counts"], crew.slot * crew.order + first, offsets=middle
        )
        return jnp.where(crew.columns - first < count, cell, middle)

    def halve(_: Value, interval: Interval) -> Interval:
        low, high = interval
        middle = (low + high) * 0.5
        is_below = crew.columns - first < _count_below(crew, first, last, middle)
        return team.select(is_below, (low, middle), (middle, high))

    cell = member.loop(0, halvings, 1, look_up, crew.filled(0, crew.columns.dtype))
    return member.loop(
        halvings, np.finfo(interval[0].dtype).nmant, 1, halve, (edge(cell), edge(cell + 1))
    )


def eigenvalues(crew: SquareCrew, part: Value, parts: int) -> tuple[Value, Value, Value]:
    """The thread's values, their places in ascending order, and whether it found them at all.

    Past the size they mean nothing. Several teams may have the same matrices, and then each is a
    `part` in which only some warpgroups bisect. Blocks' values need sorting, so those go to part 0.
    """
    member, real = crew.member, team.part_type(crew.layout.dtype)
    radius, zeros = RADIUS[real.name], crew.filled(0, real)
    has_splits = blocks.split(crew)

    def in_each_block(find: Callable[..., Value], found: Value) -> Value:
        def step(first: Value, last: Value, found: Value) -> Value:
            inside = (crew.columns >= first) & (crew.columns <= last)
            return team.select(inside, find(first, last, found), found)

        return blocks.for_each(crew, has_splits, step, found)

    low, high = in_each_block(functools.partial(_bounds, crew), (zeros, zeros))
    # The lower limit keeps the factor finite for a block of zeros.
    powers = jnp.maximum(scaling.power_below([low, high]), float(np.finfo(real).tiny) * radius)
    factors = scaling.ratio(radius / 2, powers)
    _scale_and_square(crew, factors)
    interval, no_counts = (low * factors, high * factors), crew.filled(0, crew.columns.dtype)
    counts = in_each_block(functools.partial(_count_at_edge, crew, interval), no_counts)
    place, inside = crew.slot * crew.order + crew.rank, crew.columns < crew.size
    member.store(member.scratch["counts"], place, counts, inside, offsets=crew.own)
    member.barrier()

    warpgroup = team.divide(member.team_rank, team.WARPGROUP_SIZE)[0]
    finds = jnp.where(has_splits, 0, team.divide(warpgroup, parts)[1]) == part
    bisect = functools.partial(in_each_block, functools.partial(_bisect, crew))
    low, high = member.when(finds, bisect, interval)
    values = (low + high) * (powers * (1 / radius))

    def merge(_: Value) -> Value:
        member.barrier()
        tridiagonal.store_own(crew, DIAGONAL, values)
        member.barrier()
        return results.sort(crew)[1]

    return values, member.when(has_splits, merge, crew.columns), finds
