"""The kernels that find which element each output took: the first that has the result's key."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.rank import codes, keys
from pallas_kernels.filtering.rank.by_network import ByNetwork
from pallas_kernels.filtering.rank.problem import box_of
from pallas_kernels.filtering.rank.taps import Walk
from pallas_kernels.filtering.rank.tile import Place, Tile
from pallas_kernels.filtering.rank.tiling import Tiling
from pallas_kernels.filtering.rank.words import Words
from pallas_kernels.team import Buffer, Member, Value

LOADED_BYTES = 400  # Of a thread's registers.

_INDEX, _PAIR = np.dtype(np.int32), np.dtype(np.int64)


def _store_codes(tile: Tile, array: Buffer, first: Place, chosen: Value) -> None:
    tile.store(array, first, tile.member.compute("convert_element_type", array.dtype, chosen))


def _store_sources(tile: Tile, sources: Buffer, first: Place, chosen: Value) -> None:
    """From the codes of the chosen taps."""
    member, tiling, problem = tile.member, tile.tiling, tile.tiling.problem
    starts, at_an_end = tile.positions(first), jnp.zeros_like(member.team_rank, bool)
    for a in problem.filtered:
        axis, span = problem.axes[a], int(tiling.steps[-1, a])
        at_an_end |= (starts[a] < axis.low) | (starts[a] >= axis.size - axis.high - span)

    def apply_boundary(chosen: Value) -> Value:
        steps = (member.constants(column, tiling.index_type) for column in tiling.steps.T)
        positions = [start + step for start, step in zip(starts, steps, strict=True)]
        return codes.of_sources(chosen, positions, problem.shape, problem.windows)

    _store_codes(tile, sources, first, member.when(at_an_end, apply_boundary, chosen))


@dataclasses.dataclass(frozen=True)
class Choosing:
    tiling: Tiling
    has_structure: bool

    name = "choose"
    reason = "each output looks for its value in its window"

    @property
    def policy(self) -> team.TeamPolicy:
        dtype = self.tiling.problem.dtype
        held = Words.unpacked(dtype).word_type if self.has_structure else keys.key_type(dtype)
        return self.tiling.policy(box=(math.prod(self.tiling.box), held))

    def run(
        self,
        target: team.Target,
        results: jax.Array,
        data: jax.Array,
        fill: jax.Array,
        *structure: jax.Array,
    ) -> list[jax.Array]:
        """The sources' codes, and with a structure the taps' numbers too."""
        tiling, problem = self.tiling, self.tiling.problem
        words, count = Words.unpacked(problem.dtype), problem.footprint.count
        # From last to first, so that an earlier match replaces a later one.
        places = problem.footprint.places[::-1]
        tap_codes = codes.of_places(problem.footprint.places, problem.windows)
        labels = (np.arange(count) if structure else tap_codes)[::-1]
        walk = Walk.in_order(places, labels)

        def body(
            member: Member,
            results: Buffer,
            data: Buffer,
            fill: Buffer,
            table: Buffer,
            sources: Buffer,
            heights: Buffer | None = None,
            tap_codes: Buffer | None = None,
            taps: Buffer | None = None,
        ) -> None:
            tile, box = Tile(member, tiling, tiling.box), member.scratch["box"]
            to_key = functools.partial(keys.to_key, member.compute)
            to_bits = functools.partial(keys.to_bits, member.compute)
            if heights is None:
                tile.stage(data, fill, box, lambda x, _: to_key(x))
                member.barrier()
            else:
                tile.stage_words(data, fill, box, words)

            def choose(first: Place) -> None:
                wanted = (to_key if heights is None else to_bits)(tile.load(results, first))

                def compare(chosen: Value, tap: Value, label: Value, near: Value) -> Value:
                    if heights is None:
                        return jnp.where(near != wanted, chosen, label)
                    height = member.load(heights, tile.sample() * count + (count - 1 - tap))
                    total = near + words.encode(member, height)
                    differs = (to_bits(words.decode(member, total)) != wanted) & (total == total)
                    return jnp.where(differs, chosen, label)

                most = LOADED_BYTES // box.dtype.itemsize
                chosen = member.constants([int(labels[0])] * len(tiling.steps), _INDEX)
                chosen = walk.run(tile, first, table, [box], most, compare, chosen)
                if taps and tap_codes:
                    _store_codes(tile, taps, first, chosen)
                    chosen = member.load(tap_codes, 0, offsets=chosen)
                _store_sources(tile, sources, first, chosen)

            tile.for_each_block(choose)

        table = walk.table(tiling.box)
        inputs = {"results": results, "data": data, "fill": fill, "table": table}
        if structure:
            inputs |= {"heights": structure[0], "tap_codes": jnp.asarray(tap_codes, _INDEX)}
        code = jax.ShapeDtypeStruct(data.shape, codes.code_type(problem.windows))
        outputs = dict.fromkeys(["sources", "taps"][: 1 + len(structure)], code)
        return team.launch(
            body, self.policy, target, name="rank_choose", inputs=inputs, outputs=outputs
        )


@dataclasses.dataclass(frozen=True)
class ChoosingExtreme:
    """It needs no result. A key and a code share 64 bits, and the first extreme's are highest."""

    tiling: Tiling
    greatest: bool

    name = "choose_network"
    reason = "a network of comparisons carries each element's place"

    @property
    def _highest(self) -> ByNetwork:
        return ByNetwork(
            self.tiling, Words.unpacked(_INDEX), self.tiling.problem.footprint.count - 1
        )

    @property
    def policy(self) -> team.TeamPolicy:
        return self._highest.policy

    def run(self, target: team.Target, data: jax.Array, fill: jax.Array) -> list[jax.Array]:
        tiling, problem, (places, network) = self.tiling, self.tiling.problem, self._highest.network
        # A code is linear in the place, so an output's differs from the block's by a constant.
        of_inputs = codes.of_places(places, problem.windows)
        of_outputs = tiling.steps @ team.strides_of(box_of(codes.reach(problem.windows)))
        last = int(of_inputs.max())

        def body(member: Member, data: Buffer, fill: Buffer, sources: Buffer) -> None:
            def to_key(x: Value, _: int) -> Value:
                return keys.towards(self.greatest, keys.to_key(member.compute, x), problem.dtype)

            def choose(first: Place) -> None:
                near = self._highest.inputs(tile, first).astype(_PAIR)
                pairs = near << 32 | member.constants((last - of_inputs).tolist(), _PAIR)
                earliness = member.through_network(network, _PAIR, pairs).astype(_INDEX)
                _store_sources(
                    tile, sources, first, member.constants(last - of_outputs, _INDEX) - earliness
                )

            tile = Tile(member, tiling, self._highest.padded)
            tile.stage(data, fill, member.scratch["box"], to_key)
            member.barrier()
            tile.for_each_block(choose)

        inputs = {"data": data, "fill": fill}
        outputs = {"sources": jax.ShapeDtypeStruct(data.shape, codes.code_type(problem.windows))}
        return team.launch(
            body, self.policy, target, name="rank_choose_network", inputs=inputs, outputs=outputs
        )
