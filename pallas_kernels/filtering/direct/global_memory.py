"""The global kernel, for a filter whose footprint can't fit in shared memory.

Filter and data stay in global memory, and a team walks the filter a piece at a time, with its sums
in registers throughout. When tiles are few, as in a filter's gradient, several teams split each
tile's pieces, and their partial sums are added in a fixed order.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.filtering.direct import runs
from pallas_kernels.filtering.direct.staging import stage_piece
from pallas_kernels.filtering.direct.tiling import Tiling
from pallas_kernels.filtering.problem import Axis
from pallas_kernels.partial_sums import add_up
from pallas_kernels.team import Buffer, Member, Value


def _useful_taps(axis: Axis, origin: Value, tile: int, chunk: int) -> tuple[Value, Value]:
    """The range of taps, in whole chunks, outside which a tile meets only void."""
    if not axis.has_void:
        return 0, axis.taps
    first = jnp.maximum(axis.low - origin - (tile - 1), 0)
    first = team.divide(first, chunk)[0] * chunk
    end = team.ceil_div(jnp.maximum(axis.size + axis.low - origin, 0), chunk) * chunk
    return first, jnp.maximum(first, jnp.minimum(end, axis.taps))


def correlate(
    tiling: Tiling, target: team.Target, data: jax.Array, filter: jax.Array, fill: Any
) -> jax.Array:
    problem = tiling.problem

    def body(member: Member, data: Buffer, filter: Buffer, out: Buffer) -> None:
        rank = member.league_rank.astype(tiling.index_type)
        split, *tile = team.unravel(rank, (tiling.splits, *tiling.tiles))
        origin = [index * size for index, size in zip(tile, tiling.tile, strict=True)]
        ranges = list(map(_useful_taps, problem.axes, origin, tiling.tile, tiling.chunk_shape))
        pieces = [
            team.ceil_div(end - first, size)
            for (first, end), size in zip(ranges, tiling.piece, strict=True)
        ]

        def add_piece(index: Value, sums: Value) -> Value:
            first_tap, extent = [], []
            for (first, end), size, place in zip(
                ranges, tiling.piece, team.unravel(index, pieces), strict=True
            ):
                first_tap.append(first + place * size)
                # Loops over a fixed extent are cheaper, and those of one turn disappear.
                whole = isinstance(end, int) and end % size == 0
                left = size if whole else jnp.minimum(end - first_tap[-1], size).astype("int32")
                extent.append(left)
            member.barrier()  # The previous piece must be finished with.
            corner = stage_piece(member, tiling, data, filter, fill, origin, first_tap)
            return runs.add_piece(member, tiling, corner, extent, sums)

        first_piece = jnp.asarray(split, tiling.index_type)
        sums = member.loop(
            first_piece,
            math.prod(pieces),
            tiling.splits,
            add_piece,
            member.zeros(tiling.run, tiling.problem.sum_type),
        )
        runs.write_tile(member, tiling, sums, out, split * math.prod(problem.result_shape), origin)

    dtype = tiling.epilogue.stored_type
    (partial_sums,) = team.launch(
        body,
        tiling.policy,
        target,
        name="correlate_global",
        inputs={"data": data, "filter": filter},
        outputs={"out": jax.ShapeDtypeStruct((tiling.splits, *problem.result_shape), dtype)},
    )
    parts = partial_sums.reshape(tiling.splits, -1)
    return add_up(parts, tiling.epilogue, target).reshape(problem.result_shape)
