"""The forward pass, and the gradient in the data, as a product of weights and shifted data.

One team stays on each SM and works through the tiles. One of its warps loads boxes of data and
another loads weights, each into a ring. Two warpgroups multiply: the rows of their sums are output
channels and the columns are rows of the box, so a tap only moves the start of an operand. Columns
that fall in the halo are computed and dropped. The sums leave through shared memory.
With an activation the warpgroups may alternate, so that one multiplies while the other applies it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels import team
from pallas_kernels.activation import Activation
from pallas_kernels.convolution.tensor_core.problem import SUM_ROWS, SUM_TYPE, WARP_ROWS
from pallas_kernels.convolution.tensor_core.tiling import ForwardTiling, consecutive_runs
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.team import (
    ROW_BYTES,
    WARPGROUP_WARPS,
    Buffer,
    HopperMember,
    Matrix,
    Ring,
    Value,
)

GROUP_BYTES = SUM_ROWS * ROW_BYTES  # One warpgroup's weights at a tap.
PIECE = 32  # The sums that a thread finishes at a time.
ZERO = np.int32(0)  # Gives a loop's state its type.


@dataclasses.dataclass(frozen=True)
class _Team:
    tiling: ForwardTiling
    member: HopperMember
    data: Ring
    weights: Ring
    epilogue: Epilogue

    def _for_each_tile(
        self, body: Callable[..., Any], state: Any, only_first: bool = False
    ) -> None:
        """state = body(corner, first channel, phase of the result, state)."""
        tiling, member = self.tiling, self.member

        def visit(number: Value, state: Any) -> Any:
            tile, channels = team.unravel(
                number, (math.prod(tiling.tile_counts), tiling.channel_tiles)
            )
            place = tiling.corner(tile), channels * (SUM_ROWS * tiling.channel_groups)
            phases = len(tiling.schedule.loads_by_phase)
            return member.loop(0, phases, 1, lambda phase, s: body(*place, phase, s), state)

        tiles = member.league_size if only_first else tiling.tiles
        member.loop(member.league_rank, tiles, member.league_size, visit, state)

    def _span(self, counts: Iterable[int], phase: Value) -> tuple[Value, Value]:
        """The start and the end of a phase's entries, in a list of all."""
        bounds = [0, *itertools.accumulate(counts)]
        return self.member.look_up(bounds[:-1], phase), self.member.look_up(bounds[1:], phase)

    def _taps(self, phase: Value) -> tuple[Value, Value]:
        phases = self.tiling.schedule.loads_by_phase.values()
        return self._span((sum(len(load.taps) for load in loads) for loads in phases), phase)

    def _for_each_chunk(
        self, span: tuple[Value, Value], body: Callable[..., None], turn: Value
    ) -> Value:
        """body(first input, entry, turn) for each entry of the span. Returns the next turn."""

        def visit(first: Value, turn: Value) -> Value:
            def step(entry: Value, turn: Value) -> Value:
                body(first, entry, turn)
                return turn + 1

            return self.member.loop(*span, 1, step, turn)

        depth = self.tiling.depth
        return self.member.loop(0, self.tiling.chunks * depth, depth, visit, turn)

    def load_data(self, data: Buffer) -> None:
        tiling, member, schedule = self.tiling, self.member, self.tiling.schedule
        source = member.open_source(data, schedule.data_views((*tiling.box, tiling.problem.row)))
        view_numbers = [schedule.data_phases.index(load.phase) for load in schedule.loads]
        offsets = list(zip(*(load.offset for load in schedule.loads), strict=True))

        def load_tile(corner: list[Value], _: Value, phase: Value, turn: Value) -> Value:
            def load(first: Value, number: Value, turn: Value) -> None:
                at = [c + member.look_up(o, number) for c, o in zip(corner, offsets, strict=True)]
                view = member.look_up(view_numbers, number)
                stage = self.data.fill(turn, tiling.box_bytes)
                member.load_box(source, view, [*at, first], *stage)

            loads = self._span(map(len, schedule.loads_by_phase.values()), phase)
            return self._for_each_chunk(loads, load, turn)

        self._for_each_tile(load_tile, ZERO)

    def load_weights(self, weights: Buffer) -> None:
        tiling, member, problem = self.tiling, self.member, self.tiling.problem
        taps = [tap.number for tap in tiling.schedule.taps]
        shape = problem.layer_outputs, problem.taps, problem.weights_row
        if problem.reverses_weights:
            taps = [problem.taps - 1 - tap for tap in taps]
            shape = problem.layer_inputs, problem.taps, problem.layer_outputs
        view = team.View(0, shape, team.strides_of(shape), (SUM_ROWS, 1, problem.row))
        source = member.open_source(weights, [view])

        def load_tile(_: list[Value], channel: Value, phase: Value, turn: Value) -> Value:
            def load(first: Value, number: Value, turn: Value) -> None:
                tap = member.look_up(taps, number)
                address, barrier = self.weights.fill(turn, tiling.weight_bytes)
                for group in range(tiling.channel_groups):
                    at = [channel + group * SUM_ROWS, tap, first]
                    at = at[::-1] if problem.reverses_weights else at
                    member.load_box(source, 0, at, address + group * GROUP_BYTES, barrier)

            return self._for_each_chunk(self._taps(phase), load, turn)

        self._for_each_tile(load_tile, ZERO, only_first=tiling.keeps_weights)

    def _change_places(self, only: Value = None) -> None:
        """If they alternate, one warpgroup now multiplies while the other finishes its sums."""
        tiling, member = self.tiling, self.member
        if tiling.alternates:
            meet = functools.partial(member.meet, 1 + tiling.warpgroups, tiling.warpgroups)
            meet() if only is None else member.when(only, lambda _: meet(), None)

    def _sum(
        self, warpgroup: Value, phase: Value, turns: tuple[Value, Value]
    ) -> tuple[Value, tuple[Value, Value]]:
        """A tile's sums, and the rings' next turns. A stage is released one product late."""
        tiling, member, problem = self.tiling, self.member, self.tiling.problem
        # Each tap's shift in bytes, which is whole rows, plus one if it is its box's last tap.
        table = [
            team.flat_index(tap.shift, tiling.pitches) + (tap is load.taps[-1])
            for load in tiling.schedule.loads
            for tap in load.taps
        ]
        own_weights = warpgroup * GROUP_BYTES if tiling.shares_data else 0
        own_data = 0 if tiling.shares_data else warpgroup * (tiling.tile[0] * tiling.pitches[0])
        depth = tiling.depth * problem.dtype.itemsize
        runs = consecutive_runs(tiling.depth) if problem.reverses_weights else ()
        first, end = self._taps(phase)

        def multiply(step: Value, state: tuple[Value, ...]) -> tuple[Value, ...]:
            sums, tap, ended_box, data_turn, weights_turn = state
            shift, ends_box = team.divide(member.look_up(table, tap), ROW_BYTES)
            data = Matrix(self.data.read(data_turn) + own_data + shift * ROW_BYTES, depth=depth)
            weights = Matrix(self.weights.read(weights_turn) + own_weights, runs, depth)
            sums = member.start_product(sums, weights, data, problem.dtype)
            member.finish_earlier_products()
            self.weights.release(weights_turn - 1, step > 0)
            self.data.release(data_turn - 1, ended_box > 0)
            tap = team.select(tap + 1 < end, tap + 1, ZERO + first)
            return sums, tap, ZERO + ends_box, data_turn + ends_box, weights_turn + 1

        steps, sums = (end - first) * tiling.chunks, member.zeros(tiling.columns // 2, SUM_TYPE)
        state = member.loop(0, steps, 1, multiply, (sums, ZERO + first, ZERO, *turns))
        self._change_places()
        sums, (data_turn, weights_turn) = member.finish_products(state[0]), state[-2:]
        self.weights.release(weights_turn - 1, steps > 0)
        self.data.release(data_turn - 1, steps > 0)
        return sums, (data_turn, weights_turn)

    def _bias(self, bias: Buffer, channel: Value) -> Value:
        """For each of this thread's sums."""
        member = self.member
        warp, lane = team.divide(member.team_rank & (team.WARPGROUP_SIZE - 1), team.WARP_SIZE)
        row = channel + WARP_ROWS * warp + (lane >> 2)
        rows = row + member.constants([0, 8], np.dtype(np.int32))
        pair = member.load_as(SUM_TYPE, bias, row, rows < bias.size, offsets=[0, 8])
        return member.take(pair, [i // 2 % 2 for i in range(self.tiling.columns // 2)])

    def _store(
        self,
        result: Buffer,
        write: Callable[[Value, Value], Value],
        state: Value,
        warp: Value,
        corner: list[Value],
        phase: Value,
    ) -> Value:
        """Has each warp do state = write(address, state), and copies those rows to the result.

        `corner` ends with the first channel. float32 takes two rounds, of two warps each.
        """
        tiling, member = self.tiling, self.member
        warpgroup, warp = team.divide(warp, WARPGROUP_WARPS)
        rows = member.address("results") + warpgroup * (tiling.columns * ROW_BYTES)
        width = ROW_BYTES // result.dtype.itemsize
        views = tiling.schedule.result_views((*tiling.line, width))
        lines = [size // part for size, part in zip(tiling.tile, tiling.line, strict=True)]
        for first in range(0, SUM_ROWS, width):

            def store_line(line: Value, _: None, first: int = first) -> None:
                place = team.unravel(line, lines)
                at = [c + p for c, p in zip(corner, [*place, first], strict=True)]
                address = rows + team.flat_index(place, tiling.pitches)
                member.store_box(result, views, phase, at, address)

            member.finish_stores()
            member.meet(1 + warpgroup, 1)
            if width == SUM_ROWS:
                state = write(rows, state)
            else:
                is_own = (WARP_ROWS * warp >= first) & (WARP_ROWS * warp < first + width)
                state = member.when(is_own, functools.partial(write, rows), state)
            member.publish_shared()
            member.meet(1 + warpgroup, 1)
            member.loop(warp, math.prod(lines), WARPGROUP_WARPS, store_line, None)
        return state

    def _write_first(self, biases: Value, address: Value, values: list[Value]) -> list[Value]:
        """Finishes the sums, which are values[0]. Writes the first results, and returns the rest.

        An activation goes piece by piece, so that a slope can take the register of its sum.
        """
        member, sums, pieces = self.member, values[0], []
        size = PIECE if self.epilogue.activation else len(sums)
        for start in range(0, len(sums), size):
            part = functools.partial(member.slice, start=start, size=min(size, len(sums) - start))
            own_biases = None if biases is None else part(biases)
            first, *rest = self.epilogue.results(member, part(sums), own_biases)
            at = address + 2 * start * ROW_BYTES
            member.store_transposed(first, at, self.epilogue.result_type)
            pieces.append(rest or [part(sums)])
        return [functools.reduce(member.concatenate, each) for each in zip(*pieces, strict=True)]

    def _write_later(self, address: Value, values: Value) -> Value:
        self.member.store_transposed(values, address, self.epilogue.result_type)
        return values

    def compute(self, warp: Value, results: Sequence[Buffer], bias: Buffer | None) -> None:
        tiling, warpgroup = self.tiling, team.divide(warp, WARPGROUP_WARPS)[0]

        def compute_tile(corner: list[Value], channel: Value, phase: Value, turns: Any) -> Any:
            if tiling.shares_data:
                channel += warpgroup * SUM_ROWS
            else:
                corner = [corner[0] + warpgroup * tiling.tile[0], *corner[1:]]
            biases = bias and self._bias(bias, channel)  # They arrive while the sums are made.
            sums, turns = self._sum(warpgroup, phase, turns)
            place, (first, *later) = (warp, [*corner, channel], phase), results
            write = functools.partial(self._write_first, biases)
            rest = self._store(first, write, [sums] * max(len(later), 1), *place)
            for result, values in zip(later, rest, strict=False):
                self._store(result, self._write_later, values, *place)
            self._change_places()
            return turns

        self._change_places(only=warpgroup == 1)
        self._for_each_tile(compute_tile, (ZERO, ZERO))
        self._change_places(only=warpgroup == 0)
        self.member.finish_stores()


def convolve(
    tiling: ForwardTiling,
    target: team.Target,
    data: jax.Array,
    weights: jax.Array,
    bias: jax.Array | None = None,
    activation: Activation | None = None,
) -> list[jax.Array]:
    """The weights are those of the layer before it was reversed, if the problem reverses them."""
    problem, epilogue = tiling.problem, tiling.epilogue.activated(activation)

    def body(
        member: HopperMember,
        data: Buffer,
        weights: Buffer,
        bias: Buffer | None = None,
        **results: Buffer,
    ) -> None:
        names = "data_ring", "weights_ring"
        resident = ["weights_ring"] if tiling.keeps_weights else []
        rings = team.open_rings(member, tiling.warpgroups, *names, resident=resident)
        this = _Team(tiling, member, rings[0], rings[1], epilogue)
        warp, loader = member.warp_rank(), tiling.warpgroups * WARPGROUP_WARPS
        member.when(warp == loader, lambda _: this.load_data(data), None)
        member.when(warp == loader + 1, lambda _: this.load_weights(weights), None)
        member.when(warp < loader, lambda _: this.compute(warp, [*results.values()], bias), None)

    inputs = {
        "data": problem.pad_data(data),
        "weights": weights if problem.reverses_weights else problem.pad_weights(weights),
    }
    result = jax.ShapeDtypeStruct(problem.result_shape, problem.result_type)
    results = team.launch(
        body,
        tiling.policy,
        target,
        name="conv_dense",
        inputs=inputs if bias is None else {**inputs, "bias": bias},
        outputs=dict.fromkeys(epilogue.result_names, result),
        tensor_cores=True,
    )
    return [each[..., : problem.layer_outputs] for each in results]
