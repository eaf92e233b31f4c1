"""The kernels that move tangents by the codes, and cotangents back. Their window is the reach."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.rank.taps import Walk
from pallas_kernels.filtering.rank.tile import Place, Tile, launch
from pallas_kernels.filtering.rank.tiling import Tiling
from pallas_kernels.filtering.rank.words import Words
from pallas_kernels.team import Buffer, Member, Value

MOST_LOADS = 24  # From each box at once: a column of taps, for a block of 16.

_INDEX = np.dtype(np.int32)


@dataclasses.dataclass(frozen=True)
class Picking:
    tiling: Tiling

    name = "pick"
    reason = "each output takes the tangent of its element"

    @property
    def policy(self) -> team.TeamPolicy:
        word_type = Words.unpacked(self.tiling.problem.dtype).word_type
        return self.tiling.policy(box=(math.prod(self.tiling.box), word_type))

    def run(self, target: team.Target, values: jax.Array, codes: jax.Array) -> list[jax.Array]:
        tiling, words = self.tiling, Words.unpacked(self.tiling.problem.dtype)
        reach = tiling.problem.footprint

        def body(member: Member, values: Buffer, codes: Buffer, out: Buffer) -> None:
            tile, box = Tile(member, tiling, tiling.box), member.scratch["box"]
            tile.stage_words(values, None, box, words)

            def pick(first: Place) -> None:
                code = member.compute("convert_element_type", _INDEX, tile.load(codes, first))
                offsets = member.constants(tile.offsets_of(tiling.steps), _INDEX)
                offsets += tile.index_of(team.unravel(code, reach.shape))
                picked = member.load(box, tile.index_of(first), code < reach.count, offsets=offsets)
                tile.store_words(out, first, picked, words)

            tile.for_each_block(pick)

        return launch(body, self.policy, target, "rank_pick", values=values, codes=codes)


@dataclasses.dataclass(frozen=True)
class Spreading:
    tiling: Tiling  # For the reversed reach, whose window holds the outputs that may take a place.

    name = "spread"
    reason = "each element sums, in a fixed order, the cotangents of the outputs that took it"

    @property
    def policy(self) -> team.TeamPolicy:
        size, words = math.prod(self.tiling.box), Words.unpacked(self.tiling.problem.dtype)
        return self.tiling.policy(near_values=(size, words.word_type), near_codes=(size, _INDEX))

    def run(self, target: team.Target, values: jax.Array, codes: jax.Array) -> list[jax.Array]:
        tiling, words = self.tiling, Words.unpacked(self.tiling.problem.dtype)
        reach = tiling.problem.footprint
        walk = Walk.over_box(np.arange(reach.count)[::-1].reshape(reach.shape), tiling.block)

        def add(sums: Value, _: Value, label: Value, value: Value, code: Value) -> Value:
            return jnp.where(code == label, sums + value, sums)

        def body(member: Member, values: Buffer, codes: Buffer, table: Buffer, out: Buffer) -> None:
            tile, boxes = Tile(member, tiling, tiling.box), list(member.scratch.values())
            widen = functools.partial(member.compute, "convert_element_type", _INDEX)
            tile.stage(codes, None, boxes[1], lambda code, _: widen(code))
            tile.stage_words(values, None, boxes[0], words)

            def gather(first: Place) -> None:
                sums = member.zeros(len(tiling.steps), words.word_type)
                sums = walk.run(tile, first, table, boxes, MOST_LOADS, add, sums)
                tile.store_words(out, first, member.rounded_once(sums), words)

            tile.for_each_block(gather)

        inputs = {"values": values, "codes": codes, "table": walk.table(tiling.box)}
        return launch(body, self.policy, target, "rank_spread", **inputs)
