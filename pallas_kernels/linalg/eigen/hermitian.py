"""Prepares a matrix for its reduction: Hermitian, scaled, and zero past its size."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import team
from pallas_kernels.linalg import reflections, scaling
from pallas_kernels.linalg.eigen.columns import reading
from pallas_kernels.linalg.eigen.crew import SquareCrew
from pallas_kernels.team import Buffer, Value


def read_scaled(crew: SquareCrew, a: Buffer, triangle: str | None) -> Value:
    """Returns a power of two near the matrix's size, and stores it over that, times its headroom.

    It reads twice, so that both the matrix and its adjoint come in whole rows.
    """
    member, layout, n, size = crew.member, crew.layout, crew.order, crew.size
    columns, inside = crew.tile_columns, crew.tile_columns < n

    def given(top: Value) -> Value:
        rows = top + crew.tile_rows
        wanted = (rows < size) & (columns < size)
        if triangle:
            wanted &= rows >= columns if triangle == "L" else rows <= columns
        tile = reading.read_tile(crew, a, top, wanted)
        return team.real_where(rows == columns, tile) if triangle else tile

    scale, reciprocal = reading.fill_slot(crew, given, inside)
    half = 0.5 * reflections.headroom(layout.dtype, n)

    def add_adjoint(top: Value, _: None) -> None:
        rows, offsets = top + crew.tile_rows, crew.tile_offsets(layout.pitch, 1)
        place, wanted = crew.place(crew.rank, top), inside & (rows < n)
        stored = member.load(crew.matrices, place, wanted, offsets=offsets)
        total = stored * reciprocal + team.conjugate(given(top)) * reciprocal
        mean = total * half
        if triangle:
            mean = team.select(rows == columns, mean, mean * 2)
        member.store(crew.matrices, place, mean, wanted, offsets=offsets)

    crew.each_tile(size, add_adjoint, None)
    return scale


def scaled_copy(
    a: jax.Array, sizes: jax.Array | None, triangle: str | None, pitch: int
) -> tuple[jax.Array, jax.Array]:
    """The same for a batch in global memory, padded to `pitch`; and the powers of two.

    It is plain lax, which is a small part of the time of a large matrix.
    """
    n, real = a.shape[-1], team.part_type(a.dtype)
    rows, columns = (lax.broadcasted_iota(np.int32, a.shape, axis) for axis in (1, 2))
    if sizes is not None:
        a = jnp.where(jnp.maximum(rows, columns) < sizes[:, None, None], a, 0)
    weights: Value = 0.5 * reflections.headroom(a.dtype, n)
    if triangle:
        a = jnp.where(rows >= columns if triangle == "L" else rows <= columns, a, 0)
        a = jnp.where(rows == columns, a.real.astype(a.dtype), a)
        weights = jnp.where(rows == columns, weights, 2 * weights).astype(real)
    largest = jnp.maximum(jnp.abs(a.real), jnp.abs(a.imag)).max((1, 2))
    scales, reciprocals = scaling.scale_and_reciprocal(scaling.power_below(largest))
    shrink = reciprocals[:, None, None]
    a = (a * shrink + a.mT.conj() * shrink) * weights
    return jnp.pad(a, [(0, 0), (0, pitch - n), (0, pitch - n)]), scales
