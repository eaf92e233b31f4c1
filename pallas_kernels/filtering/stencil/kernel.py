"""The stencil kernel: each thread sums a block of outputs straight from global memory.

It stages nothing, since most of a sparse stencil's halo is never read. What neighbouring threads
share, they get from L1.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.boundaries import locate
from pallas_kernels.filtering.problem import Axis
from pallas_kernels.filtering.stencil.tiling import Tiling
from pallas_kernels.team import Buffer, Member, Value


def _offsets(
    member: Member,
    tiling: Tiling,
    axes: Sequence[Axis],
    first: Sequence[Value],
    steps: np.ndarray,
    locate: Callable[[Axis, Value], tuple[Value, Value]],
) -> tuple[Value, Value]:
    """The flat indices of the elements at `steps` from `first`, and their mask."""
    offsets, masks = [], []
    strides = team.strides_of([axis.size for axis in axes])
    for axis, start, column, stride in zip(axes, first, steps.T, strides, strict=True):
        distinct, which = np.unique(column - axis.low, return_inverse=True)
        position, inside = locate(
            axis, start + member.constants(distinct.tolist(), tiling.index_type)
        )
        offsets.append(member.take(position * stride, which.tolist()))
        masks.append(member.take(inside, which.tolist()))
    return sum(offsets), functools.reduce(jnp.logical_and, masks)


def _within(axis: Axis, position: Value) -> tuple[Value, Value]:
    return position, position < axis.size


def correlate(
    tiling: Tiling, target: team.Target, data: jax.Array, weights: jax.Array, fill: Any
) -> jax.Array:
    """There is a weight for each of the tiling's taps."""
    problem, rank, count = tiling.problem, len(tiling.block), len(tiling.taps)
    dtype = problem.sum_type

    def body(
        member: Member, data: Buffer, weights: Buffer, out: Buffer, table: Buffer | None = None
    ) -> None:
        tile = team.unravel(member.league_rank.astype(tiling.index_type), tiling.tiles)
        thread = team.unravel(member.team_rank.astype(tiling.index_type), tiling.threads)
        spacing = [*tiling.block[:-1], 1]
        first = [
            t * size + i * n
            for t, size, i, n in zip(tile, tiling.tile, thread, spacing, strict=True)
        ]

        def add_taps(tap: Value, corner: Sequence[Value], places: np.ndarray, sums: Value) -> Value:
            elements, terms = tiling.reads(places)
            own = team.convert(member.load(weights, tap, offsets=range(len(places))), dtype)
            offsets, inside = _offsets(member, tiling, problem.axes, corner, elements, locate)
            values = team.convert(member.load(data, 0, inside, offsets=offsets), dtype)
            if fill:
                values = team.select(inside, values, team.constant(fill, dtype))
            return member.add_products(sums, values, own, terms)

        def add_tap_from(table: Buffer, tap: Value, sums: Value) -> Value:
            place = member.unstack(member.load(table, tap * rank, offsets=range(rank)))
            corner = [start + step for start, step in zip(first, place, strict=True)]
            return add_taps(tap, corner, np.zeros((1, rank), int), sums)

        sums = member.zeros(len(tiling.steps), dtype)
        if table is None:
            tap = 0
            for places in tiling.groups:
                sums, tap = add_taps(tap, first, places, sums), tap + len(places)
                member.schedule_fence(sums)
        else:
            sums = member.loop(0, count, 1, functools.partial(add_tap_from, table), sums)
        outputs = [Axis(n, 1, n) for n in problem.result_shape]
        offsets, inside = _offsets(member, tiling, outputs, first, tiling.steps, _within)
        values = team.convert(tiling.epilogue.finish(member, sums), out.dtype)
        member.store(out, 0, values, inside, offsets=offsets)

    inputs = {"data": data, "weights": weights}
    if not tiling.unrolled:
        inputs["table"] = jnp.asarray(tiling.places, tiling.index_type)
    return team.launch(
        body,
        tiling.policy,
        target,
        name="correlate_stencil",
        inputs=inputs,
        outputs={"out": jax.ShapeDtypeStruct(problem.result_shape, problem.result_type)},
    )[0]
