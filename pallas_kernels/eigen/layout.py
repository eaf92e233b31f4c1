"""How the Householder kernels divide a team's threads and memory among its matrices."""

import dataclasses
import math

import numpy as np

from pallas_kernels import team

BANK_CHUNKS = 8  # Shared memory serves this many 16-byte chunks at once, if their banks differ.


@dataclasses.dataclass(frozen=True)
class Layout:
    """A team holds `slots` matrices, column by column. A crew of its threads works on each."""

    order: int
    dtype: np.dtype
    crew_size: int
    slots: int
    team_size: int
    in_workspace: bool = False  # Whether the matrices are in global memory, not in shared.
    tiles_at_once: int = 1
    refinement: tuple[int, int] = (8, 2)

    @property
    def width(self) -> int:
        """The rows in a chunk, which is one access."""
        return team.ACCESS_BYTES // self.dtype.itemsize

    @property
    def chunks(self) -> int:
        return team.ceil_div(self.order, self.width)

    @property
    def height(self) -> int:
        """A column's rows, with the zeros that fill its last chunk."""
        return self.chunks * self.width

    @property
    def columns_per_thread(self) -> int:
        return team.ceil_div(self.height, self.crew_size)

    @property
    def pitch(self) -> int:
        """Between columns. An odd count of chunks puts neighbours in different banks."""
        return (self.chunks | 1) * self.width

    @property
    def slot_pitch(self) -> int:
        """Between matrices: such that a column of one carries on in the banks of the last's."""
        used = self.order * self.pitch // self.width
        return (used + (self.chunks - used) % BANK_CHUNKS) * self.width

    @property
    def shuffled_threads(self) -> int:
        """How many of a crew's threads join their sums by shuffles. The rest is through scratch."""
        return math.gcd(self.crew_size, team.WARP_SIZE)

    @property
    def shares(self) -> int:
        return self.crew_size // self.shuffled_threads

    def scratch(self, vectors: bool) -> dict[str, team.Scratch]:
        n, slots, real = self.order, self.slots, team.part_type(self.dtype)
        # Most come in two sides, so that one can be written while the other is still being read.
        buffers = {
            "matrices": team.Scratch((slots, self.slot_pitch), self.dtype, int(self.in_workspace)),
            "products": team.Scratch((2, slots, self.height), self.dtype),
            "tridiagonal": team.Scratch((n, slots, 2), real),
        }
        if self.shares > 1:
            buffers["shares"] = team.Scratch((2, slots, self.shares), real)
        if vectors:
            buffers["taus"] = team.Scratch((n, slots), self.dtype)
            buffers["rotations"] = team.Scratch((2, n, slots, 2), real)
        return buffers
