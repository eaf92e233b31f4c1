"""The stencil kernel: each thread sums a block of outputs straight from global memory.

It stages nothing, since most of a sparse stencil's halo is never read. What neighbouring threads
share, they get from L1.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.boundaries import locate
from pallas_kernels.filtering.stencil.tiling import UNMIRRORED, Shape, Tiling
from pallas_kernels.team import Buffer, Member, Value

Locate = Callable[[int, Value], tuple[Value, Value]]  # From an axis's number and positions on it.


@dataclasses.dataclass(frozen=True)
class _Block:
    """A thread's outputs, and what it sums them from."""

    member: Member
    tiling: Tiling
    data: Buffer
    weights: Buffer
    fill: Any
    first: Sequence[Value]

    def offsets(self, shape: Shape, steps: np.ndarray, locate: Locate) -> tuple[Value, Value]:
        """The flat indices in an array for the elements at `steps` from `first`, and their mask."""
        member, offsets, masks = self.member, [], []
        for a, stride in enumerate(team.strides_of(shape)):
            distinct, which = np.unique(steps[:, a], return_inverse=True)
            ahead = member.constants(distinct.tolist(), self.tiling.index_type)
            position, inside = locate(a, self.first[a] + ahead)
            offsets.append(member.take(position * stride, which.tolist()))
            masks.append(member.take(inside, which.tolist()))
        return sum(offsets), functools.reduce(jnp.logical_and, masks)

    def add(
        self, tap: Value, offsets: Value, inside: Value, terms: np.ndarray, sums: Value
    ) -> Value:
        """Adds the products of those elements with the weights from `tap` on."""
        member, dtype = self.member, self.tiling.problem.sum_type
        weights = member.load(self.weights, tap, offsets=range(terms[:, 2].max() + 1))
        values = team.convert(member.load(self.data, 0, inside, offsets=offsets), dtype)
        if self.fill:
            values = team.select(inside, values, team.constant(self.fill, dtype))
        return member.add_products(sums, values, team.convert(weights, dtype), terms)

    def add_taps(
        self, tap: Value, corner: Sequence[Value], places: np.ndarray, sums: Value
    ) -> Value:
        """For the taps at `places` from a corner of the box."""
        axes, (elements, terms) = self.tiling.data_axes, self.tiling.reads(places)
        located = self.offsets(
            self.tiling.problem.data_shape,
            elements,
            lambda a, position: locate(axes[a], position + (corner[a] - axes[a].low)),
        )
        return self.add(tap, *located, terms, sums)

    def add_listed_tap(self, places: Buffer, tap: Value, sums: Value) -> Value:
        rank = len(self.first)
        place = self.member.unstack(self.member.load(places, tap * rank, offsets=range(rank)))
        return self.add_taps(tap, place, np.zeros((1, rank), int), sums)

    def add_folded_term(self, rows: Buffer, row: Value, sums: Value) -> Value:
        member, tiling, rank = self.member, self.tiling, len(self.first)
        columns = range(1 + 2 * rank)
        tap, *entries = member.unstack(member.load(rows, row * len(columns), offsets=columns))

        def from_margin(a: int, output: Value) -> tuple[Value, Value]:
            axis, place, mirror = tiling.data_axes[a], entries[a], entries[rank + a]
            position = jnp.where(mirror == UNMIRRORED, output, mirror - output)
            source, inside = locate(axis, position + (place - axis.low))
            in_margin = (position < 0) | (position >= axis.size)
            return source, inside & ((mirror == UNMIRRORED) | in_margin)

        elements, terms = tiling.reads(np.zeros((1, rank), int))
        offsets, inside = self.offsets(tiling.problem.data_shape, elements, from_margin)
        add = functools.partial(self.add, tap, offsets, inside, terms)
        return member.when(member.fold(inside, jnp.logical_or), add, sums)

    def is_near_a_fold(self) -> Value:
        tiling, ends = self.tiling, []
        for axis, first, span in zip(
            tiling.problem.axes, self.first, tiling.steps[-1].tolist(), strict=True
        ):
            if tiling.is_folded(axis):
                ends += [first <= axis.high, first + span >= axis.size - 1 - axis.low]
        return functools.reduce(jnp.logical_or, ends)


def correlate(
    tiling: Tiling, target: team.Target, data: jax.Array, weights: jax.Array, fill: Any
) -> jax.Array:
    """There is a weight for each of the tiling's taps."""
    problem, shape = tiling.problem, tiling.problem.result_shape

    def body(member: Member, data: Buffer, weights: Buffer, out: Buffer, **tables: Buffer) -> None:
        tile = team.unravel(member.league_rank.astype(tiling.index_type), tiling.tiles)
        thread = team.unravel(member.team_rank.astype(tiling.index_type), tiling.threads)
        sizes = zip(tile, tiling.tile, thread, [*tiling.block[:-1], 1], strict=True)
        first = [jnp.asarray(t * size + i * n, tiling.index_type) for t, size, i, n in sizes]
        block = _Block(member, tiling, data, weights, fill, first)

        sums = member.zeros(len(tiling.steps), problem.sum_type)
        if "places" in tables:
            add_tap = functools.partial(block.add_listed_tap, tables["places"])
            sums = member.loop(0, len(tiling.taps), 1, add_tap, sums)
        else:
            tap = 0
            for places in tiling.groups:
                sums, tap = block.add_taps(tap, [0] * len(first), places, sums), tap + len(places)
                member.schedule_fence(sums)  # Or all the loads come first, and registers spill.
        if "folds" in tables:
            rows = block.is_near_a_fold().astype(np.int32) * len(tiling.folded_terms)
            sums = member.loop(
                0, rows, 1, functools.partial(block.add_folded_term, tables["folds"]), sums
            )

        offsets, inside = block.offsets(shape, tiling.steps, lambda a, i: (i, i < shape[a]))
        values = team.convert(tiling.epilogue.finish(member, sums), out.dtype)
        member.store(out, 0, values, inside, offsets=offsets)

    inputs = {"data": data, "weights": weights}
    if not tiling.unrolled:
        inputs["places"] = jnp.asarray(tiling.places, tiling.index_type)
    if len(tiling.folded_terms):
        inputs["folds"] = jnp.asarray(tiling.folded_terms, tiling.index_type)
    return team.launch(
        body,
        tiling.policy,
        target,
        name="correlate_stencil",
        inputs=inputs,
        outputs={"out": jax.ShapeDtypeStruct(shape, problem.result_type)},
    )[0]
