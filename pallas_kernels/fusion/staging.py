"""Stores a warp's consecutive samples through shared memory, so that they fill whole lines."""

from collections.abc import Sequence

import numpy as np

from pallas_kernels import team
from pallas_kernels.team import WARP_SIZE, Buffer, Member, Value

MOST_BYTES = 640  # Of a sample, so that a team's fit in the shared memory of every GPU.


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
    buffers, room = {}, MOST_BYTES + team.ACCESS_BYTES
    for dtype, pitch in pitches.items():
        if pitch * dtype.itemsize <= room:
            buffers[dtype.name] = team.Scratch((team_size, pitch), dtype)
            room -= pitch * dtype.itemsize
    return buffers


def store(
    member: Member, buffer: Buffer, size: int, value: Value, first: Value, count: Value
) -> None:
    """The warp's samples are numbered from `first`, and only `count` of them exist."""
    stage, pitch = member.scratch[buffer.dtype.name], _pitch(size, buffer.dtype)
    width = team.access_width(size, buffer.dtype.itemsize)
    warp, lane = team.divide(member.lane, WARP_SIZE)
    start = warp * (stage.size // member.team_size * WARP_SIZE)
    member.store(stage, start + lane * pitch, value, offsets=range(size), width=width)
    member.warp_barrier()
    steps = [i // width * width * WARP_SIZE + i % width for i in range(size)]
    places = lane * width + member.constants(steps, np.dtype(np.int32))
    if pitch == size:
        values = member.load(stage, start + lane * width, offsets=steps, width=width)
    else:
        padded = places + team.divide(places, size)[0] * (pitch - size)
        values = member.load(stage, start, offsets=padded, width=width)
    member.warp_barrier()  # The next result reuses the buffer.
    inside = places < count * size
    member.store(buffer, first * size + lane * width, values, inside, offsets=steps, width=width)
