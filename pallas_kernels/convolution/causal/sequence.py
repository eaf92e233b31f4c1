"""Reads and writes a thread's channels of one sequence, with all that masks them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.convolution.causal.problem import Tiling
from pallas_kernels.team import Buffer, Member, Value


@dataclasses.dataclass
class Channels:
    """A vector of several positions has each one's channels together."""

    member: Member
    tiling: Tiling
    buffers: Mapping[str, Buffer]
    place: Sequence[Value]  # In the batch.
    first_channel: Value

    def __post_init__(self) -> None:
        self.problem, self.index_type = self.tiling.problem, self.tiling.problem.index_type
        self.length: Value = self.problem.length
        if lengths := self.buffers.get("lengths"):
            dtype = (
                np.promote_types(lengths.dtype, np.int32)
                if lengths.dtype.itemsize < 4
                else lengths.dtype
            )
            given = self.member.load_as(dtype, lengths, self.sample("lengths"))
            most = min(self.length, np.iinfo(dtype).max)
            self.length = jnp.minimum(jnp.maximum(given, 0), most).astype(self.index_type)

    def sample(self, name: str) -> Value:
        """The sequence's number in an operand, which may broadcast, or in a result."""
        batch = self.problem.batch
        if name in self.problem.arrays:
            batch = self.problem.arrays[name].shape[: len(batch)]
        along = zip(self.place, batch, team.strides_of(batch), strict=True)
        return jnp.asarray(
            sum(at * stride for at, size, stride in along if size > 1), self.index_type
        )

    def positions(self, first: Value, count: int) -> Value:
        return first + self.member.arange(count, self.index_type) * self.problem.dilation

    def each_channel(self, of_positions: Value) -> Value:
        places = np.arange(len(of_positions)).repeat(self.tiling.width)
        return self.member.take(of_positions, places.tolist())

    def _access(self, name: str, size: int, first: Value, mask: Value) -> dict[str, Value]:
        """Of an array with `size` positions: those from `first` where the mask is on."""
        buffer, channels, width = self.buffers[name], self.problem.channels, self.tiling.width
        pairs = itertools.product(range(len(mask)), range(width))
        return {
            "buffer": buffer,
            "index": (self.sample(name) * size + first) * channels + self.first_channel,
            "mask": self.each_channel(mask),
            "offsets": [i * self.problem.dilation * channels + c for i, c in pairs],
            "width": team.access_width(width, buffer.dtype.itemsize),
        }

    def read(self, name: str, first: Value, mask: Value, dtype: np.dtype) -> Value:
        return self.member.load_as(dtype, **self._access(name, self.problem.length, first, mask))

    def write(self, name: str, first: Value, values: Value) -> None:
        inside = self.positions(first, self.tiling.rows) < self.problem.length
        self.member.store_converted(
            value=values, **self._access(name, self.problem.length, first, inside)
        )

    def write_state(self, name: str, first: Value, values: Value, count: int) -> None:
        inside = self.positions(first, count) < self.problem.reach
        self.member.store_converted(
            value=values, **self._access(name, self.problem.reach, first, inside)
        )

    def _is_in_x(self, positions: Value) -> Value:
        return (positions >= 0) & (positions < self.length)

    def data(self, first: Value, count: int, dtype: np.dtype) -> Value:
        """From the state and x, and zeros before and after."""
        positions, reach = self.positions(first, count), self.problem.reach
        data = self.read("x", first, self._is_in_x(positions), dtype)

        def with_state(data: Value) -> Value:
            is_in_state = team.in_range(positions + reach, reach)
            how = self._access("state", reach, first + reach, is_in_state)
            return team.select(how["mask"], self.member.load_as(dtype, **how), data)

        return self.member.when(first < 0, with_state, data) if "state" in self.buffers else data

    def weights(self, first_tap: Value, count: int) -> Value:
        taps, width, w = self.problem.taps, self.tiling.width, self.buffers["w"]
        index = (self.sample("w") * self.problem.channels + self.first_channel) * taps + first_tap
        offsets = [c * taps + k for c in range(width) for k in range(count)]
        aligned = width * taps if count == taps else math.gcd(taps, count, self.tiling.chunk)
        how = {"offsets": offsets, "width": team.access_width(aligned, w.dtype.itemsize)}
        return self.member.load_as(self.problem.sum_type, w, index, **how)

    def first_sums(self) -> Value:
        """A tile's, which start at the bias."""
        member, dtype, width = self.member, self.problem.sum_type, self.tiling.width
        if (bias := self.buffers.get("bias")) is None:
            return member.zeros(self.tiling.rows * width, dtype)
        index = self.sample("bias") * self.problem.channels + self.first_channel
        how = {"offsets": range(width), "width": team.access_width(width, bias.dtype.itemsize)}
        own = member.load_as(dtype, bias, index, **how)
        return member.take(own, [*range(width)] * self.tiling.rows)

    def ids(self, first: Value, count: int) -> Value:
        """The state's positions have the state's id, or else the first."""
        member, ids, state_ids = (
            self.member,
            self.buffers["segment_ids"],
            self.buffers.get("state_segment_ids"),
        )
        types = {each.dtype for each in (ids, state_ids) if each}
        dtype = np.dtype(np.int32 if len(types) == 1 and ids.dtype.itemsize <= 4 else np.int64)
        positions, start = (
            self.positions(first, count),
            self.sample("segment_ids") * self.problem.length,
        )
        offsets = range(0, count * self.problem.dilation, self.problem.dilation)
        own = member.load_as(dtype, ids, start + first, self._is_in_x(positions), offsets=offsets)
        before = (state_ids, self.sample("state_segment_ids")) if state_ids else (ids, start)
        return jnp.where(positions < 0, member.load_as(dtype, *before), own)

    def segments(self, first: Value, first_input: Value, taps: int) -> tuple[Value, Value]:
        """For a tile and for the inputs of these taps: numbers that are equal within a segment."""
        member, rows = self.member, self.tiling.rows
        inputs = self.ids(first_input, rows + taps - 1)
        if not self.problem.is_short:
            return self.ids(first, rows), inputs
        if not self.problem.compares_ids:
            changes = (
                jnp.where(a == b, 0, 1).astype(np.int32)
                for a, b in itertools.pairwise(member.unstack(inputs))
            )
            inputs = member.stack([*itertools.accumulate(changes, initial=jnp.int32(0))])
        return member.slice(inputs, taps - 1, rows), inputs

    def in_same_segment(self, of_tile: Value, of_inputs: Value) -> Value:
        """The masks for `Tiling.terms`."""
        row, tap = np.indices((len(of_tile), len(of_inputs) - len(of_tile) + 1)).reshape(2, -1)
        return self.member.take(of_tile, row.tolist()) == self.member.take(
            of_inputs, (row + tap).tolist()
        )
