"""Householder reduction to a real tridiagonal T = Qᴴ A Q, and then Q in the place of A.

Step k, from the last column to the first, finds H = I - tau v vᴴ that clears column k above row
k - 1, and leaves v in that column. Shared memory's bandwidth is the limit, so each step makes one
pass, which applies the last reflection and multiplies by the next one's vector.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import scaling, tridiagonal
from pallas_kernels.linalg.eigen.crew import Crew
from pallas_kernels.team import Buffer, Value, conjugate

Column = tuple[Buffer, Value]  # A vector in scratch, and where it starts.


def _update_and_multiply(
    crew: Crew,
    rows: Value,
    updates: Sequence[tuple[Column, Value]],
    multiplier: Column,
    *,
    read: Value,
    written: Value,
) -> Value:
    """Adds each update's column times the thread's factors, then returns multiplierᴴ A.

    Only the first `written` columns change. Those past the first `read` start as zero.
    """
    width = crew.layout.width
    factors = [crew.down_columns(factor) for _, factor in updates]
    reads, writes = crew.tile_columns < read, crew.tile_columns < written

    def chunk(column: Column, top: Value) -> Value:
        buffer, start = column
        return crew.across_columns(
            crew.member.load(buffer, start + top, offsets=range(width), width=width)
        )

    def step(count: int, first: Value, sums: Value) -> Value:
        tops = [first + i * width for i in range(count)]
        tiles = [crew.load_tile(top, reads) for top in tops]
        for i, top in enumerate(tops):
            for (column, _), factor in zip(updates, factors, strict=True):
                tiles[i] = team.multiply_add(chunk(column, top), factor, tiles[i])
            sums = team.multiply_add(conjugate(chunk(multiplier, top)), tiles[i], sums)
        for top, tile in zip(tops, tiles, strict=True):
            crew.store_tile(top, tile, writes)
        return sums

    rows, count, done = jnp.where(crew.rank < written, rows, 0), crew.layout.tiles_at_once, 0
    sums = crew.down_columns(crew.filled(0, crew.layout.dtype))
    if count > 1:
        done = team.divide(rows + (width - 1), count * width)[0] * (count * width)
        sums = crew.member.loop(0, done, count * width, functools.partial(step, count), sums)
    return crew.column_sums(crew.member.loop(done, rows, width, functools.partial(step, 1), sums))


def _reflection(crew: Crew, norm_squared: Value, last: Value) -> tuple[Value, Value, Value, Value]:
    """For a column that ends in `last`: the real entry left, v's last entry, tau, and 2 / |v|²."""
    info, reciprocal = np.finfo(norm_squared.dtype), crew.member.reciprocal
    inverse = crew.member.rsqrt(norm_squared)
    norm = norm_squared * inverse
    norm += 0.5 * inverse * (norm_squared - norm * norm)  # H is only as unitary as this is exact.
    beside = jnp.where(team.real_part(last) < 0, norm, -norm)
    pivot = last - beside
    tau = weight = reciprocal(-beside * team.real_part(pivot))
    if team.is_complex(crew.layout.dtype):
        tau = pivot * reciprocal(team.abs_squared(pivot)) * reciprocal(-beside)
    # A smaller column's norm has lost digits to underflow, so that column is dropped.
    reflects = norm_squared > float(info.tiny) / float(info.eps)
    beside, tau, weight = team.select(reflects, (beside, tau, weight), 0)
    return beside, last - beside, tau, weight


class _Pending(NamedTuple):
    """The last reflection, not yet applied: A - p vᴴ - v qᴴ, with p = tau A v in "products"."""

    last_row: Value  # Of what is left of A.
    pivot: Value  # The last entry of v.
    p_factors: Value  # -conj(v), at the thread's columns.
    v_factors: Value  # -conj(q), likewise.


def tridiagonalise(crew: Crew) -> None:
    """Fills "tridiagonal", without the headroom, and any "row_factors".

    Past its size the matrix must be zero.
    """
    member, layout, matrices, own = crew.member, crew.layout, crew.matrices, crew.own
    n, columns = layout.order, crew.columns
    products, result = member.scratch["products"], member.scratch["tridiagonal"]
    in_column, leads = columns < layout.height, crew.rank == 0
    shrink = 1 / scaling.headroom(layout.dtype, n)

    def product_start(k: Value) -> Value:
        return layout.product_start(crew.slot) + (k & 1) * layout.height

    def load_row(row: Value, count: Value) -> Value:
        offsets = [column * layout.pitch for column in own]
        return member.load(matrices, crew.place(row, crew.rank), columns < count, offsets=offsets)

    def step(done: Value, pending: _Pending) -> _Pending:
        k = n - 1 - done
        # Step 0 reflects nothing, and its zero becomes the last row's coupling.
        above, column = jnp.where(k > 0, k - 1, n - 1), crew.place(0, k)
        row = team.multiply_add(
            member.load(products, product_start(k + 1) + k, crew.seated),
            pending.p_factors,
            pending.last_row,
        )
        row = team.multiply_add(pending.pivot, pending.v_factors, row)
        place = tridiagonal.place(layout, crew.slot, k)
        diagonal = team.real_part(row) * shrink
        member.store(result, place, diagonal, columns == k, offsets=[0] * len(own))

        # Column k is v, but for its last entry: that needs the norm, so it is mended afterwards.
        row = team.select(columns < k, row, 0)
        member.store(matrices, column + crew.rank, conjugate(row), in_column, offsets=own)
        norm_squared = crew.join(team.abs_squared(row), side=0)
        beside, pivot, tau, weight = _reflection(
            crew, norm_squared, member.load(matrices, column + above, crew.seated)
        )
        updates = [
            ((products, product_start(k + 1)), pending.p_factors),
            ((matrices, crew.place(0, jnp.minimum(k + 1, n - 1))), pending.v_factors),
        ]
        rows = jnp.where(k < crew.size, k, 0)
        sums = _update_and_multiply(crew, rows, updates, (matrices, column), read=k, written=k)
        last_row = load_row(above, k)
        conj_av = team.select(columns < k, sums - last_row * beside, 0)
        conj_v = row - jnp.where(columns == k - 1, beside, 0)

        conj_p = conj_av * conjugate(tau)
        member.store(
            products, product_start(k) + crew.rank, conjugate(conj_p), in_column, offsets=own
        )
        vp = crew.join(team.real_product(conj_v, conj_p), side=1)
        member.store(matrices, column + above, pivot, leads)
        member.store(
            result, tridiagonal.place(layout, crew.slot, above) + 1, beside * shrink, leads
        )
        if "row_factors" in member.scratch:
            member.store(member.scratch["row_factors"], k * layout.slots + crew.slot, tau, leads)
        # In this order no product is of three entries, which could leave the range.
        return _Pending(last_row, pivot, -conj_v, conj_v * weight * vp - conj_p)

    zeros = crew.filled(0, layout.dtype)
    member.store(products, product_start(n) + crew.rank, zeros, in_column, offsets=own)
    crew.barrier()
    nothing = _Pending(load_row(n - 1, n), team.constant(0, layout.dtype), zeros, zeros)
    member.loop(0, member.opaque(n), 1, step, nothing)
    crew.barrier()


def form_basis(crew: Crew) -> None:
    """Replaces the reflections with their product Q, from the smallest one up.

    It builds Q - I, in which each column that is free of its reflection starts as zero.
    """
    member, layout, matrices = crew.member, crew.layout, crew.matrices
    n = layout.order

    def step(k: Value, factors: Value) -> Value:
        """Applies reflection k, whose factors are known, and finds the next one's."""
        following = jnp.minimum(k + 1, n - 1)
        v, next_v = crew.place(0, k), crew.place(0, following)
        rows = jnp.where(k < crew.size, k, 0)
        sums = _update_and_multiply(
            crew, rows, [((matrices, v), factors)], (matrices, next_v), read=k - 1, written=k
        )
        of_identity = member.load(matrices, next_v + crew.rank, crew.columns < n, offsets=crew.own)
        tau = member.load(
            member.scratch["row_factors"], following * layout.slots + crew.slot, crew.seated
        )
        crew.barrier()
        return team.select(crew.columns <= k, (sums + conjugate(of_identity)) * -tau, 0)

    zeros = crew.filled(0, layout.dtype)
    member.loop(0, member.opaque(n), 1, step, zeros)
    # The last column is the identity's alone.
    last = crew.place(crew.rank, jnp.maximum(crew.size - 1, 0))
    member.store(matrices, last, zeros, crew.columns < n, offsets=crew.own)
    diagonal, inside = crew.place(crew.rank, crew.rank), crew.columns < n
    offsets = [column * (layout.pitch + 1) for column in crew.own]
    entries = member.load(matrices, diagonal, inside, offsets=offsets)
    member.store(
        matrices, diagonal, entries + crew.filled(1, layout.dtype), inside, offsets=offsets
    )
