"""Eigendecomposition of tiny real matrices: one to a thread, by Jacobi rotations in registers.

A round rotates n // 2 disjoint pairs of rows and columns, then renumbers them as in a round-robin
tournament, so that one short loop body meets every pair. Each thread stops when its own matrix is
diagonal, so no bit of a result depends on another matrix. The vectors leave through shared memory,
which sorts their columns and coalesces the stores.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import team
from pallas_kernels.eigen.plan import Plan
from pallas_kernels.team import Buffer, Member, Value

MAX_SWEEPS = 30  # Convergence is quadratic, so this is only a guard against a hang.

Symmetric = dict[tuple[int, int], Value]  # Entry (i, j), for i <= j.


class State(NamedTuple):
    matrix: Symmetric
    columns: list[Value]  # The vectors so far; empty if only values are wanted.
    rounds: Value


def _key(i: int, j: int) -> tuple[int, int]:
    return min(i, j), max(i, j)


def _read_scaled(
    member: Member, plan: Plan, a: Buffer, index: Value, live: Value, triangle: str | None
) -> tuple[Symmetric, Value]:
    """The matrix over a power of two that brings it near 1, and that power: NaN if not finite."""
    n, info = plan.order, np.finfo(plan.dtype)
    width = team.access_width(n * n, plan.dtype.itemsize)
    entries = member.unstack(member.load(a, index * n * n, live, offsets=range(n * n), width=width))
    sources = {
        (i, j): sorted({"U": {i * n + j}, "L": {j * n + i}, None: {i * n + j, j * n + i}}[triangle])
        for i, j in itertools.combinations_with_replacement(range(n), 2)
    }

    # Exponent fields order as the magnitudes do, with NaN and infinity on top.
    bits = np.dtype(f"int{info.bits}")
    unit, infinity = 1 << info.nmant, np.array(np.inf, plan.dtype).view(bits).item()
    fields = [
        lax.bitcast_convert_type(entries[k], bits) & infinity for ks in sources.values() for k in ks
    ]
    largest = functools.reduce(jnp.maximum, fields)
    # Keeps both the power and its reciprocal normal.
    power = jnp.minimum(jnp.maximum(largest, unit), infinity - 2 * unit)
    reciprocal = lax.bitcast_convert_type(infinity - unit - power, plan.dtype)

    def entry(places: list[int]) -> Value:
        first, *mirror = (entries[k] * reciprocal for k in places)
        return (first + mirror[0]) * 0.5 if mirror else first

    scale = jnp.where(largest == infinity, np.nan, lax.bitcast_convert_type(power, plan.dtype))
    return {key: entry(places) for key, places in sources.items()}, scale


def _rotation(member: Member, app: Value, aqq: Value, apq: Value) -> tuple[Value, Value, Value]:
    """Cosine, sine and tangent of the smaller rotation that removes apq, with no division."""
    half_gap = (aqq - app) * 0.5
    square = half_gap * half_gap + apq * apq
    inverse_radius = member.rsqrt(square)
    cosine_squared = 0.5 + 0.5 * jnp.abs(half_gap) * inverse_radius
    secant = member.rsqrt(cosine_squared)
    sine = jnp.where(half_gap < 0, -0.5, 0.5).astype(apq.dtype) * apq * inverse_radius * secant
    # Where the square underflows, apq is far below the rounding error of the scaled matrix.
    rotates = square > np.finfo(apq.dtype).tiny * 2**10
    cosine, sine, secant = (
        jnp.where(rotates, value, otherwise)
        for value, otherwise in ((cosine_squared * secant, 1.0), (sine, 0.0), (secant, 1.0))
    )
    return cosine, sine, sine * secant


def _round(member: Member, n: int, state: State) -> State:
    matrix, columns = dict(state.matrix), list(state.columns)
    # All but the last of an even count sit in a circle, which turns by one after each round.
    circle = n - 1 + n % 2
    pairs = [(i, circle - 1 - i) for i in range(circle // 2)]
    pairs += [(circle // 2, n - 1)] if circle < n else []
    for p, q in pairs:
        cosine, sine, tangent = _rotation(member, matrix[p, p], matrix[q, q], matrix[p, q])

        def rotated(x: Value, y: Value, c: Value = cosine, s: Value = sine) -> tuple[Value, Value]:
            return c * x - s * y, s * x + c * y

        matrix[p, p] -= tangent * matrix[p, q]
        matrix[q, q] += tangent * matrix[p, q]
        matrix[p, q] = jnp.zeros_like(matrix[p, q])
        for k in set(range(n)) - {p, q}:
            matrix[_key(k, p)], matrix[_key(k, q)] = rotated(matrix[_key(k, p)], matrix[_key(k, q)])
        if columns:
            columns[p], columns[q] = rotated(columns[p], columns[q])
    seat = [(i + 1) % circle if i < circle else i for i in range(n)]
    return State(
        {(i, j): matrix[_key(seat[i], seat[j])] for i, j in matrix},
        [columns[i] for i in seat] if columns else [],
        state.rounds + 1,
    )


def _off_diagonal_square(matrix: Symmetric) -> Value:
    return sum(x * x for (i, j), x in matrix.items() if i != j)


def _diagonalise(
    member: Member, plan: Plan, matrix: Symmetric
) -> tuple[list[Value], list[Value], Value]:
    """Unsorted values, their vectors, and whether they converged."""
    n = plan.order
    identity = np.eye(n if plan.vectors else 0, dtype=plan.dtype)
    columns = [member.stack(list(map(jnp.asarray, column))) for column in identity]
    negligible = sum(x * x for x in matrix.values()) * (np.finfo(plan.dtype).eps / 2) ** 2

    def unfinished(state: State) -> Value:
        # NaN compares false, so a bad matrix stops at once.
        return (_off_diagonal_square(state.matrix) > negligible) & (state.rounds < MAX_SWEEPS * n)

    state = State(matrix, columns, jnp.int32(0))
    if n > 1:
        state = member.while_loop(unfinished, functools.partial(_round, member, n), state)
    return [state.matrix[i, i] for i in range(n)], state.columns, state.rounds < MAX_SWEEPS * n


def _ranks(values: list[Value]) -> list[Value]:
    """Each value's place in ascending order; a permutation even with ties or NaN throughout."""
    ranks = [jnp.int32(i) for i in range(len(values))]
    for i, j in itertools.combinations(range(len(values)), 2):
        swapped = (values[j] < values[i]).astype(np.int32)
        ranks[i], ranks[j] = ranks[i] + swapped, ranks[j] - swapped
    return ranks


def _normalised(member: Member, column: Value, good: Value) -> Value:
    """Of unit length, with its largest entry positive. NaN unless `good`."""
    entries = member.unstack(column)
    largest = functools.reduce(lambda a, b: jnp.where(jnp.abs(b) > jnp.abs(a), b, a), entries)
    factor = member.rsqrt(sum(x * x for x in entries))
    return column * jnp.where(good, jnp.where(largest < 0, -factor, factor), np.nan)


def _write_vectors(
    member: Member, plan: Plan, v: Buffer, first: Value, columns: list[Value], ranks: list[Value]
) -> None:
    n, matrices = plan.order, member.scratch["matrices"]
    for column, rank in zip(columns, ranks, strict=True):
        member.store(
            matrices, member.team_rank * plan.pitch + rank, column, offsets=range(0, n * n, n)
        )
    member.barrier()
    places = member.team_rank + member.team_size * member.arange(n * n, np.dtype(np.int32))
    padding = team.divide(places, n * n)[0] * (plan.pitch - n * n)
    entries = member.load(matrices, 0, offsets=places + padding)
    member.store(v, first * n * n, entries, places < (plan.batch - first) * n * n, offsets=places)


def eigh(plan: Plan, target: team.Target, a: jax.Array, triangle: str | None) -> list[jax.Array]:
    """Values, then vectors if planned. Reads triangle "L" or "U", or with None the mean of both."""
    n = plan.order

    def body(member: Member, a: Buffer, w: Buffer, v: Buffer | None = None) -> None:
        first = member.league_rank.astype(team.index_type(a.size)) * member.team_size
        index = first + member.team_rank
        live = index < plan.batch
        matrix, scale = _read_scaled(member, plan, a, index, live, triangle)
        values, columns, converged = _diagonalise(member, plan, matrix)
        good = converged & (scale > 0)
        values = [jnp.where(good, value, np.nan) for value in values]
        ranks = _ranks(values)
        for value, rank in zip(values, ranks, strict=True):
            member.store(w, index * n + rank, value * scale, live)
        if v is not None:
            columns = [_normalised(member, column, good) for column in columns]
            _write_vectors(member, plan, v, first, columns, ranks)

    outputs = {"w": jax.ShapeDtypeStruct(a.shape[:-1], a.dtype)}
    if plan.vectors:
        outputs["v"] = jax.ShapeDtypeStruct(a.shape, a.dtype)
    return team.launch(
        body, plan.policy, target, name="eigh_lane_jacobi", inputs={"a": a}, outputs=outputs
    )
