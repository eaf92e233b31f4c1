"""Brings a crew's matrix from a batch into its slot, and finds its scale on the way."""

from collections.abc import Callable

import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.eigen.columns.crew import Crew
from pallas_kernels.team import Buffer, Value


def read_tile(crew: Crew, batch: Buffer, top: Value, mask: Value) -> Value:
    """From row `top` of the crew's matrix, in a batch of matrices of the layout's shape."""
    rows, columns = crew.layout.rows, crew.layout.columns
    start = (crew.index * rows + top) * columns + crew.rank
    return crew.member.load(batch, start, mask, offsets=crew.tile_offsets(columns, 1))


def fill_slot(crew: Crew, tile_at: Callable[[Value], Value], mask: Value) -> tuple[Value, Value]:
    """Stores tile_at(top row), which must be zero outside the matrix, in the columns of `mask`.

    Returns the matrix's `scaling.scale_and_reciprocal`, for the caller's first pass to apply. It
    ends with a `join` on side 1.
    """
    member, layout = crew.member, crew.layout
    rows_at_once = 2 * layout.width  # More loads in flight gain nothing.

    def copy(first: Value, power: Value) -> Value:
        tops = [first + row for row in range(0, rows_at_once, layout.width)]
        tiles = list(map(tile_at, tops))
        for top, tile in zip(tops, tiles, strict=True):
            crew.store_tile(top, tile, mask & (top < layout.rows))
        return jnp.maximum(power, scaling.power_below(tiles))

    zeros = crew.down_columns(crew.filled(0, team.part_type(layout.dtype)))
    power = member.loop(0, member.opaque(layout.rows), rows_at_once, copy, zeros)
    return scaling.scale_and_reciprocal(crew.join(power, side=1, combine=jnp.maximum))
