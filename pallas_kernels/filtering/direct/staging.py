"""Moves boxes between global and shared memory. Boundaries are applied here, in the loads."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.boundaries import source_position
from pallas_kernels.filtering.direct.tiling import Shape, Tiling, sweep_of
from pallas_kernels.filtering.problem import Axis
from pallas_kernels.team import Buffer, Member, Value


def sweep(member: Member, box: Shape, visit: Callable[[list[Value], Value, Value], None]) -> None:
    """Calls visit(row, columns, in_box) until the team has covered the box, coalesced.

    `row` has a coordinate for each axis but the last; `columns` and its mask are vectors.
    """
    plan = sweep_of(box, member.team_size)
    threads = plan.row_threads
    first_row, place = team.divide(member.team_rank, threads)

    def visit_columns(first_column: Value, _: None) -> None:
        columns = first_column + place + threads * member.arange(plan.width, np.dtype(np.int32))
        in_box = columns < box[-1]
        member.loop(
            first_row,
            math.prod(box[:-1]),
            member.team_size // threads,
            lambda row, _: visit(team.unravel(row, box[:-1]), columns, in_box),
            None,
        )

    member.loop(0, box[-1], threads * plan.width, visit_columns, None)


def _stage(
    member: Member,
    source: Buffer,
    axes: Sequence[Axis],
    origin: Sequence[Value],
    box: Shape,
    target: Buffer,
    target_strides: Shape,
    fill: Any,
    index_type: np.dtype,
) -> None:
    source_strides = team.strides_of([axis.size for axis in axes])
    fills_zero = not any(np.asarray(fill, target.dtype).tobytes())

    def locate(axis: Axis, start: Value, step: Value) -> tuple[Value, Value]:
        position = start + jnp.asarray(step, index_type)
        position = source_position(position, axis.size, axis.low, axis.high, axis.boundary)
        return position, team.in_range(position, axis.size)

    def copy(row: list[Value], columns: Value, in_box: Value) -> None:
        source_columns, present = locate(axes[-1], origin[-1], columns)
        source_row = 0
        for axis, start, step, stride in zip(axes, origin, row, source_strides, strict=False):
            position, inside = locate(axis, start, step)
            source_row, present = source_row + position * stride, present & inside
        target_row = team.flat_index(row, target_strides[:-1])
        target_columns = columns * target_strides[-1]
        ends = (source, source_row, source_columns), (target, target_row, target_columns)
        filler = team.constant(fill, target.dtype)
        if source.dtype != target.dtype:  # A conversion has to pass through registers.
            values = member.load(source, source_row, in_box & present, offsets=source_columns)
            values = team.select(present, team.convert(values, target.dtype), filler)
            member.store(target, target_row, values, in_box, offsets=target_columns)
        elif fills_zero:
            member.start_copy(*ends, in_box, present)
        else:
            member.start_copy(*ends, in_box & present, jnp.bool_(True))
            member.store(target, target_row, filler, in_box & ~present, offsets=target_columns)

    sweep(member, box, copy)


def stage_piece(
    member: Member,
    tiling: Tiling,
    data: Buffer,
    filter: Buffer,
    fill: Any,
    first_output: Sequence[Value],
    first_tap: Sequence[Value],
) -> list[Value]:
    """Brings a piece of the filter and its footprint into shared memory, for the whole team.

    Returns the position in the data of the footprint's first corner.
    """
    axes = tiling.problem.axes
    places = list(zip(axes, first_output, first_tap, strict=True))
    corner = [0 if axis.shares_data else o + t - axis.low for axis, o, t in places]
    _stage(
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
    _stage(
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
