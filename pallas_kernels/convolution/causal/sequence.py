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

    def is_live(self, first: Value) -> Value:
        """For each position of a tile, whether it lies before the length."""
        return self.positions(first, self.tiling.rows) < self.length

    def is_ragged(self, first: Value) -> Value:
        return first + (self.tiling.rows - 1) * self.problem.dilation >= self.length

    def zero_past_length(self, first: Value, values: Value) -> Value:
        return team.select(self.each_channel(self.is_live(first)), values, 0)

    def _access(self, name: str, first: Value, count: int, mask: Value) -> dict[str, Value]:
        """To the positions from `first`. The mask is one for all of them, or one for each."""
        problem, buffer, width = self.problem, self.buffers[name], self.tiling.width
        size = problem.reach if "state" in name else problem.length
        pairs = itertools.product(range(count), range(width))
        return {
            "buffer": buffer,
            "index": (self.sample(name) * size + first) * problem.channels + self.first_channel,
            "mask": self.each_channel(mask) if jnp.ndim(mask) == 2 else mask,
            "offsets": [i * problem.dilation * problem.channels + c for i, c in pairs],
            "width": team.access_width(width, buffer.dtype.itemsize),
        }

    def read(self, name: str, first: Value, count: int, mask: Value, dtype: np.dtype) -> Value:
        return self.member.load_as(dtype, **self._access(name, first, count, mask))

    def write(self, name: str, first: Value, count: int, values: Value) -> None:
        size = self.problem.reach if "state" in name else self.problem.length
        how = self._access(name, first, count, self.positions(first, count) < size)
        self.member.store_converted(value=values, **how)

    def data(self, first: Value, count: int, dtype: np.dtype) -> Value:
        """From the state and x, with zeros before and after."""
        positions, reach = self.positions(first, count), self.problem.reach
        x = self.read("x", first, count, (positions >= 0) & (positions < self.length), dtype)

        def with_state(x: Value) -> Value:
            is_in_state = team.in_range(positions + reach, reach)
            state = self.read("state", first + reach, count, is_in_state, dtype)
            return team.select(self.each_channel(is_in_state), state, x)

        return self.member.when(first < 0, with_state, x) if "state" in self.buffers else x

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

    @property
    def _id_type(self) -> np.dtype:
        first, *others = {
            self.buffers[name].dtype for name in self.buffers if name.endswith("_ids")
        }
        return np.dtype(np.int64 if others or first.itemsize == 8 else np.int32)

    def given_ids(self, first: Value, count: int, mask: Value) -> Value:
        index = self.sample("segment_ids") * self.problem.length + first
        offsets = range(0, count * self.problem.dilation, self.problem.dilation)
        return self.member.load_as(
            self._id_type, self.buffers["segment_ids"], index, mask, offsets=offsets
        )

    def ids(self, first: Value, count: int) -> Value:
        """The state's positions have the state's id, or else the first."""
        positions = self.positions(first, count)
        if state_ids := self.buffers.get("state_segment_ids"):
            before = self.member.load_as(self._id_type, state_ids, self.sample("state_segment_ids"))
        else:
            (before,) = self.member.unstack(self.given_ids(0, 1, None))
        own = self.given_ids(first, count, team.in_range(positions, self.problem.length))
        return jnp.where(positions < 0, before, own)
