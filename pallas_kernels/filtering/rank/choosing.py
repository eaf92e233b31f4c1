"""The kernel that finds which element each output took: the first that has the result's key."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.rank import codes, keys, taps
from pallas_kernels.filtering.rank.tile import Place, Tile
from pallas_kernels.filtering.rank.tiling import Tiling
from pallas_kernels.filtering.rank.words import Words
from pallas_kernels.team import Buffer, Member, Value

LOADED_BYTES = 400  # Of a thread's registers.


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

    def _sources(self, tile: Tile, first: Place, chosen: Value) -> Value:
        member, tiling, problem = tile.member, self.tiling, self.tiling.problem
        starts, at_an_end = tile.positions(first), jnp.zeros_like(member.team_rank, bool)
        for a in problem.filtered:
            axis, span = problem.axes[a], int(tiling.steps[-1, a])
            at_an_end |= (starts[a] < axis.low) | (starts[a] >= axis.size - axis.high - span)

        def apply_boundary(chosen: Value) -> Value:
            steps = (member.constants(column, tiling.index_type) for column in tiling.steps.T)
            positions = [start + step for start, step in zip(starts, steps, strict=True)]
            windows = [axis.window for axis in problem.axes]
            return codes.of_sources(chosen, positions, problem.shape, windows)

        return member.when(at_an_end, apply_boundary, chosen)

    def run(
        self,
        target: team.Target,
        results: jax.Array,
        data: jax.Array,
        fill: jax.Array,
        *structure: jax.Array,
    ) -> list[jax.Array]:
        """The sources' codes, and with a structure the taps' too."""
        tiling, problem = self.tiling, self.tiling.problem
        words, count = Words.unpacked(problem.dtype), problem.footprint.count
        windows = [axis.window for axis in problem.axes]
        # From last to first, so that an earlier match replaces a later one.
        places = problem.footprint.places[::-1]
        labels = codes.of_taps(problem.footprint, windows)[::-1]

        def body(
            member: Member,
            results: Buffer,
            data: Buffer,
            fill: Buffer,
            listed: Buffer,
            sources: Buffer,
            heights: Buffer | None = None,
            chosen_taps: Buffer | None = None,
        ) -> None:
            tile, box = Tile(member, tiling, tiling.box), member.scratch["box"]
            to_key = functools.partial(keys.to_key, member.compute)
            if heights is None:
                tile.stage(data, fill, box, lambda x, _: to_key(x))
                member.barrier()
            else:
                tile.stage_words(data, fill, box, words)

            def choose(first: Place) -> None:
                wanted = to_key(tile.load(results, first))

                def compare(chosen: Value, tap: Value, code: Value, near: Value) -> Value:
                    if heights is not None:
                        height = member.load(heights, tile.sample() * count + (count - 1 - tap))
                        near = to_key(words.decode(member, near + words.encode(member, height)))
                    return jnp.where(near == wanted, code, chosen)

                most = LOADED_BYTES // box.dtype.itemsize
                chosen = member.constants([labels[0]] * len(tiling.steps), np.dtype(np.int32))
                chosen = taps.walk(
                    tile, first, [box], places, labels, listed, most, compare, chosen
                )
                narrow = functools.partial(member.compute, "convert_element_type", sources.dtype)
                tile.store(sources, first, narrow(self._sources(tile, first, chosen)))
                if chosen_taps is not None:
                    tile.store(chosen_taps, first, narrow(chosen))

            tile.for_each_block(choose)

        listed = taps.table(team.strides_of(tiling.box), places, labels)
        inputs = {"results": results, "data": data, "fill": fill, "listed": listed}
        inputs |= dict(zip(["heights"], structure, strict=False))
        code = jax.ShapeDtypeStruct(data.shape, codes.code_type(windows))
        outputs = dict.fromkeys(["sources", "chosen_taps"][: 1 + len(structure)], code)
        return team.launch(
            body, self.policy, target, name="rank_choose", inputs=inputs, outputs=outputs
        )
