"""Brings a crew's matrix into scratch: Hermitian, scaled, and zero past its size."""

from pallas_kernels import team
from pallas_kernels.linalg import scaling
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
