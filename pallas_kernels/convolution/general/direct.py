"""The direct kernel, which takes any convolution and all three passes.

A thread keeps a tile of outputs in registers, and loops over the taps a chunk at a time. A turn
loads a box of data and a box of the filter, and adds every product between them that the tile has.
The data comes from shared memory (`tiled`) or from global memory (`global`). Where outputs are
few, as in a filter's gradient, several threads split the taps.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.activation import Activation
from pallas_kernels.convolution.general import footprint
from pallas_kernels.convolution.general.boxes import (
    Array,
    Span,
    bias_reader,
    data_span,
    result_span,
)
from pallas_kernels.convolution.general.cotangent import Cotangent
from pallas_kernels.convolution.general.terms import all_products
from pallas_kernels.convolution.general.tiling import Cut, DirectTiling, is_unrolled, tap_step
from pallas_kernels.convolution.problem import Axis
from pallas_kernels.convolution.slopes import Slopes, with_bias_added_up
from pallas_kernels.partial_sums import all_results
from pallas_kernels.team import Buffer, Member, Value


def _position(axis: Axis, output: Value, tap: Value) -> Value:
    """Where a tap meets the data, rounded down."""
    shift = team.ceil_div(max(axis.low, 0), axis.spread)  # Keeps the dividend from being negative.
    spread_out = output * axis.stride + tap * axis.dilation + (shift * axis.spread - axis.low)
    return team.divide(spread_out, axis.spread)[0] - shift


def _skips_padding(axis: Axis) -> bool:
    return axis.extended and not axis.repeats_data


def _tap_range(
    axis: Axis, cut: Cut, origin: Value, part: Value, visits_padding: Value
) -> tuple[Value, Value]:
    """This thread's taps: its part's, less those on gaps and most of those on padding."""
    step = tap_step(axis)
    length = team.round_up(team.ceil_div(axis.taps, cut.parts), cut.chunk * step)
    first: Value = part * length
    end: Value = axis.taps
    if cut.parts > 1:
        end = jnp.minimum(first + length, end)
    if _skips_padding(axis):
        before = axis.low - (origin + cut.outputs[-1]) * axis.stride
        before = team.ceil_div(jnp.maximum(before, 0), axis.dilation)
        if cut.chunk > 1:  # A chunk that began off their grid would run into the next part.
            before -= team.divide(before, cut.chunk * step)[1]
        through = (axis.size - 1) * axis.spread + 1 + axis.low - origin * axis.stride
        after = team.ceil_div(jnp.maximum(through, 0), axis.dilation)
        if visits_padding is not None:
            before, after = team.select(visits_padding, (0, axis.taps), (before, after))
        first, end = jnp.maximum(first, before), jnp.minimum(end, after)
    if axis.spread > 1:
        # Solves origin * stride + tap * dilation = low, modulo spread.
        common = axis.spread // step
        past = origin * axis.stride + first * axis.dilation + -axis.low % axis.spread
        past, unsolvable = team.divide(team.divide(past, axis.spread)[1], common)
        first += team.divide(past * (-pow(axis.dilation // common, -1, step) % step), step)[1]
        end = jnp.where(unsolvable == 0, end, 0)
    return first, end


def _over_taps(
    member: Member,
    tiling: DirectTiling,
    ranges: Sequence[tuple[Value, Value] | None],
    add_chunk: Callable[[list[tuple[Value, int]], Value], Value],
    sums: Value,
) -> Value:
    """Nests a loop for each axis with a range. A chunk is its first tap and count on each axis."""

    def from_axis(chunk: list[tuple[Value, int]], sums: Value) -> Value:
        a = len(chunk)
        if a == len(ranges):
            return add_chunk(chunk, sums)
        axis, cut, taps = tiling.problem.axes[a], tiling.cuts[a], ranges[a]
        if taps is None:
            return from_axis([*chunk, (0, cut.chunk)], sums)
        (first, end), step = taps, tap_step(axis)

        def in_chunks(count: int, state: tuple[Value, Value]) -> tuple[Value, Value]:
            stop = jnp.minimum(end, axis.taps - (count - 1) * step)
            return member.while_loop(
                lambda at: at[0] < stop,
                lambda at: (at[0] + count * step, from_axis([*chunk, (at[0], count)], at[1])),
                state,
            )

        # The opaque zero keeps the compiler from unrolling a loop whose turn is long already.
        state = in_chunks(cut.chunk, ((first + member.opaque(0)).astype(tiling.index_type), sums))
        if cut.chunk > 1 and (step > 1 or axis.taps % cut.chunk):
            state = in_chunks(1, state)
        return state[1]

    return from_axis([], sums)


def _data_span(
    tiling: DirectTiling, a: int, origin: Value, tap: Value, count: int, corner: Value
) -> Span:
    axis, cut = tiling.problem.axes[a], tiling.cuts[a]
    offsets = tiling.terms(a, count).data
    if tiling.placed(a):
        return Span(0, offsets)
    start = _position(axis, origin, tap)
    if tiling.staged:
        return Span(start - corner, offsets)
    is_trimmed = _skips_padding(axis) and not (is_unrolled(axis, cut) or tiling.problem.has_slopes)
    if cut.run == cut.chunk == 1 and is_trimmed:
        return Span(start, offsets)  # Its loop visits no padding.
    last = _position(axis, cut.last_origin(axis), axis.taps - 1 - (count - 1) * tap_step(axis))
    return data_span(axis, start, offsets, _position(axis, 0, 0), last)


def _find_thread(member: Member, tiling: DirectTiling) -> tuple[Value, Value, Value, Value]:
    """Whether this thread has work; its split; and on each axis, its tile and its block's first."""
    team_rank, threads = member.team_rank.astype(tiling.index_type), math.prod(tiling.block)
    block = member.league_rank.astype(tiling.index_type)
    if tiling.staged:
        thread, live = team_rank, team_rank < threads
    else:
        block, thread = team.divide(block * member.team_size + team_rank, threads)
        live = block < tiling.splits * math.prod(tiling.blocks)
    split, *blocks = team.unravel(block, (tiling.splits, *tiling.blocks))
    firsts = [index * size for index, size in zip(blocks, tiling.block, strict=True)]
    tiles = [a + b for a, b in zip(firsts, team.unravel(thread, tiling.block), strict=True)]
    for tile, count, size in zip(tiles, tiling.tiles, tiling.block, strict=True):
        if count % size:
            live &= tile < count
    return live, split, tiles, firsts


def convolve(
    tiling: DirectTiling,
    target: team.Target,
    operands: Mapping[str, jax.Array],
    activation: Activation | None = None,
    slopes: Slopes | None = None,
) -> list[jax.Array]:
    """The flat results, for `data`, `filter` and perhaps `bias`; and then what slopes add.

    With those the filter is a cotangent, and no axis is spread.
    """
    problem, cuts, epilogue = tiling.problem, tiling.cuts, tiling.epilogue.activated(activation)
    axes, dtype = problem.axes, problem.sum_type

    def body(member: Member, **buffers: Buffer) -> None:
        arrays = {
            name: Array(member, buffers[name], getattr(problem, name), tiling.index_type)
            for name in operands
        }
        filter = Cotangent.among(arrays["filter"], problem, buffers if slopes else {})
        live, split, tiles, first_tiles = _find_thread(member, tiling)
        origins = [jnp.asarray(o, tiling.index_type) for o in map(Cut.origin, cuts, tiles)]
        corner: list[Any] = [0] * len(axes)
        if tiling.staged:
            for a, (axis, cut, tile) in enumerate(zip(axes, cuts, first_tiles, strict=True)):
                corner[a] = _position(axis, team.divide(tile, cut.step)[0] * cut.outputs.stop, 0)
            arrays["data"] = footprint.stage(member, tiling, arrays["data"], corner)

        # Of the tiles that read the same cotangent, the first reads all of it, and keeps it.
        is_first = (origin == 0 for origin, a in zip(origins, axes, strict=True) if not a.paired)
        keeps = functools.reduce(operator.and_, is_first) if slopes else None

        def add_chunk(chunk: list[tuple[Value, int]], totals: Value) -> Value:
            tables, data_box, filter_box = [], [], []
            for a, (tap, count) in enumerate(chunk):
                tables.append(tiling.terms(a, count))
                data_box.append(_data_span(tiling, a, origins[a], tap, count, corner[a]))
                filter_box.append(Span(origins[a] if axes[a].paired else tap, tables[a].filter))
            weights = filter.read(filter_box, dtype)
            data = arrays["data"].read(data_box, dtype)
            sums = member.add_products(totals[0], data, weights, all_products(problem, tables))
            return sums, filter.keep(filter_box, weights, totals[1], keeps)

        def compute_tile(_: None) -> None:
            tile, ranges = [], []
            parts = team.unravel(split, tiling.parts)
            for axis, cut, origin, part in zip(axes, cuts, origins, parts, strict=True):
                tile.append(result_span(axis, origin, tuple(cut.outputs), cut.last_origin(axis)))
                unrolled = is_unrolled(axis, cut)
                ranges.append(None if unrolled else _tap_range(axis, cut, origin, part, keeps))
            read_bias = bias_reader(problem, arrays.get("bias"), tile)
            sums = epilogue.start(member, math.prod(cut.run for cut in cuts), read_bias, split)
            totals = sums, filter.no_bias_sums(tile)
            sums, bias_sums = _over_taps(member, tiling, ranges, add_chunk, totals)
            values = epilogue.results_unless_split(member, sums)
            for name, each in zip(epilogue.stored_names, values, strict=True):
                result = Array(member, buffers[name], problem.result, tiling.index_type)
                result.at(split * problem.result.size).write(tile, each)
            filter.write_bias_sums(tile, split, bias_sums, keeps)

        member.when(live, compute_tile, None)

    parts = jax.ShapeDtypeStruct((tiling.splits, problem.result.size), epilogue.stored_type)
    inputs, outputs = dict(operands), dict.fromkeys(epilogue.stored_names, parts)
    if slopes:
        inputs["slopes"] = slopes.values
        outputs |= slopes.outputs(tiling.splits, problem.channel_sums(problem.filter).size, dtype)
    name, count = "conv_tiled" if tiling.staged else "conv_global", len(epilogue.stored_names)
    stored = team.launch(body, tiling.policy, target, name=name, inputs=inputs, outputs=outputs)
    results = all_results(stored[:count], epilogue, target)
    return [*results, *with_bias_added_up(stored[count:], target)]
