"""Writes a crew's results to a batch. `places` says where each of the thread's columns goes."""

from collections.abc import Callable

from pallas_kernels.linalg.eigen.columns.crew import Crew
from pallas_kernels.team import Buffer, Value


def write_vector(crew: Crew, batch: Buffer, length: int, places: Value, values: Value) -> None:
    """One number from each of the first `length` columns."""
    start = crew.index * length
    crew.member.store(batch, start, values, crew.live & (crew.columns < length), offsets=places)


def write_matrix(
    crew: Crew,
    batch: Buffer,
    shape: tuple[int, int],
    places: Value,
    tile_at: Callable[[Value, Value], Value],
) -> None:
    """A matrix no larger than the layout's, from tile_at(top row, each entry's row)."""
    member, (row_count, column_count) = crew.member, shape
    offsets = crew.tile_rows * column_count + crew.down_columns(places)

    def write(top: Value, _: None) -> None:
        rows = top + crew.tile_rows
        tile = tile_at(top, rows)
        wanted = crew.live & (crew.tile_columns < column_count) & (rows < row_count)
        start = (crew.index * row_count + top) * column_count
        member.store(batch, start, tile, wanted, offsets=offsets)

    crew.each_tile(member.opaque(row_count), write, None)
