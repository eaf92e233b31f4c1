"""What a body can do on Hopper alone: TMA copies, barriers in shared memory, and tensor cores.

Addresses are int32 bytes of shared memory. A whole warp makes each call, with the same arguments
in every lane; a whole warpgroup makes those on sums.

Sums are a float32 matrix of 64 rows, in a vector. Element i of thread t of the warpgroup is in row
16 (t // 32) + t % 32 // 4 + 8 (i // 2 % 2), and column 8 (i // 4) + 2 (t % 4) + i % 2.
"""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.team.hopper.tiles import MAP_BYTES, Matrix, View
from pallas_kernels.team.member import Buffer, Member
from pallas_kernels.team.scratch import Scratch
from pallas_kernels.team.values import Value


class Source(NamedTuple):
    """The views of a buffer that one warp loads boxes from."""

    buffer: Buffer
    views: Sequence[View]
    rounding_maps: Value = None  # Their address in global memory, if float32 arrives as TF32.


def source_scratch(dtype: np.dtype, **view_counts: int) -> dict[str, Scratch]:
    """What a policy needs for `open_source`, on the buffers of these names."""
    return {
        f"{name}_maps": Scratch((count, MAP_BYTES), np.int8, level=1)
        for name, count in view_counts.items()
        if dtype == np.float32
    }


class HopperMember(Member):
    """`mosaic.py` has the GPU's, and `interpreter.py` the interpreter's."""

    @abc.abstractmethod
    def warp_rank(self) -> Value:
        """Of this warp in its team."""

    @abc.abstractmethod
    def address(self, name: str) -> Value:
        """Of a scratch buffer. It is a multiple of 1024."""

    @abc.abstractmethod
    def typed(self, name: str, dtype: np.dtype) -> Buffer:
        """A scratch buffer of bytes as one of this type, for ordinary loads and stores."""

    @abc.abstractmethod
    def round_to_tf32(self, x: Value) -> Value:
        """To nearest, as TMA does."""

    @abc.abstractmethod
    def look_up(self, numbers: Sequence[int], index: Value) -> Value:
        """numbers[index], for an index that the whole warp agrees on."""

    @abc.abstractmethod
    def create_barrier(self, barrier: Value, arrivals: int) -> None:
        """In 8 bytes, by a single thread. Each of its phases ends after this many arrivals."""

    @abc.abstractmethod
    def arrive(self, barrier: Value, mask: Value) -> None:
        """Once for the warp, if the mask is on."""

    @abc.abstractmethod
    def arrive_in_each_lane(self, barrier: Value) -> None:
        """Whoever waits then sees each lane's stores, as the race checker can tell."""

    @abc.abstractmethod
    def expect_bytes(self, barrier: Value, count: int) -> None:
        """Arrives, and has the phase also wait for this many bytes from `load_box`."""

    @abc.abstractmethod
    def wait(self, barrier: Value, parity: Value) -> None:
        """Until the barrier's phase is no longer of this parity."""

    @abc.abstractmethod
    def meet(self, name: Value, warpgroups: int) -> None:
        """A barrier for only some warpgroups. Its name is 1 to 15."""

    @abc.abstractmethod
    def publish_shared(self) -> None:
        """Copies after the next barrier follow this thread's loads and stores in shared memory."""

    @abc.abstractmethod
    def open_source(self, buffer: Buffer, views: Sequence[View]) -> Source:
        """Once for each buffer, by the warp that will load it. float32 arrives rounded to TF32.

        A plain `Source(buffer, views)` keeps every bit.
        """

    @abc.abstractmethod
    def load_box(
        self, source: Source, which: Value, corner: Sequence[Value], address: Value, barrier: Value
    ) -> None:
        """Starts to copy a box of the source's views[which] to consecutive rows."""

    @abc.abstractmethod
    def store_box(
        self,
        buffer: Buffer,
        views: Sequence[View],
        which: Value,
        corner: Sequence[Value],
        address: Value,
    ) -> None:
        """The reverse of `load_box`."""

    @abc.abstractmethod
    def finish_stores(self) -> None:
        """Waits until this warp's stores have read their rows."""

    @abc.abstractmethod
    def start_product(self, sums: Value, a: Matrix, b: Matrix, dtype: np.dtype) -> Value:
        """Adds to each sum the products of a line of `a` and one of `b`.

        Until `finish_products`, the result may go only to another product. Of float32, it ignores
        the bits that TF32 lacks. Along rows it reads float32 with ordinary loads, so a copy over
        those rows needs `publish_shared` first.
        """

    @abc.abstractmethod
    def finish_earlier_products(self) -> None:
        """Waits until all but the last have read their operands."""

    @abc.abstractmethod
    def finish_products(self, sums: Value) -> Value:
        """Waits for all of them, and gives sums that anything may use."""

    @abc.abstractmethod
    def store_rows(self, sums: Value, address: Value, dtype: np.dtype) -> None:
        """Writes this warp's 16 rows, of as many columns as fill a row of shared memory."""

    @abc.abstractmethod
    def store_transposed(self, sums: Value, address: Value, dtype: np.dtype) -> None:
        """Writes each column of the sums to a row. A row holds only two warps' float32 values."""
