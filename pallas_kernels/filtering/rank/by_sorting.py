"""The sorting kernel, for large windows. Its code is the same for any window.

A team sorts its whole box once, and keeps each element's place. An output then goes through the
sorted places, and counts those in its own window until it reaches the rank. One word of a table
says which of a block's outputs hold a place, with a byte for each, so one sum counts for them all.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.rank import bitonic, keys
from pallas_kernels.filtering.rank.tile import Place, Tile, launch
from pallas_kernels.filtering.rank.tiling import Tiling
from pallas_kernels.team import Buffer, Member, Value

MOST_OUTPUTS = 4  # In a block: the bytes of a word.
CHUNK = bitonic.SWIZZLED  # Counted together, in any order.
UNROLLED = 4  # Steps of the search within a chunk.

_INDEX = np.dtype(np.int32)


@dataclasses.dataclass(frozen=True)
class BySorting:
    tiling: Tiling
    rank: int

    name = "sorting"
    reason = "the window is large, so each tile is sorted once for all its outputs"

    @property
    def length(self) -> int:
        """What is sorted. The elements past the box hold anything, and lie in no window."""
        return max(1 << (math.prod(self.tiling.box) - 1).bit_length(), CHUNK)

    @property
    def last_output(self) -> int:
        return team.flat_index([n - 1 for n in self.tiling.tile], team.strides_of(self.tiling.box))

    @property
    def policy(self) -> team.TeamPolicy:
        return self.tiling.policy(
            keys=(self.length, keys.key_type(self.tiling.problem.dtype)),
            places=(self.length, _INDEX),
            holders=(self.length + self.last_output, _INDEX),
        )

    @property
    def holders(self) -> np.ndarray:
        """By an element's distance from a block's first output, with `last_output` added."""
        table = np.zeros(self.length + self.last_output, _INDEX)
        strides = team.strides_of(self.tiling.box)
        taps = self.tiling.problem.footprint.places @ strides
        for byte, output in enumerate(self.tiling.steps @ strides):
            table[self.last_output + output + taps] += 1 << 8 * byte
        return table

    def run(self, target: team.Target, data: jax.Array, fill: jax.Array) -> list[jax.Array]:
        def body(member: Member, data: Buffer, fill: Buffer, table: Buffer, out: Buffer) -> None:
            tile, scratch = Tile(member, self.tiling, self.tiling.box), member.scratch
            tile.stage(data, fill, scratch["keys"], lambda x, _: keys.to_key(member.compute, x))
            member.team_range(self.length, lambda i: member.store(scratch["places"], i, i))
            member.team_range(
                table.size, lambda i: member.store(scratch["holders"], i, member.load(table, i))
            )
            member.barrier()
            bitonic.sort(member, scratch["keys"], scratch["places"])

            def select(first: Place) -> None:
                key = _Search(member, self, self.last_output - tile.index_of(first)).keys()
                tile.store(out, first, keys.from_key(member.compute, key, out.dtype))

            tile.for_each_block(select)

        inputs = {"data": data, "fill": fill, "table": jnp.asarray(self.holders)}
        return launch(body, self.policy, target, "rank_sorting", **inputs)


@dataclasses.dataclass(frozen=True)
class _Search:
    """For one block. Each vector has an element for each of its outputs."""

    member: Member
    kernel: BySorting
    start: Value  # In the table of holders.

    @functools.cached_property
    def outputs(self) -> int:
        return len(self.kernel.tiling.steps)

    def _bytes(self, word: Value) -> Value:
        return (word >> 8 * self.member.arange(self.outputs, _INDEX)) & 255

    def _holders(self, places: Value) -> Value:
        return self.member.load(self.member.scratch["holders"], self.start, offsets=places)

    def _sorted(self, name: str, indices: Value) -> Value:
        return self.member.load(self.member.scratch[name], 0, offsets=bitonic.swizzled(indices))

    def _chunks(self) -> tuple[Value, Value]:
        """Where the chunk with the wanted element starts, and the window's elements before it."""
        member, rank = self.member, self.kernel.rank

        def count(state: Value) -> Value:
            first, totals, starts, before = state
            places = member.load(member.scratch["places"], first, offsets=range(CHUNK), width=4)
            totals += self._bytes(member.fold(self._holders(places)))
            first += CHUNK
            return first, totals, *team.select(totals > rank, (starts, before), (first, totals))

        zeros = member.zeros(self.outputs, _INDEX)
        return member.while_loop(
            lambda state: member.fold(state[1], jnp.minimum) <= rank,
            count,
            (jnp.int32(0), zeros, zeros, zeros),
        )[2:]

    def _lacks_nan(self) -> Value:
        """NaN is sorted last, so this ends at once where there is none."""
        member, nan = self.member, keys.highest(self.kernel.tiling.problem.dtype)

        def at(name: str, i: Value) -> Value:
            return member.load(member.scratch[name], bitonic.swizzled(i), i >= 0)

        def note(state: Value) -> Value:
            i, holders = state
            own = member.load(member.scratch["holders"], self.start + at("places", i))
            return i - 1, holders | own

        first = jnp.int32(self.kernel.length - 1), jnp.int32(0)
        return (
            self._bytes(member.while_loop(lambda s: at("keys", s[0]) >= nan, note, first)[1]) == 0
        )

    def keys(self) -> Value:
        member, dtype = self.member, self.kernel.tiling.problem.dtype
        starts, before = self._chunks()

        def step(turn: Value, state: Value) -> Value:
            found, totals = state
            for i in range(UNROLLED):
                totals += self._bytes(self._holders(self._sorted("places", starts + (turn + i))))
                found = jnp.where(totals <= self.kernel.rank, found + 1, found)
            return found, totals

        found, _ = member.loop(0, member.opaque(CHUNK), UNROLLED, step, (starts, before))
        key = self._sorted("keys", found)
        return (
            jnp.where(self._lacks_nan(), key, keys.highest(dtype)) if keys.has_nan(dtype) else key
        )
