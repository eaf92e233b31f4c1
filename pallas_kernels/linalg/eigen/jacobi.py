"""Eigendecomposition of one tiny matrix in one thread's registers, by Jacobi rotations.

A round rotates n // 2 disjoint pairs of rows and columns, then renumbers them as in a round-robin
tournament, so that one short loop body meets every pair. Each thread stops when its own matrix is
diagonal, so no bit of a result depends on another matrix.

An entry is judged beside its own two diagonal entries, not the whole matrix. So a positive definite
matrix keeps its small values however its rows are scaled (Demmel and Veselić, 1992).
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.eigen import unit_vectors
from pallas_kernels.linalg.lone_member import LoneMember
from pallas_kernels.linalg.tournament import tournament
from pallas_kernels.team import Value, conjugate

MAX_SWEEPS = 30  # Convergence is quadratic, so this is only a guard against a hang.
# From here the test of every entry costs enough to wait until the next round's pairs have passed.
SMALLEST_SAMPLED_ORDER = 6

Hermitian = dict[tuple[int, int], Value]  # Entry (i, j), for i <= j. The diagonal is real.


class State(NamedTuple):
    matrix: Hermitian
    columns: list[Value]  # The vectors so far; empty if only values are wanted.
    origins: list[Value]  # Each column's number before any renumbering; empty with no sizes.
    rounds: Value
    coupled: Value  # Whether any entry is still to be removed.


class Unsorted(NamedTuple):
    keys: list[Value]  # A stable sort by these, none of which is NaN, puts the rest in order.
    values: list[Value]
    columns: list[Value]  # Empty if only values are wanted.


def _get(matrix: Hermitian, i: int, j: int) -> Value:
    return matrix[i, j] if i <= j else conjugate(matrix[j, i])


def _set(matrix: Hermitian, i: int, j: int, value: Value) -> None:
    matrix[min(i, j), max(i, j)] = value if i <= j else conjugate(value)


def _scaled(
    entries: list[Value], n: int, dtype: np.dtype, size: Value, triangle: str | None
) -> tuple[Hermitian, Value]:
    """The matrix over a power of two, and that power: NaN if the matrix is not finite."""

    def sources(i: int, j: int) -> list[Value]:
        upper, lower = entries[i * n + j], conjugate(entries[j * n + i])
        found = {"U": [upper], "L": [lower], None: [upper, lower]}[triangle]
        if i == j and triangle:
            found = [team.real_part(upper)]
        return found if size is None else team.select(j < size, found, 0)

    given = {key: sources(*key) for key in itertools.combinations_with_replacement(range(n), 2)}
    power = scaling.power_below(given) * (1 / scaling.headroom(dtype, n))
    scale, reciprocal = scaling.scale_and_reciprocal(power)

    def entry(i: int, j: int) -> Value:
        first, *mirror = (x * reciprocal for x in given[i, j])
        if i == j:
            return team.real_part(first)
        return (first + mirror[0]) * 0.5 if mirror else first

    return {key: entry(*key) for key in given}, scale


def _least_square(dtype: np.dtype) -> float:
    """An entry with a smaller square is too near underflow to rotate, and counts as zero."""
    return float(np.finfo(dtype).tiny) * 2**10


def _rotation(member: LoneMember, app: Value, aqq: Value, apq: Value) -> tuple[Value, Value, Value]:
    """Cosine, sine and tangent of the smaller rotation that removes apq, with no division."""
    half_gap = (aqq - app) * 0.5
    square = half_gap * half_gap + team.abs_squared(apq)
    inverse_radius = member.rsqrt(square)
    cosine_squared = 0.5 + 0.5 * jnp.abs(half_gap) * inverse_radius
    secant = member.rsqrt(cosine_squared)
    sine = apq * jnp.where(half_gap < 0, -0.5, 0.5).astype(app.dtype) * inverse_radius * secant
    rotates = square > _least_square(app.dtype)
    cosine, secant = team.select(rotates, (cosine_squared * secant, secant), 1.0)
    sine = team.select(rotates, sine, 0.0)
    return cosine, sine, sine * secant


def _any_coupled(matrix: Hermitian, pairs: Iterable[tuple[int, int]]) -> Value:
    """NaN compares false, so a bad matrix stops at once."""
    real = matrix[0, 0].dtype
    eps, least = float(np.finfo(real).eps), _least_square(real)
    coupled = (
        team.abs_squared(_get(matrix, i, j))
        > jnp.abs(matrix[i, i] * eps**2) * jnp.abs(matrix[j, j]) + least
        for i, j in pairs
    )
    return functools.reduce(operator.or_, coupled, jnp.bool_(False))


def _still_coupled(member: LoneMember, n: int, matrix: Hermitian) -> Value:
    """After a round's rotations, and before its renumbering."""
    rotated, seat = tournament(n)
    others = [pair for pair in itertools.combinations(range(n), 2) if pair not in rotated]
    if n < SMALLEST_SAMPLED_ORDER:
        return _any_coupled(matrix, others)
    coupled = _any_coupled(matrix, [(seat[p], seat[q]) for p, q in rotated])
    return member.when(~coupled, lambda _: _any_coupled(matrix, others), coupled)


def _round(member: LoneMember, n: int, state: State) -> State:
    matrix, columns = dict(state.matrix), list(state.columns)
    pairs, seat = tournament(n)
    for p, q in pairs:
        cosine, sine, tangent = _rotation(member, matrix[p, p], matrix[q, q], matrix[p, q])

        def rotated(x: Value, y: Value, c: Value = cosine, s: Value = sine) -> tuple[Value, Value]:
            return x * c - conjugate(s) * y, s * x + y * c

        moved = team.real_product(tangent, matrix[p, q])
        matrix[p, p], matrix[q, q] = matrix[p, p] - moved, matrix[q, q] + moved
        matrix[p, q] = jax.tree.map(jnp.zeros_like, matrix[p, q])
        for k in set(range(n)) - {p, q}:
            for j, entry in zip(
                (p, q), rotated(_get(matrix, k, p), _get(matrix, k, q)), strict=True
            ):
                _set(matrix, k, j, entry)
        if columns:
            columns[p], columns[q] = rotated(columns[p], columns[q])
    return State(
        {(i, j): _get(matrix, seat[i], seat[j]) for i, j in matrix},
        columns and [columns[i] for i in seat],
        state.origins and [state.origins[i] for i in seat],
        state.rounds + 1,
        _still_coupled(member, n, matrix),
    )


def _diagonalise(
    member: LoneMember, matrix: Hermitian, n: int, dtype: np.dtype, vectors: bool, sized: bool
) -> State:
    identity = np.eye(n if vectors else 0)
    columns = [member.stack([team.constant(x, dtype) for x in column]) for column in identity]
    origins = list(map(jnp.int32, range(n if sized else 0)))
    off_diagonal = jax.tree.leaves([x for (i, j), x in matrix.items() if i != j])
    coupled = functools.reduce(operator.or_, (x != 0 for x in off_diagonal), jnp.bool_(False))
    state = State(matrix, columns, origins, jnp.int32(0), coupled)
    if n == 1:
        return state
    return member.while_loop(
        lambda state: state.coupled & (state.rounds < MAX_SWEEPS * n),
        functools.partial(_round, member, n),
        state,
    )


def decompose(
    member: LoneMember,
    entries: list[Value],
    dtype: np.dtype,
    *,
    size: Value,
    triangle: str | None,
    vectors: bool,
) -> Unsorted:
    """Of the matrix with these entries, row by row; unless `size` is None, of its leading square.

    Reads triangle "L" or "U", or with None the mean of both.
    """
    n = math.isqrt(len(entries))
    matrix, scale = _scaled(entries, n, dtype, size, triangle)
    state = _diagonalise(member, matrix, n, dtype, vectors, sized=size is not None)
    matrix, columns, origins, rounds, _ = state
    good = (rounds < MAX_SWEEPS * n) & (scale > 0)
    keys = [jnp.where(good, matrix[i, i], 0) for i in range(n)]
    values = [jnp.where(good, key * scale, np.nan) for key in keys]
    columns = [unit_vectors.normalised(member, column, good) for column in columns]
    for i, origin in enumerate(origins):  # The padding sorts last, and is zero.
        used = origin < size
        keys[i], values[i] = jnp.where(used, keys[i], np.inf), jnp.where(used, values[i], 0)
        if columns:
            inside = used & (member.arange(n, size.dtype) < size)
            columns[i] = team.select(inside, columns[i], 0)
    return Unsorted(keys, values, columns)
