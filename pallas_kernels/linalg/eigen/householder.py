"""Householder reduction to a real tridiagonal T = Qᴴ A Q, and then Q in the place of A.

Step k, from the last column to the first, finds H = I - tau v vᴴ that clears column k above row
k - 1, and leaves v in that column. Each step makes one pass, which applies the last reflection and
multiplies by the next one's vector.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.linalg import reflections
from pallas_kernels.linalg.eigen import reduced, tridiagonal
from pallas_kernels.linalg.eigen.columns.basis import multiply_out
from pallas_kernels.linalg.eigen.columns.products import update_and_multiply
from pallas_kernels.linalg.eigen.crew import SquareCrew
from pallas_kernels.linalg.eigen.scratch import product_start, row_factor_place
from pallas_kernels.team import Buffer, Value, conjugate


class _Pending(NamedTuple):
    """The last reflection, not yet applied: A - p vᴴ - v qᴴ, with p = tau A v in "products"."""

    last_row: Value  # Of what is left of A.
    pivot: Value  # The last entry of v.
    p_factors: Value  # -conj(v), at the thread's columns.
    v_factors: Value  # -conj(q), likewise.


def tridiagonalise(crew: SquareCrew) -> None:
    """Fills "tridiagonal", without the headroom, and any "row_factors".

    Past its size the matrix must be zero.
    """
    member, layout, matrices, own = crew.member, crew.layout, crew.matrices, crew.own
    n, columns = crew.order, crew.columns
    products, result = member.scratch["products"], member.scratch["tridiagonal"]
    in_column, leads = columns < layout.height, crew.rank == 0
    shrink = 1 / reflections.headroom(layout.dtype, n)

    def load_row(row: Value, count: Value) -> Value:
        offsets = [column * layout.pitch for column in own]
        return member.load(matrices, crew.place(row, crew.rank), columns < count, offsets=offsets)

    def step(done: Value, pending: _Pending) -> _Pending:
        k = n - 1 - done
        # Step 0 reflects nothing, and its zero becomes the last row's coupling.
        above, column = jnp.where(k > 0, k - 1, n - 1), crew.place(0, k)
        row = team.multiply_add(
            member.load(products, product_start(crew, k + 1) + k, crew.seated),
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
        beside, pivot, tau, weight = reflections.form(
            member, norm_squared, member.load(matrices, column + above, crew.seated)
        )
        updates = [
            ((products, product_start(crew, k + 1)), pending.p_factors),
            ((matrices, crew.place(0, jnp.minimum(k + 1, n - 1))), pending.v_factors),
        ]
        rows = jnp.where(k < crew.size, k, 0)
        sums = update_and_multiply(crew, rows, updates, (matrices, column), read=k, written=k)
        last_row = load_row(above, k)
        conj_av = team.select(columns < k, sums - last_row * beside, 0)
        conj_v = row - jnp.where(columns == k - 1, beside, 0)

        conj_p = conj_av * conjugate(tau)
        member.store(
            products, product_start(crew, k) + crew.rank, conjugate(conj_p), in_column, offsets=own
        )
        vp = crew.join(team.real_product(conj_v, conj_p), side=1)
        member.store(matrices, column + above, pivot, leads)
        member.store(
            result, tridiagonal.place(layout, crew.slot, above) + 1, beside * shrink, leads
        )
        if "row_factors" in member.scratch:
            member.store(member.scratch["row_factors"], row_factor_place(crew, k), tau, leads)
        # In this order no product is of three entries, which could leave the range.
        return _Pending(last_row, pivot, -conj_v, conj_v * weight * vp - conj_p)

    zeros = crew.filled(0, layout.dtype)
    member.store(products, product_start(crew, n) + crew.rank, zeros, in_column, offsets=own)
    crew.barrier()
    nothing = _Pending(load_row(n - 1, n), team.constant(0, layout.dtype), zeros, zeros)
    member.loop(0, member.opaque(n), 1, step, nothing)
    crew.barrier()


def form_basis(crew: SquareCrew) -> None:
    """Replaces the reflections with their product Q."""

    def tau_of(k: Value) -> Value:
        taus = crew.member.scratch["row_factors"]
        return crew.member.load(taus, row_factor_place(crew, k), crew.seated)

    multiply_out(crew, crew.size, tau_of)


def save_reflections(crew: SquareCrew, reflectors: Buffer, taus: Buffer) -> None:
    """As `reduced.Reduced` has them."""
    member, n, width, pitch = crew.member, crew.order, crew.layout.width, reduced.pitch(crew.order)
    start = crew.index.astype(team.index_type(reflectors.size)) * pitch**2
    chunk: dict[str, Any] = {"offsets": range(width), "width": width}

    def save_chunk(place: Value, _: None) -> None:
        k, number = team.divide(place, crew.layout.chunks)
        top, is_used = number * width, crew.live & crew.seated & (number * width < k)
        entries = member.load(crew.matrices, crew.place(top, k), is_used, **chunk)
        member.store(reflectors, start + k * pitch + top, entries, is_used, **chunk)

    def save_tau(k: Value, _: None) -> None:
        tau = member.load(member.scratch["row_factors"], row_factor_place(crew, k))
        member.store(taus, crew.index * n + k, tau, crew.live)

    crew.share_range(member.opaque(n * crew.layout.chunks), save_chunk, None)
    crew.share_range(member.opaque(n), save_tau, None)
