"""The runs kernel, for the extreme of any footprint. Its code is the same for them all.

A footprint is a union of runs along one axis. At level k, each word in scratch is the extreme of
the 2^k elements from its place on, and two such words cover any run of up to twice that length.
A structure gives each tap a height of its own, so its runs have one element.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.rank import widening
from pallas_kernels.filtering.rank.problem import Footprint
from pallas_kernels.filtering.rank.tile import Tile, launch
from pallas_kernels.filtering.rank.tiling import Tiling
from pallas_kernels.filtering.rank.words import Words
from pallas_kernels.team import Buffer, Member, Value


def _runs(mask: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The first place of each, and their lengths."""
    edges = np.diff(np.moveaxis(mask, axis, -1).astype(np.int8), prepend=0, append=0)
    starts, ends = np.argwhere(edges > 0), np.argwhere(edges < 0)
    return np.insert(starts[:, :-1], axis, starts[:, -1], 1), (ends - starts)[:, -1]


@functools.lru_cache(maxsize=16)
def _cover(footprint: Footprint) -> tuple[int, list[np.ndarray]]:
    """The runs' axis, and the places to read at each level. Level 0 always has one."""
    mask = footprint.mask
    axis = min(range(mask.ndim), key=lambda axis: len(_runs(mask, axis)[1]))
    starts, lengths = _runs(mask, axis)
    levels = np.log2(np.maximum(lengths - 1, 1)).astype(int)
    ends = starts + np.outer(lengths - 2**levels, np.arange(mask.ndim) == axis)
    reads = [[starts[levels == k], ends[levels == k]] for k in range(levels.max() + 1)]
    reads[0].append(starts[:1])
    return axis, [np.unique(np.concatenate(places), axis=0) for places in reads]


@dataclasses.dataclass(frozen=True)
class Runs:
    tiling: Tiling  # With at most one block for each thread.
    words: Words
    greatest: bool
    has_structure: bool

    name = "runs"

    @property
    def reason(self) -> str:
        if self.has_structure:
            return "each tap has its own height"
        return "the footprint is a union of runs"

    @property
    def policy(self) -> team.TeamPolicy:
        size = math.prod(self.tiling.box) + widening.slack(self.tiling.team_size)
        return self.tiling.policy(box=(size, self.words.word_type))

    def run(
        self, target: team.Target, data: jax.Array, fill: jax.Array, *structure: jax.Array
    ) -> list[jax.Array]:
        tiling, words, footprint = self.tiling, self.words, self.tiling.problem.footprint
        order, blocks = widening.Order(self.greatest, words.element), math.prod(tiling.blocks)
        axis, levels = (0, [footprint.places]) if structure else _cover(footprint)

        def body(
            member: Member,
            data: Buffer,
            fill: Buffer,
            reads: Buffer,
            ends: Buffer,
            out: Buffer,
            heights: Buffer | None = None,
        ) -> None:
            tile, box = Tile(member, tiling, tiling.box), member.scratch["box"]
            tile.stage_words(data, fill, box, words)
            first = tile.first_of(jnp.minimum(member.team_rank, blocks - 1))

            def read(i: Value) -> Value:
                index = tile.index_of(first) + member.load(reads, i)
                near = member.load(box, index, offsets=tile.offsets_of(tiling.steps))
                if heights is None:
                    return near
                height = member.load(heights, tile.sample() * footprint.count + i)
                return words.add(member, near, words.encode(member, height))

            def join(start: Value, end: Value, results: Value) -> Value:
                return member.loop(
                    start, end, 1, lambda i, x: member.extreme(*order, x, read(i)), results
                )

            def next_level(below: Value, results: Value) -> Value:
                widening.double(member, order, box, tile.strides[axis] << below)
                return join(member.load(ends, below), member.load(ends, below + 1), results)

            results = join(1, member.load(ends, 0), read(0))
            if len(levels) > 1:
                results = member.loop(0, member.opaque(len(levels) - 1), 1, next_level, results)
            member.when(
                member.team_rank < blocks,
                lambda _: tile.store_words(out, first, results, words),
                None,
            )

        inputs = {
            "data": data,
            "fill": fill,
            "reads": jnp.asarray(np.concatenate(levels) @ team.strides_of(tiling.box), np.int32),
            "ends": jnp.asarray(np.cumsum(list(map(len, levels))), np.int32),
            **dict(zip(["heights"], structure, strict=False)),
        }
        return launch(body, self.policy, target, "extreme_runs", **inputs)
