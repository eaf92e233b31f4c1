"""The tiled kernel, for a filter whose whole footprint fits in shared memory.

A team stages the filter and one tile of the data with its halo, each thread sums a run of outputs
in registers, and the team writes the tile.
"""

from typing import Any

import jax

from pallas_kernels import team
from pallas_kernels.filtering.direct import runs
from pallas_kernels.filtering.direct.staging import stage_piece
from pallas_kernels.filtering.direct.tiling import Tiling
from pallas_kernels.team import Buffer, Member


def correlate(
    tiling: Tiling, target: team.Target, data: jax.Array, filter: jax.Array, fill: Any
) -> jax.Array:
    problem = tiling.problem

    def body(member: Member, data: Buffer, filter: Buffer, out: Buffer) -> None:
        tile = team.unravel(member.league_rank.astype(tiling.index_type), tiling.tiles)
        origin = [index * size for index, size in zip(tile, tiling.tile, strict=True)]
        corner = stage_piece(member, tiling, data, filter, fill, origin, [0] * len(origin))
        sums = runs.add_piece(
            member, tiling, corner, tiling.piece, member.zeros(tiling.run, tiling.problem.sum_type)
        )
        runs.write_tile(member, tiling, sums, out, 0, origin)

    return team.launch(
        body,
        tiling.policy,
        target,
        name="correlate_tiled",
        inputs={"data": data, "filter": filter},
        outputs={"out": jax.ShapeDtypeStruct(problem.result_shape, problem.result_type)},
    )[0]
