"""The eigenvalues of a tridiagonal matrix by bisection: each of a crew's columns finds its own.

That is more arithmetic than QL, but has no long serial chain. As many values lie below a point as
there are changes of sign along the determinants of the shifted matrix's trailing blocks.
"""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.eigen import scaling, tridiagonal
from pallas_kernels.eigen.crew import Crew
from pallas_kernels.team import Value

# Determinants are rescaled to this size every 4 rows in float32, and every 8 in float64. A row can
# shrink them by about the type's precision, and grow them by at most 2^13.
DETERMINANT_SIZE = 2.0**48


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


def _count_below(crew: Crew, last: Value, points: Value) -> Value:
    # With no coupling at zero, no two determinants in a row are zero.
    least_square = float(np.finfo(points.dtype).eps / 2) ** 2

    def extend(first: Value, rows: int, state: tuple[Value, ...]) -> tuple[Value, ...]:
        previous, current, changes = state
        factor = scaling.ratio(DETERMINANT_SIZE, scaling.power_below([previous, current]))
        previous, current = previous * factor, current * factor
        for diagonal, coupling in reversed(tridiagonal.load_pairs(crew, crew.slot, first, rows)):
            square = coupling * coupling + least_square
            previous, current = current, (diagonal - points) * current - square * previous
            changes += scaling.signs_differ(previous, current)
        return previous, current, changes

    ((corner, _),) = tridiagonal.load_pairs(crew, crew.slot, last, 1)
    previous, current = crew.filled(1, points.dtype), corner - points
    start = previous, current, scaling.signs_differ(previous, current)
    return crew.member.loop_back(0, last, points.dtype.itemsize, extend, start)[2]


def eigenvalues(crew: Crew) -> Value:
    """In ascending order along the crew's columns. Those past its size mean nothing."""
    real, last = team.part_type(crew.layout.dtype), jnp.maximum(crew.size - 1, 0)

    def halve(_: Value, interval: tuple[Value, Value]) -> tuple[Value, Value]:
        low, high = interval
        middle = (low + high) * 0.5
        is_below = crew.columns < _count_below(crew, last, middle)
        return team.select(is_below, (low, middle), (middle, high))

    interval = tuple(crew.filled(0, real) + bound for bound in _bounds(crew, last))
    steps = jnp.where(crew.rank < crew.size, np.int32(np.finfo(real).nmant), 0)
    low, high = crew.member.loop(0, steps, 1, halve, interval)
    return (low + high) * 0.5
