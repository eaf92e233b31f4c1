"""One QL sweep over a tridiagonal matrix, by one thread: a serial chain of rotations.

The shift is implicit, in that the stored matrix never holds it. But the chain follows the shifted
matrix's pivots, as in Pal, Walker and Kahan's form, and chases no bulge. A bulge would vanish at a
tiny coupling; this way a sweep passes through one, and only the top ever needs a test.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import tridiagonal
from pallas_kernels.linalg.eigen.crew import SquareCrew
from pallas_kernels.team import Member, Value

Pair = tuple[Value, Value]
ROTATIONS_AT_ONCE = 4  # 2 or 8 are up to 20% slower.
# These save a quarter of the sweeps. A larger corner costs about what it saves.
CORNER_ROWS, NEWTON_STEPS = 8, 2


def _overlapped(dtype: np.dtype) -> int:
    """How many rotations overlap. float64's roots are slow, and its range allows it."""
    return ROTATIONS_AT_ONCE if dtype == np.float64 else 1


def smallest_coupling(dtype: np.dtype) -> float:
    """A smaller one is raised to this, so that no product of squares comes near underflow."""
    info = np.finfo(dtype)
    return 2 * float(info.tiny / info.eps) ** (0.5 / _overlapped(dtype))


def _shift(crew: SquareCrew, slot: Value, top: Value, bottom: Value, refine: Value) -> Value:
    """Wilkinson's. With `refine`, it moves by Newton's method to a value of a larger corner."""
    member, window = crew.member, min(CORNER_ROWS, crew.order)
    places = member.take(member.arange(window, top.dtype), [i // 2 for i in range(2 * window)])
    rows = tridiagonal.load_pairs(crew, slot, top, window, places <= bottom - top)
    (first, coupling), (second, _) = rows[:2]
    half_gap, square = (second - first) * 0.5, coupling * coupling
    radius_squared = half_gap * half_gap + square
    radius = radius_squared * member.rsqrt(radius_squared)
    distance = square * member.reciprocal(jnp.abs(half_gap) + radius)
    shift = first + jnp.where(half_gap < 0, distance, -distance)
    for _ in range(NEWTON_STEPS):
        # Determinants of the corner's trailing blocks, and their slopes in the shift.
        inner, outer, inner_slope, outer_slope = 1.0, rows[-1][0] - shift, 0.0, -1.0
        for diagonal, beside in rows[-2::-1]:
            shifted, square = diagonal - shift, beside * beside
            slope = shifted * outer_slope - (outer + square * inner_slope)
            inner, outer = outer, shifted * outer - square * inner
            inner_slope, outer_slope = outer_slope, slope
        step = outer * inner * member.reciprocal(outer * inner_slope - outer_slope * inner)
        # A long step, or the NaN of an overflow, is no improvement.
        shift = jnp.where(refine & (jnp.abs(step) < jnp.abs(coupling)), shift + step, shift)
    return shift


class _Chain(NamedTuple):
    """What a rotation hands to the one above it."""

    pivot: Value
    cosine: Value
    sine: Value
    diagonal: Value


def _rotate(
    member: Member, chain: _Chain, rows: Sequence[Pair], shift: Value
) -> tuple[_Chain, list[Pair], list[Pair]]:
    """Passes up through `rows`. Returns the chain, the finished row below each, and the rotations.

    It carries a determinant, the pivot times the radii so far, so no root waits for another.
    """
    smallest, finished, rotations = smallest_coupling(shift.dtype), [], []
    previous, determinant = chain.cosine, chain.pivot
    radii = radii_squared = inverse = 1.0
    for diagonal, coupling in reversed(rows):
        coupling = jnp.where(jnp.abs(coupling) < smallest, smallest, coupling)
        square, shifted = coupling * coupling, diagonal - shift
        radii_squared = determinant * determinant + square * radii_squared
        next_inverse = member.rsqrt(radii_squared)
        cosine, sine = determinant * next_inverse, coupling * radii * next_inverse
        radii = radii_squared * next_inverse
        moved = sine * sine * (shifted + chain.cosine * chain.pivot)
        finished.append((chain.diagonal + moved, chain.sine * inverse * radii))
        rotations.append((cosine, sine))
        previous, determinant = determinant, determinant * shifted - square * previous
        inverse = next_inverse
        chain = _Chain(determinant * inverse, cosine, sine, diagonal - moved)
    return chain, finished[::-1], rotations[::-1]


def sweep(
    crew: SquareCrew, slot: Value, top: Value, bottom: Value, refine: Value, first_rotation: Value
) -> None:
    """From row `bottom` up to `top`. In "rotations", if any, row i's is at first_rotation + i."""
    member, shift = crew.member, _shift(crew, slot, top, bottom, refine)
    overlapped = _overlapped(shift.dtype)

    def group(first: Value, count: int, chain: _Chain) -> _Chain:
        rows = tridiagonal.load_pairs(crew, slot, first, count)
        finished: list[Pair] = []
        rotations: list[Pair] = []
        for i in reversed(range(0, count, overlapped)):
            chain, finished[:0], rotations[:0] = _rotate(
                member, chain, rows[i : i + overlapped], shift
            )
        tridiagonal.store_pairs(crew, slot, first + 1, finished)
        if "rotations" in member.scratch:
            tridiagonal.store_pairs(crew, slot, first_rotation + first, rotations, "rotations")
        return chain

    ((last, _),) = tridiagonal.load_pairs(crew, slot, bottom, 1)
    chain = _Chain(last - shift, team.constant(1, last.dtype), team.constant(0, last.dtype), last)
    chain = member.loop_back(top, bottom, ROTATIONS_AT_ONCE, group, chain)
    tridiagonal.store_pairs(crew, slot, top, [(chain.diagonal, chain.sine * chain.pivot)])
