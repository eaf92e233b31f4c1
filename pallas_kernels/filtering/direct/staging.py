"""Brings a piece of the filter, and the data that it reads, into shared memory."""

from collections.abc import Sequence
from typing import Any

from pallas_kernels import team
from pallas_kernels.filtering.direct.tiling import Tiling
from pallas_kernels.filtering.problem import Axis
from pallas_kernels.filtering.staging import stage
from pallas_kernels.team import Buffer, Member, Value


def stage_piece(
    member: Member,
    tiling: Tiling,
    data: Buffer,
    filter: Buffer,
    fill: Any,
    first_output: Sequence[Value],
    first_tap: Sequence[Value],
) -> list[Value]:
    """For the whole team. Returns the position in the data of the footprint's first corner."""
    axes = tiling.problem.axes
    places = list(zip(axes, first_output, first_tap, strict=True))
    corner = [0 if axis.shares_data else o + t - axis.low for axis, o, t in places]
    stage(
        member,
        source=data,
        axes=axes,
        origin=corner,
        box=tiling.footprint,
        target=member.scratch["footprint"],
        target_strides=team.strides_of(tiling.padded_footprint),
        fill=fill,
        index_type=tiling.index_type,
    )
    stage(
        member,
        source=filter,
        axes=[Axis(size, 1, size) for size in tiling.problem.filter_shape],
        origin=[o if axis.paired else t for axis, o, t in places],
        box=tiling.filter_box,
        target=member.scratch["piece"],
        target_strides=tiling.piece_strides,
        fill=0,
        index_type=tiling.index_type,
    )
    member.finish_copies()
    member.barrier()
    return corner
