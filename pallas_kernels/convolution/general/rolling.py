"""The rolling kernels, for depthwise layers and small groups whose filter fits in registers.

A thread has a few channels and a few columns, and walks down the rows. It reads each row of data
once, and keeps a window of the result's rows that this data touches. The forward kernel holds the
weights, and adds into that window. The gradient's kernel fills the window from the cotangent, and
adds into the weights. Neighbouring threads have neighbouring channels, so nothing needs shared
memory. Each turn starts the next one's loads before it multiplies.

In planar data, where each channel is a sample of its own, neighbouring threads have neighbouring
columns instead, and load along the rows.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.activation import Activation
from pallas_kernels.convolution.general.boxes import (
    Array,
    Span,
    bias_reader,
    data_span,
    result_span,
)
from pallas_kernels.convolution.general.cotangent import Cotangent
from pallas_kernels.convolution.general.terms import all_products, places_in_vector
from pallas_kernels.convolution.general.tiling import Cut, RollingTiling
from pallas_kernels.convolution.slopes import Slopes, with_bias_added_up
from pallas_kernels.partial_sums import add_up
from pallas_kernels.team import Buffer, Member, Value

Totals = tuple[Value, Value]  # A thread's sums for the filter, and perhaps for the bias.


@dataclasses.dataclass
class _Strip:
    """A thread's tile. Turn k finishes its rows from k * rows; those before 0 lead in."""

    tiling: RollingTiling
    tiles: Sequence[Value]

    def __post_init__(self) -> None:
        tiling = self.tiling
        origins = map(Cut.origin, tiling.cuts, self.tiles)
        self.origins = [jnp.asarray(origin, tiling.index_type) for origin in origins]
        axis, origin = tiling.problem.axes[tiling.walked], self.origins[tiling.walked]
        outputs, positions = tiling.advance
        self.length = jnp.minimum(axis.outputs - origin, tiling.cuts[tiling.walked].outputs.stop)
        self.turns = team.ceil_div(self.length, outputs)
        # The turns that read more than padding are first..end.
        first: Value = -tiling.lead_in
        self.end: Value = self.turns
        if not axis.repeats_data:
            offsets, start = tiling.tables[tiling.walked].data, self._start(tiling.walked)
            ahead = -(start + first * positions + offsets[-1])
            first = jnp.minimum(first + team.ceil_div(jnp.maximum(ahead, 0), positions), 0)
            left = axis.size - (start + first * positions + offsets[0])
            reading = first + team.ceil_div(jnp.maximum(left, 0), positions)
            if not tiling.problem.has_slopes:  # With those, every row must leave the window.
                self.end = jnp.minimum(reading, self.end)
        self.first = jnp.asarray(first, tiling.index_type)

    def _start(self, a: int, origin: Value = None) -> Value:
        axis = self.tiling.problem.axes[a]
        origin = self.origins[a] if origin is None else origin
        return team.divide(origin * axis.stride, axis.spread)[0]

    def read_data(self, data: Array, turn: Value) -> Value:
        tiling, spans = self.tiling, []
        for a, (axis, cut) in enumerate(zip(tiling.problem.axes, tiling.cuts, strict=True)):
            start, least, most = self._start(a), 0, self._start(a, cut.last_origin(axis))
            if a == tiling.walked:
                start, least, most = start + turn * tiling.advance[1], -(2**62), 2**62
            span = data_span(axis, start, tiling.tables[a].data, least, most)
            spans.append(span._replace(alignment=tiling.data_alignment(a)))
        return data.read(spans, tiling.problem.sum_type, turn < self.end)

    @property
    def first_row(self) -> Value:
        """Its index in the result."""
        walked = self.tiling.walked
        return self.origins[walked] * self.tiling.problem.result.strides[walked]

    def rows(self, turn: Value, rows: slice) -> list[Span]:
        """Part of a turn's window, from `first_row`. Only this strip's own rows are inside."""
        tiling, spans = self.tiling, []
        for a, (axis, cut) in enumerate(zip(tiling.problem.axes, tiling.cuts, strict=True)):
            offsets = tiling.tables[a].result
            if a == tiling.walked:
                spans.append(Span(turn * tiling.advance[0], offsets[rows], self.length))
            else:
                span = result_span(axis, self.origins[a], offsets, cut.last_origin(axis))
                spans.append(span._replace(alignment=tiling.result_alignment(a)))
        return spans


def _filter_box(tiling: RollingTiling, tiles: Sequence[Value]) -> list[Span]:
    along = zip(tiling.problem.axes, tiling.cuts, tiles, tiling.tables, strict=True)
    return [Span(cut.origin(t) if axis.paired else 0, ts.filter) for axis, cut, t, ts in along]


def _window_sizes(tiling: RollingTiling) -> tuple[int, int]:
    """The registers in the window, and in the rows that a turn finishes."""
    counts = [len(table.result) for table in tiling.tables]
    return math.prod(counts), math.prod(counts) // counts[tiling.walked] * tiling.rows


def _roll(member: Member, tiling: RollingTiling, window: Value, new_rows: Value) -> Value:
    size, leaving = _window_sizes(tiling)
    return member.slice(member.concatenate(window, new_rows), leaving, size)


def _add_own_products(
    result: Array, box: Sequence[Span], products: np.ndarray, sums: Value, row: Value, window: Value
) -> Value:
    """Skips the window's places outside the strip, whose zeros would spread the data's NaN."""
    member = result.member
    places = places_in_vector([len(span.offsets) for span in box], result.operand)
    groups: dict[tuple[tuple[int, int], ...], list[int]] = {}
    for at, place in np.ndenumerate(places):
        offsets = ((a, span, span.offsets[at[a]]) for a, span in enumerate(box))
        checks = tuple((a, o) for a, s, o in offsets if s.size is not None and o not in s.inside)
        groups.setdefault(checks, []).append(place)
    for checks, group in groups.items():
        terms = products[np.isin(products[:, 2], group)]
        if len(terms):
            inside = (team.in_range(box[a].start + offset, box[a].size) for a, offset in checks)
            add = functools.partial(member.add_products, a=row, b=window, terms=terms)
            sums = member.when(functools.reduce(operator.and_, inside), add, sums)
    return sums


def _may_hold_nan(member: Member, sums: Value) -> Value:
    total = sum(member.fold(part) for part in jax.tree.leaves(sums))
    return ~(total == total)


def _thread(member: Member, tiling: RollingTiling) -> Value:
    return member.league_rank.astype(tiling.index_type) * member.team_size + member.team_rank


def convolve(
    tiling: RollingTiling,
    target: team.Target,
    operands: Mapping[str, jax.Array],
    activation: Activation | None = None,
) -> list[jax.Array]:
    """The flat results, for `data`, `filter` and perhaps `bias`."""
    problem, dtype = tiling.problem, tiling.problem.sum_type
    epilogue = tiling.epilogue.activated(activation)
    products = all_products(problem, tiling.tables)
    size, finished = _window_sizes(tiling)

    def body(member: Member, **buffers: Buffer) -> None:
        arrays = {
            name: Array(member, buffers[name], getattr(problem, name), tiling.index_type)
            for name in operands
        }
        results = [
            Array(member, buffers[name], problem.result, tiling.index_type)
            for name in epilogue.result_names
        ]
        thread = _thread(member, tiling)

        def walk(_: None) -> None:
            strip = _Strip(tiling, team.unravel(thread, tiling.tiles))
            weights = arrays["filter"].read(_filter_box(tiling, strip.tiles), dtype)
            tile = [Span(o, t.result) for o, t in zip(strip.origins, tiling.tables, strict=True)]
            window = epilogue.start(member, size, bias_reader(problem, arrays.get("bias"), tile))
            new_rows = member.slice(window, 0, finished)

            def write(turn: Value, window: Value) -> Value:
                def finish(_: None) -> None:
                    values = epilogue.results(member, member.slice(window, 0, finished))
                    for result, each in zip(results, values, strict=True):
                        result.at(strip.first_row).write(strip.rows(turn, slice(tiling.rows)), each)

                # The rows that lead in are masked anyway, but an activation is worth a branch.
                member.when(turn >= 0, finish, None) if activation else finish(None)
                return window

            def add_row(turn: Value, state: tuple[Value, Value]) -> tuple[Value, Value]:
                window, data = state
                next_data = strip.read_data(arrays["data"], turn + 1)
                window = _roll(member, tiling, window, new_rows)
                return write(turn, member.add_products(window, data, weights, products)), next_data

            def flush(turn: Value, window: Value) -> Value:
                return write(turn, _roll(member, tiling, window, new_rows))

            data = strip.read_data(arrays["data"], strip.first)
            window, _ = member.loop(strip.first, strip.end, 1, add_row, (window, data))
            if problem.axes[tiling.walked].high > 0:
                member.loop(strip.end, strip.turns, 1, flush, window)

        member.when(thread < tiling.threads, walk, None)

    result = jax.ShapeDtypeStruct((problem.result.size,), problem.result.dtype)
    return team.launch(
        body,
        tiling.policy,
        target,
        name="conv_rolling",
        inputs=operands,
        outputs=dict.fromkeys(epilogue.result_names, result),
    )


def filter_gradient(
    tiling: RollingTiling,
    target: team.Target,
    data: jax.Array,
    cotangent: jax.Array,
    slopes: Slopes | None = None,
) -> list[jax.Array]:
    """The flat gradient, and what slopes add. `splits` threads take turns at a filter's strips."""
    problem, dtype, epilogue = tiling.problem, tiling.problem.sum_type, tiling.epilogue
    products = all_products(problem, tiling.tables)[:, ::-1]
    strips = [all // own for all, own in zip(tiling.tiles, tiling.filter_tiles, strict=True)]
    finished = _window_sizes(tiling)[1]

    def body(member: Member, **buffers: Buffer) -> None:
        data, result, filter = (
            Array(member, buffers[name], getattr(problem, name), tiling.index_type)
            for name in ("data", "result", "filter")
        )
        cotangent, thread = Cotangent.among(result, problem, buffers), _thread(member, tiling)
        if problem.is_planar:  # Neighbouring strips touch, and neighbouring filters' don't.
            *own, split = team.unravel(thread, (*tiling.filter_tiles, tiling.splits))
        else:
            split, *own = team.unravel(thread, (tiling.splits, *tiling.filter_tiles))
        filter_box = _filter_box(tiling, own)

        def add_strip(skips: bool, index: Value, totals: Totals) -> Totals:
            tiles = [a + b for a, b in zip(own, team.unravel(index, strips), strict=True)]
            strip = _Strip(tiling, tiles)
            rows = cotangent.at(strip.first_row)

            def add_row(turn: Value, state: tuple[Value, ...]) -> tuple[Value, ...]:
                sums, bias_sums, window, row = state
                next_row = strip.read_data(data, turn + 1)
                new_rows = rows.read(strip.rows(turn + 1, slice(-tiling.rows, None)), dtype)
                if skips:
                    box = strip.rows(turn, slice(None))
                    sums = _add_own_products(result, box, products, sums, row, window)
                else:
                    sums = member.add_products(sums, row, window, products)
                    leaving = (
                        strip.rows(turn, slice(tiling.rows)),
                        member.slice(window, 0, finished),
                    )
                    bias_sums = rows.keep(*leaving, bias_sums)
                return sums, bias_sums, _roll(member, tiling, window, new_rows), next_row

            window = rows.read(strip.rows(strip.first, slice(None)), dtype)
            state = *totals, window, strip.read_data(data, strip.first)
            return member.loop(strip.first, strip.end, 1, add_row, state)[:2]

        def add_strips(skips: bool, bias_sums: Value) -> Totals:
            sums = member.zeros(math.prod(len(table.filter) for table in tiling.tables), dtype)
            first, add = jnp.asarray(split, tiling.index_type), functools.partial(add_strip, skips)
            return member.loop(first, math.prod(strips), tiling.splits, add, (sums, bias_sums))

        def walk(_: None) -> None:
            sums, bias_sums = add_strips(False, cotangent.no_bias_sums(filter_box))
            if jnp.issubdtype(dtype, np.inexact):
                # Skipping takes up to a fifth longer, and can only change a sum that is NaN.
                again = _may_hold_nan(member, sums)
                sums = member.when(again, lambda _: add_strips(True, None)[0], sums)
            part, writes = split, None
            if tiling.warps_share_filters:
                add = functools.partial(jax.tree.map, operator.add)
                sums, bias_sums = team.collectives.join_in_warp(
                    member, (sums, bias_sums), add, team.WARP_SIZE
                )
                part, lane = team.divide(split, team.WARP_SIZE)
                writes = lane == 0
            values = epilogue.finish_unless_split(member, sums)
            filter.at(part * problem.filter.size).write(filter_box, values, writes)
            cotangent.write_bias_sums(filter_box, part, bias_sums, writes)

        member.when(thread < tiling.threads, walk, None)

    inputs = {"data": data, "result": cotangent}
    parts_shape = epilogue.splits, problem.filter.size
    outputs = {"filter": jax.ShapeDtypeStruct(parts_shape, epilogue.stored_type)}
    if slopes:
        inputs["slopes"] = slopes.values
        outputs |= slopes.outputs(epilogue.splits, problem.channel_sums(problem.result).size, dtype)
    parts, *others = team.launch(
        body, tiling.policy, target, name="conv_rolling_gradient", inputs=inputs, outputs=outputs
    )
    return [add_up(parts, epilogue, target), *with_bias_added_up(others, target)]
