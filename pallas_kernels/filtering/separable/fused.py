"""The fused kernel: it filters along two or three axes in one trip through memory.

A team stages a slab of planes with their halos, and filters it along each axis of the plane, from
shared memory to shared memory. Along the stream axis, each thread keeps the latest values of its
columns in registers, so no plane is staged or filtered twice. The next slab arrives meanwhile.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.boundaries import locate
from pallas_kernels.filtering.separable.tiling import Tiling
from pallas_kernels.team import Buffer, Member, Value


def _slide(member: Member, tiling: Tiling, axis: int, window: Value, lines: int = 1) -> Value:
    """The valid correlation of an axis's filter with each of the interleaved lines in `window`."""
    taps, width = tiling.problem.axes[axis].taps, tiling.weights_per_load
    first = tiling.problem.filtered.index(axis) * tiling.filter_pitch
    offsets = range(team.round_up(taps, width))
    weights = member.load(member.scratch["filters"], first, offsets=offsets, width=width)
    count = len(window) - (taps - 1) * lines
    terms = np.array([(i, i + tap * lines, tap) for tap in range(taps) for i in range(count)])
    sums = member.zeros(count, tiling.problem.sum_type)
    if not tiling.problem.skips_zeros:
        return member.add_products(sums, window, weights, terms)
    for tap, weight in enumerate(member.unstack(weights)[:taps]):
        added = team.multiply_add(member.slice(window, tap * lines, count), weight, sums)
        sums = team.select(weight != 0, added, sums)
    return sums


def _places(member: Member, count: int, shape: Sequence[int]) -> tuple[Value, list[Value]]:
    """This thread's share of a plane: a vector of flat indices, and their coordinates."""
    indices = member.team_rank + member.team_size * member.arange(count, np.dtype(np.int32))
    return indices, [c + 0 * indices for c in team.unravel(indices, shape)]


def _pairs(member: Member, of_planes: Value, in_plane: Value) -> tuple[Value, Value]:
    """Both vectors, repeated so that there is an element for each place in each plane."""
    planes, places = np.indices((len(of_planes), len(in_plane))).reshape(2, -1).tolist()
    return member.take(of_planes, planes), member.take(in_plane, places)


def _stager(
    member: Member, tiling: Tiling, data: Buffer, origin: Sequence[Value]
) -> Callable[[Value, Value], None]:
    """Makes stage(first, wanted), which starts to copy the slab at the tile's plane `first`."""
    problem, box, target = tiling.problem, tiling.boxes[0], member.scratch["box 0"]
    indices, place = _places(member, tiling.staged, box.padded_plane)
    in_box = (indices < math.prod(box.padded_plane)) & (place[-1] < box.shape[-1])
    in_plane, present = 0, in_box
    for axis, start, step, stride in zip(
        problem.axes[1:], origin[1:], place, problem.data_strides[1:], strict=True
    ):
        position, inside = locate(axis, start + step - axis.low)
        in_plane, present = in_plane + position * stride, present & inside
    targets = [
        plane * box.strides[0] + turn * member.team_size
        for plane, turn in np.ndindex(tiling.slab, tiling.staged)
    ]

    def stage(first: Value, wanted: Value) -> None:
        planes = origin[0] + first + member.arange(tiling.slab, problem.index_type)
        planes, inside = locate(problem.axes[0], planes - problem.axes[0].low)
        sources = jnp.add(*_pairs(member, planes * problem.data_strides[0], in_plane))
        has_value = jnp.logical_and(*_pairs(member, inside, present))
        mask = _pairs(member, inside, in_box & wanted)[1]
        if data.dtype == target.dtype:
            ends = (data, 0, sources), (target, member.team_rank, targets)
            member.start_copy(*ends, mask, has_value)
        else:  # A conversion has to pass through registers.
            values = member.load_as(target.dtype, data, 0, mask & has_value, offsets=sources)
            member.store(target, member.team_rank, values, mask, offsets=targets)

    return stage


def _filter_slab(member: Member, tiling: Tiling, index: int) -> None:
    """Runs one pass, from its box to the next."""
    along, run = tiling.passes[index].axis, tiling.passes[index].run

    def line(box: int, start: Sequence[Value], length: int) -> tuple[Buffer, Value, range]:
        strides = tiling.boxes[box].strides
        offsets = range(0, length * strides[along], strides[along])
        return member.scratch[f"box {box}"], team.flat_index(start, strides), offsets

    def do(job: Value) -> None:
        start = tiling.passes[index].start_of(job)
        source, first, offsets = line(index, start, run + tiling.problem.axes[along].taps - 1)
        sums = _slide(member, tiling, along, member.load(source, first, offsets=offsets))
        target, first, offsets = line(index + 1, start, run)
        member.store(target, first, sums, offsets=offsets)

    member.team_range(tiling.passes[index].jobs, do)


def _streamer(
    member: Member, tiling: Tiling, out: Buffer, origin: Sequence[Value], span: Value
) -> Callable[[Value, Value], Value]:
    """Makes finish(first, history), which writes the outputs that end in the slab at `first`."""
    problem, box = tiling.problem, tiling.boxes[-1]
    filtered, halo = member.scratch[f"box {len(tiling.passes)}"], problem.axes[0].taps - 1
    indices, place = _places(member, tiling.columns, tiling.tile[1:])
    in_tile = indices < math.prod(tiling.tile[1:])
    in_box = jnp.where(in_tile, team.flat_index(place, box.strides[1:]), 0)
    position = [start + step for start, step in zip(origin[1:], place, strict=True)]
    in_plane, is_output = team.flat_index(position, problem.result_strides[1:]), in_tile
    for coordinate, axis in zip(position, problem.axes[1:], strict=True):
        is_output &= coordinate < axis.outputs

    def finish(first: Value, history: Value) -> Value:
        planes = member.arange(tiling.slab, np.dtype(np.int32))
        sources = jnp.add(*_pairs(member, planes * box.strides[0], in_box))
        window = member.concatenate(history, member.load(filtered, 0, offsets=sources))
        sums = _slide(member, tiling, 0, window, tiling.columns)
        planes = first + planes - halo
        targets = _pairs(member, (origin[0] + planes) * problem.result_strides[0], in_plane)
        mask = jnp.logical_and(*_pairs(member, (planes >= 0) & (planes < span), is_output))
        values = tiling.epilogue.finish(member, sums)
        member.store_converted(out, 0, values, mask, offsets=jnp.add(*targets))
        return member.slice(window, len(sums), len(history))

    return finish


def correlate(
    tiling: Tiling, target: team.Target, data: jax.Array, filters: Sequence[jax.Array]
) -> jax.Array:
    """`filters` are (samples, taps), in the order of their axes. The result is flat."""
    problem = tiling.problem
    halo = problem.axes[0].taps - 1

    def body(member: Member, data: Buffer, table: Buffer, out: Buffer) -> None:
        tile = team.unravel(member.league_rank.astype(problem.index_type), tiling.tiles)
        origin = [
            jnp.asarray(index * size, problem.index_type)
            for index, size in zip(tile, tiling.tile, strict=True)
        ]
        span = jnp.minimum(tiling.tile[0], problem.axes[0].outputs - origin[0])
        stage = _stager(member, tiling, data, origin)
        finish = _streamer(member, tiling, out, origin, span)
        stage(0, True)

        shared = member.scratch["filters"]
        row = team.flat_index(origin, problem.sample_strides) * shared.size
        member.team_range(
            shared.size, lambda i: member.store(shared, i, member.load(table, row + i))
        )

        def take_slab(first: Value, history: Value) -> Value:
            member.finish_copies()
            member.barrier()
            for index in range(len(tiling.passes)):
                _filter_slab(member, tiling, index)
                member.barrier()
                if index == 0:  # The first box is free again.
                    stage(first + tiling.slab, first + tiling.slab < span + halo)
            return finish(first, history)

        history = member.zeros(halo * tiling.columns, tiling.problem.sum_type)
        member.loop(0, span + halo, tiling.slab, take_slab, history)

    padded = [jnp.pad(f, [(0, 0), (0, tiling.filter_pitch - f.shape[1])]) for f in filters]
    return team.launch(
        body,
        tiling.policy,
        target,
        name="correlate_fused",
        inputs={"data": data, "table": jnp.hstack(padded, dtype=problem.sum_type)},
        outputs={"out": jax.ShapeDtypeStruct((problem.outputs,), problem.result_type)},
    )[0]
