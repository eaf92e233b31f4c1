"""A thread's run of outputs: summed in registers from shared memory, then written out."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.filtering.direct.tiling import Tiling
from pallas_kernels.filtering.problem import ABSENT
from pallas_kernels.filtering.staging import sweep
from pallas_kernels.team import Buffer, Member, Value


def _place(member: Member, tiling: Tiling) -> tuple[list[Value], list[Value]]:
    # Spare threads shadow the last working one, and write nothing.
    return tiling.place_of(jnp.minimum(member.team_rank, tiling.working_threads - 1))


def _is_nonzero(x: Value) -> Value:
    return functools.reduce(jnp.logical_or, (part != 0 for part in jax.tree.leaves(x)))


def add_piece(
    member: Member, tiling: Tiling, corner: Sequence[Value], extent: Sequence[Value], sums: Value
) -> Value:
    """Adds this thread's share of the staged taps, which number `extent` along each axis.

    Along the run's axis that must be whole chunks, or reach the filter's end. A tap is never
    padded with zero, which would carry a NaN to outputs whose window doesn't hold it.
    """
    axes = tiling.problem.axes
    gaps = [a for a, axis in enumerate(axes) if axis.extended and axis.boundary == ABSENT]
    add = functools.partial(_add_taps, member, tiling, corner, extent)
    if not gaps:
        return add([], sums)
    # A test of each product takes as long as the product, and only a footprint at an end needs it.
    at_an_end = jnp.zeros_like(member.team_rank, bool)
    for a in gaps:
        at_an_end |= (corner[a] < 0) | (corner[a] > axes[a].size - tiling.footprint[a])
    # Loops of one turn or none, since `when` can't carry sums that are still a constant zero.
    turns = at_an_end.astype("int32")
    sums = member.loop(0, turns, 1, lambda _, sums: add(gaps, sums), sums)
    return member.loop(0, 1 - turns, 1, lambda _, sums: add([], sums), sums)


def _add_taps(
    member: Member,
    tiling: Tiling,
    corner: Sequence[Value],
    extent: Sequence[Value],
    gaps: Sequence[int],
    sums: Value,
) -> Value:
    """Leaves out what lies past the data's ends along the axes in `gaps`."""
    outputs, tap_place = _place(member, tiling)
    run, chunk, run_axis = tiling.run, tiling.chunk, tiling.run_axis
    data_step = team.strides_of(tiling.padded_footprint)[run_axis]
    filter_step = tiling.piece_strides[run_axis]
    width, sparse = tiling.weights_per_load, tiling.problem.sparse

    def inside(axis: int, first_tap: Value, size: int) -> Value:
        steps = member.arange(size, tiling.index_type) * (axis == run_axis)
        start = corner[axis] + outputs[axis] + first_tap
        return team.in_range(start + steps, tiling.problem.axes[axis].size)

    def add_chunk(count: int, first_tap: list[Value], sums: Value) -> Value:
        data_index, filter_index = tiling.scratch_indices(outputs, first_tap)
        data_offsets = range(0, (run + count - 1) * data_step, data_step)
        filter_offsets = range(0, team.round_up(count, width) * filter_step, filter_step)
        window = member.load(member.scratch["footprint"], data_index, offsets=data_offsets)
        weights = member.load(
            member.scratch["piece"], filter_index, offsets=filter_offsets, width=width
        )
        masks = [inside(a, first_tap[a], len(data_offsets)) for a in gaps]
        masks += [_is_nonzero(window)] if sparse == "data" else []
        present = functools.reduce(jnp.logical_and, masks) if masks else None
        for shift, weight in enumerate(member.unstack(weights)[:count]):
            added = team.multiply_add(member.slice(window, shift, run), weight, sums)
            if present is not None:
                added = team.select(member.slice(present, shift, run), added, sums)
            sums = team.select(_is_nonzero(weight), added, sums) if sparse == "filter" else added
            if tiling.fences_taps:
                member.schedule_fence(sums)
        return sums

    def add_chunks(count: int, first_tap: list[Value], sums: Value) -> Value:
        """Loops over this thread's taps on each axis that `first_tap` leaves as None."""
        axis = next((a for a, tap in enumerate(first_tap) if tap is None), None)
        if axis is None:
            return add_chunk(count, first_tap, sums)

        def at(tap: Value, sums: Value) -> Value:
            return add_chunks(count, [*first_tap[:axis], tap, *first_tap[axis + 1 :]], sums)

        length = tiling.chunk_shape[axis]
        start, step = tap_place[axis] * length, tiling.tap_threads[axis] * length
        return member.loop(start, extent[axis] - (length - 1), step, at, sums)

    sums = add_chunks(chunk, [None] * len(extent), sums)
    if tail := tiling.problem.axes[run_axis].taps % chunk:
        whole_chunks, rest = team.divide(extent[run_axis], chunk)
        owner = team.divide(whole_chunks, tiling.tap_threads[run_axis])[1]
        first_tap = [whole_chunks * chunk if a == run_axis else None for a in range(len(extent))]
        add_tail = functools.partial(add_chunks, tail, first_tap)
        sums = member.when((rest > 0) & (tap_place[run_axis] == owner), add_tail, sums)
    return sums


def write_tile(
    member: Member, tiling: Tiling, sums: Value, out: Buffer, start: Value, origin: Sequence[Value]
) -> None:
    """Writes the team's sums to the tile at `origin` of the result that starts at out[start]."""
    outputs, tap_place = _place(member, tiling)
    working = member.team_rank < tiling.working_threads
    shape, run_axis = tiling.problem.result_shape, tiling.run_axis
    strides = team.strides_of(shape)

    def locate(place: Sequence[Value], axis: int, steps: Value) -> tuple[Value, Value]:
        """The index of a place in the tile, and which of its steps along `axis` are outputs."""
        position = [
            o + jnp.asarray(p, tiling.index_type) for o, p in zip(origin, place, strict=True)
        ]
        inside = steps < shape[axis] - position[axis]
        for coordinate, size in zip(position, shape, strict=True):
            inside &= coordinate < size
        return start + team.flat_index(position, strides), inside

    def rounded(sums: Value) -> Value:
        return team.convert(tiling.epilogue.finish_unless_split(member, sums), out.dtype)

    if tiling.stores_directly:
        index, inside = locate(outputs, run_axis, member.arange(tiling.run, tiling.index_type))
        offsets = range(0, tiling.run * strides[run_axis], strides[run_axis])
        member.store(out, index, rounded(sums), working & inside, offsets=offsets)
        return

    # Each tap thread leaves a layer of partial sums; the team adds the layers row by row.
    layers, layer_size = member.scratch["footprint"], math.prod(tiling.tile)
    tile_strides = team.strides_of(tiling.tile)
    layer = team.flat_index(tap_place, team.strides_of(tiling.tap_threads))
    offsets = range(0, tiling.run * tile_strides[run_axis], tile_strides[run_axis])
    member.barrier()
    index = layer * layer_size + team.flat_index(outputs, tile_strides)
    member.store(layers, index, sums, working, offsets=offsets)
    member.barrier()

    def write_row(row: list[Value], columns: Value, in_tile: Value) -> None:
        def read(layer: Value) -> Value:
            index = layer * layer_size + team.flat_index(row, tile_strides[:-1])
            return member.load(layers, index, in_tile, offsets=columns)

        count = math.prod(tiling.tap_threads)
        total = member.loop(1, count, 1, lambda layer, total: total + read(layer), read(0))
        index, inside = locate([*row, 0], -1, columns)
        member.store(out, index, rounded(total), in_tile & inside, offsets=columns)

    sweep(member, tiling.tile, write_row)
