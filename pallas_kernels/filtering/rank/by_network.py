"""The network kernel, for small windows: each thread sorts for its block in registers."""

import dataclasses
import math

import jax
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.rank import networks
from pallas_kernels.filtering.rank.problem import Shape
from pallas_kernels.filtering.rank.tile import Place, Tile, launch
from pallas_kernels.filtering.rank.tiling import Tiling
from pallas_kernels.filtering.rank.words import Words
from pallas_kernels.team import Buffer, Member


@dataclasses.dataclass(frozen=True)
class ByNetwork:
    tiling: Tiling
    words: Words
    rank: int

    name = "network"
    reason = "the window is small enough to sort in registers"

    @property
    def width(self) -> int:
        """Of a load. With less than a block's width, neighbouring threads would share banks."""
        return team.access_width(self.tiling.block[-1], self.words.word_type.itemsize)

    @property
    def padded(self) -> Shape:
        return (*self.tiling.box[:-1], team.round_up(self.tiling.box[-1], self.width))

    @property
    def policy(self) -> team.TeamPolicy:
        return self.tiling.policy(box=(math.prod(self.padded), self.words.word_type))

    def run(self, target: team.Target, data: jax.Array, fill: jax.Array) -> list[jax.Array]:
        tiling, words, width = self.tiling, self.words, self.width
        places, network = networks.ranks(tiling.problem.footprint, self.rank, tiling.block)
        inputs = places @ team.strides_of(self.padded)
        loaded = (np.unique(inputs // width)[:, None] * width + np.arange(width)).ravel()

        def body(member: Member, data: Buffer, fill: Buffer, out: Buffer) -> None:
            tile, box = Tile(member, tiling, self.padded), member.scratch["box"]
            tile.stage_words(data, fill, box, words)

            def select(first: Place) -> None:
                near = member.load(box, tile.index_of(first), offsets=loaded.tolist(), width=width)
                near = member.take(near, np.searchsorted(loaded, inputs).tolist())
                results = member.through_network(network, words.element, near)
                tile.store_words(out, first, results, words)

            tile.for_each_block(select)

        return launch(body, self.policy, target, "rank_network", data=data, fill=fill)
