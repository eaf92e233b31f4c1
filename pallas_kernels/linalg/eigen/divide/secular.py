"""One thread finds one root of the secular equation 1 + Σ weight / (pole - λ) = 0.

The root is an offset from its nearest pole. Each step keeps that pole's term, and fits one more
pole to the others' sum and its first two derivatives. That converges cubically, even where the
nearest pole has a tiny weight. A bracket guards it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen.divide import tree
from pallas_kernels.linalg.eigen.divide.tree import Block, Pole, Root
from pallas_kernels.team import Buffer, Member, Value

TERMS_AT_ONCE = 4
FREE_STEPS = 12  # After these, every other step halves the bracket.


def _most_steps(dtype: np.dtype) -> int:
    """The halvings among these close any bracket, so only a NaN could reach this bound."""
    return FREE_STEPS + 2 * (np.finfo(dtype).nmant + 16)


class Equation(NamedTuple):
    member: Member
    terms: Buffer  # Records of a pole and its weight, in ascending order.
    block: Block

    def term(self, place: Value) -> tuple[Pole, Value]:
        whole, fraction, weight, _ = tree.load_record(self.member, self.terms, place, 4)
        return Pole(whole, fraction), weight


class _Sums(NamedTuple):
    """Of the terms times the first three powers of offset / (pole - λ), which is within 1."""

    value: Value
    slope: Value
    bend: Value


def _other_terms(equation: Equation, at: Root, skipped: list[Value]) -> _Sums:
    member, terms, block = equation
    ahead = member.arange(TERMS_AT_ONCE, np.dtype(np.int32))

    def add(first: Value, sums: _Sums) -> _Sums:
        whole, fraction, weight, _ = tree.load_records(member, terms, first, TERMS_AT_ONCE, 4)
        counts = ahead < block.end - first
        for place in skipped:
            counts &= ahead != place - first
        reciprocal = jnp.where(counts, member.reciprocal(at.below(Pole(whole, fraction))), 0)
        term, ratio = weight * reciprocal, at.offset * reciprocal
        slope = term * ratio
        return _Sums(sums.value + term, sums.slope + slope, sums.bend + slope * ratio)

    zeros = member.zeros(TERMS_AT_ONCE, terms.dtype)
    sums = member.loop(block.first, block.end, TERMS_AT_ONCE, add, _Sums(zeros, zeros, zeros))
    return _Sums(*map(member.fold, sums))


def _square_root(member: Member, x: Value) -> Value:
    return x * member.rsqrt(jnp.maximum(x, float(np.finfo(x.dtype).tiny)))


class _Search(NamedTuple):
    """In distances from the origin."""

    low: Value
    high: Value
    distance: Value
    done: Value


def _step(
    member: Member, search: _Search, side: Value, weight: Value, others: _Sums, steps: Value
) -> _Search:
    """From the sums at the search's distance, on the `side` of the origin that is 1 or -1."""
    low, high, distance, _ = search
    info = np.finfo(distance.dtype)
    own, rest = weight * member.reciprocal(distance), side * (1 + others.value)
    low, high = team.select(rest < own, (distance, high), (low, distance))

    # With the distance times y, the model is rest + slope (y - 1) / (1 + h - h y) - own / y.
    slope = jnp.abs(others.slope)
    h = side * others.bend * member.reciprocal(slope + float(info.tiny))
    shrink = member.reciprocal(own + jnp.abs(rest) + slope)
    excess, own, rest, slope = (x * shrink for x in (rest - own, own, rest, slope))
    # Its root is that of a y² + b y - c.
    a, b, c = slope - rest * h, rest * (1 + h) - slope + own * h, own * (1 + h)
    root = _square_root(member, jnp.maximum(b * b + 4 * a * c, 0))
    above, below = team.select(b > 0, (2 * c, b + root), (root - b, 2 * a))
    far = distance * above * member.reciprocal(below)
    # A short step keeps more digits as y - 1.
    change = -2 * excess * member.reciprocal(2 * a + b + root)
    near = jnp.where(jnp.abs(change) < 0.25, distance + distance * change, far)

    # The model errs by the cube of the change, so there is no need to try a small one.
    converged = jnp.abs(change) < float(info.eps / 8) ** (1 / 3)
    is_free = (steps <= FREE_STEPS) | (steps & 1 == 0)
    trusted = converged | ((near > low) & (near < high) & is_free)
    middle = _square_root(member, low) * _square_root(member, high)
    middle = jnp.where(high < 2 * low, 0.5 * (low + high), middle)
    closed = high <= low * (1 + 2 * float(info.eps))
    return _Search(low, high, jnp.where(trusted, near, middle), converged | closed)


def solve(equation: Equation, place: Value, total_weight: Value) -> Root:
    """The root above the pole at `place`."""
    member, terms, block = equation
    real = terms.dtype
    (pole, weight), (next_pole, next_weight) = equation.term(place), equation.term(place + 1)
    has_next = (place + 1 < block.end) & (next_pole.whole < tree.far_away(real))
    reach = jnp.where(has_next, 0.5 * next_pole.above(pole), 1.125 * total_weight)

    # The sign halfway to the next pole tells which of the two is the origin.
    others = _other_terms(equation, Root(pole, reach), [place, place + 1])
    scale = member.reciprocal(reach)
    below, above = -weight * scale, jnp.where(has_next, next_weight * scale, 0)
    is_upper = has_next & (1 + others.value + below + above < 0)
    place, origin, weight, side, term = team.select(
        is_upper,
        (place + 1, next_pole, next_weight, team.constant(-1, real), below),
        (place, pole, weight, team.constant(1, real), above),
    )
    others = _Sums(others.value + term, side * others.slope + term, others.bend + term)
    least = team.constant(float(np.finfo(real).tiny) ** 0.75, real)
    start = _Search(least, reach, reach, jnp.bool_(False))

    def refine(state: tuple[Value, _Search]) -> tuple[Value, _Search]:
        steps, search = state
        others = _other_terms(equation, Root(origin, side * search.distance), [place])
        return steps + 1, _step(member, search, side, weight, others, steps)

    _, search = member.while_loop(
        lambda state: ~state[1].done & (state[0] < _most_steps(real)),
        refine,
        (jnp.int32(1), _step(member, start, side, weight, others, member.opaque(0))),
    )
    return Root(origin, side * search.distance)
