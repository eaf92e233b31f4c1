"""Copies the data that a team will read into shared memory, padding and boundaries included."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.convolution.general.boxes import Array, Span, data_span
from pallas_kernels.convolution.general.problem import GROUPS, INPUTS
from pallas_kernels.convolution.general.tiling import DirectTiling
from pallas_kernels.team import Member, Value


def stage(member: Member, tiling: DirectTiling, data: Array, corner: Sequence[Value]) -> Array:
    """Returns the footprint whose first element is at `corner` in the data."""
    problem, box = tiling.problem, tiling.footprint
    staged = Array(member, member.scratch["footprint"], tiling.staged_data, tiling.index_type)
    # A thread copies 16 bytes at a time, along whichever channels are innermost.
    inner = len(box) + (INPUTS if box[INPUTS] > 1 else GROUPS)
    channels = math.gcd(box[inner], problem.axes[inner].size)
    width = team.access_width(channels, data.buffer.dtype.itemsize)
    pieces = [size // width if a == inner else size for a, size in enumerate(box)]
    order = staged.operand.order

    def copy(piece: Value) -> None:
        places = dict(zip(order, team.unravel(piece, [pieces[a] for a in order]), strict=True))
        sources, targets, wanted = [], [], None
        for a, axis in enumerate(problem.axes):
            start, offsets = (places[a] * width, range(width)) if a == inner else (places[a], [0])
            targets.append(Span(start, tuple(offsets)))
            if a == inner:  # One check, since channels come in whole pieces.
                wanted = jnp.less(corner[a] + start, axis.size)
                sources.append(Span(corner[a] + start, tuple(offsets)))
            else:
                sources.append(data_span(axis, corner[a] + start, (0,), -1, axis.size))
        staged.write(targets, data.read(sources, problem.sum_type, wanted))

    member.team_range(math.prod(pieces), copy, tiling.index_type)
    member.barrier()
    return staged
