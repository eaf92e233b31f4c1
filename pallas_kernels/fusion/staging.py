"""Moves a warp's consecutive samples through shared memory, so that they fill whole lines."""

from collections.abc import Sequence

import numpy as np

from pallas_kernels import team
from pallas_kernels.team import WARP_SIZE, Buffer, Member, Value

# Of a sample, so that a team's fit in the shared memory of every GPU. It is an odd count of
# accesses, so no pitch is longer.
MOST_BYTES = 784


def helps(size: int, dtype: np.dtype) -> bool:
    """A sample that is one access needs no staging."""
    return team.access_width(size, dtype.itemsize) < size <= MOST_BYTES // dtype.itemsize


def _pitch(size: int, dtype: np.dtype) -> int:
    """Between samples: an odd count of accesses, so that threads fall in different banks."""
    width = team.access_width(size, dtype.itemsize)
    return (size // width | 1) * width


def scratch(team_size: int, samples: Sequence[tuple[int, np.dtype]]) -> dict[str, team.Scratch]:
    """Results of one type take turns in one buffer. A type that finds no room gets none."""
    pitches: dict[np.dtype, int] = {}
    for size, dtype in samples:
        pitches[dtype] = max(pitches.get(dtype, 0), _pitch(size, dtype))
    buffers, room = {}, MOST_BYTES
    for dtype, pitch in pitches.items():
        if pitch * dtype.itemsize <= room:
            buffers[dtype.name] = team.Scratch((team_size, pitch), dtype)
            room -= pitch * dtype.itemsize
    return buffers


class Stage:
    """A warp's part of the buffer. Its samples are numbered from `first`, and `count` exist."""

    def __init__(self, member: Member, buffer: Buffer, size: int, first: Value, count: Value):
        self._member, self._buffer, self._size = member, buffer, size
        self._stage, pitch = member.scratch[buffer.dtype.name], _pitch(size, buffer.dtype)
        self._width = width = team.access_width(size, buffer.dtype.itemsize)
        warp, lane = team.divide(member.lane, WARP_SIZE)
        start = warp * (self._stage.size // member.team_size * WARP_SIZE)
        self._own = start + lane * pitch

        # Neighbouring threads take neighbouring accesses, whichever samples those are in.
        steps = [i // width * width * WARP_SIZE + i % width for i in range(size)]
        places = lane * width + member.constants(steps, np.dtype(np.int32))
        self._in_batch = {"index": first * size + lane * width, "offsets": steps, "width": width}
        self._in_stage = {**self._in_batch, "index": start + lane * width}
        if pitch != size:
            padded = places + team.divide(places, size)[0] * (pitch - size)
            self._in_stage |= {"index": start, "offsets": padded}
        self._inside = places < count * size

    def fetch(self) -> Buffer:
        """The thread's sample, which is zero if there is none. A warp barrier must end its use."""
        member = self._member
        values = member.load(self._buffer, mask=self._inside, **self._in_batch)
        member.store(self._stage, value=values, **self._in_stage)
        member.warp_barrier()
        return self._stage.part(self._own, self._size)

    def store(self, value: Value) -> None:
        member = self._member
        member.store(self._stage, self._own, value, offsets=range(self._size), width=self._width)
        member.warp_barrier()
        values = member.load(self._stage, **self._in_stage)
        member.warp_barrier()  # The next result reuses the buffer.
        member.store(self._buffer, value=values, mask=self._inside, **self._in_batch)
