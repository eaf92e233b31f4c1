"""How a team divides its threads and memory among its matrices.

An algorithm's scratch is `matrix_scratch`, `join_scratch`, and whatever buffers it adds.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from pallas_kernels import team


@dataclasses.dataclass(frozen=True)
class Layout:
    """A team holds `slots` matrices, column by column. A crew of its threads works on each."""

    rows: int
    columns: int
    dtype: np.dtype
    crew_size: int
    slots: int
    team_size: int

    @property
    def width(self) -> int:
        """The rows in a chunk, which is one access."""
        return team.ACCESS_BYTES // self.dtype.itemsize

    @property
    def chunks(self) -> int:
        return team.ceil_div(self.rows, self.width)

    @property
    def height(self) -> int:
        """A column's rows, with the zeros that fill its last chunk."""
        return self.chunks * self.width

    @property
    def columns_per_thread(self) -> int:
        """Enough for whole chunks, so that a crew can store a row as a column, with its zeros."""
        return team.ceil_div(team.round_up(self.columns, self.width), self.crew_size)

    @property
    def tiles_at_once(self) -> int:
        """In a pass. With one column to a thread there are few warps to hide a load's latency."""
        return 4 if self.crew_size > 2 * team.WARP_SIZE else 1

    @property
    def pitch(self) -> int:
        """Between columns. An odd count of chunks puts neighbours in different banks."""
        return (self.chunks | 1) * self.width

    def _start(self, slot: Any, size: int) -> Any:
        """Of a slot's `size` entries, placed so that neighbouring crews use different banks.

        A column of each slot carries on in the banks where the last one's ended, which suits
        threads that take a chunk each. Where those fill whole lines, the next ones are skewed,
        which suits crews that read one chunk, or one entry to a thread.
        """
        used, common = size // self.width, math.gcd(self.chunks, team.BANK_CHUNKS)
        skew = team.divide(slot, team.BANK_CHUNKS // common)[0] * (common // 2)
        skew = skew if self.crew_size < team.WARP_SIZE else 0
        return (slot * (used + (self.chunks - used) % team.BANK_CHUNKS) + skew) * self.width

    def matrix_start(self, slot: Any) -> Any:
        return self._start(slot, self.columns * self.pitch)

    @property
    def matrix_scratch(self) -> dict[str, team.Scratch]:
        size = self.matrix_start(self.slots - 1) + self.columns * self.pitch
        return {"matrices": team.Scratch((size,), self.dtype)}

    def columns_start(self, slot: Any, count: int) -> Any:
        """Of a slot's part of `column_scratch(count)`."""
        return self._start(slot, count * self.height)

    def column_scratch(self, count: int) -> team.Scratch:
        """A buffer with `count` more columns for each slot, `height` apart."""
        size = self.columns_start(self.slots - 1, count) + count * self.height
        return team.Scratch((size,), self.dtype)

    @property
    def shuffled_threads(self) -> int:
        """How many of a crew's threads join their sums by shuffles. The rest is through scratch."""
        return math.gcd(self.crew_size, team.WARP_SIZE)

    @property
    def shares(self) -> int:
        return self.crew_size // self.shuffled_threads

    @property
    def side_of_shares(self) -> int:
        """Whole chunks, since the compiler widens loads, which must not reach the other side."""
        itemsize = team.part_type(self.dtype).itemsize
        return team.round_up(self.slots * self.shares, team.ACCESS_BYTES // itemsize)

    @property
    def join_scratch(self) -> dict[str, team.Scratch]:
        """In two sides, so that one can be written while the other is still being read."""
        if self.shares == 1:
            return {}
        return {"shares": team.Scratch((2, self.side_of_shares), team.part_type(self.dtype))}
