"""Brings a crew's matrix into scratch: Hermitian, scaled, and zero past its size."""

import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.linalg.eigen import scaling
from pallas_kernels.linalg.eigen.crew import Crew
from pallas_kernels.team import Buffer, Value


def read_scaled(crew: Crew, a: Buffer, triangle: str | None) -> Value:
    """Returns a power of two near the matrix's size, and stores it over that, times its headroom.

    It reads twice, so that both the matrix and its adjoint come in whole rows.
    """
    member, layout, n, size = crew.member, crew.layout, crew.layout.order, crew.size
    columns, inside = crew.tile_columns, crew.tile_columns < n
    rows_at_once = 2 * layout.width  # More loads in flight gain nothing.

    def given(top: Value) -> Value:
        rows = top + crew.tile_rows
        wanted = (rows < size) & (columns < size)
        if triangle:
            wanted &= rows >= columns if triangle == "L" else rows <= columns
        offsets = crew.tile_offsets(n, 1)
        tile = member.load(a, (crew.index * n + top) * n + crew.rank, wanted, offsets=offsets)
        return team.real_where(rows == columns, tile) if triangle else tile

    def copy(first: Value, power: Value) -> Value:
        tops = [first + row for row in range(0, rows_at_once, layout.width)]
        tiles = list(map(given, tops))
        for top, tile in zip(tops, tiles, strict=True):
            crew.store_tile(top, tile, inside & (top < n))
        return jnp.maximum(power, scaling.power_below(tiles))

    zeros = crew.down_columns(crew.filled(0, team.part_type(layout.dtype)))
    power = member.loop(0, member.opaque(n), rows_at_once, copy, zeros)
    power = crew.join(power, side=1, combine=jnp.maximum)
    scale, reciprocal = scaling.scale_and_reciprocal(power)
    half = 0.5 * scaling.headroom(layout.dtype, n)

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
