"""The arrays that "auto" leaves to the reference, since it measured faster on them on an H200."""

import math
from typing import Any

from pallas_kernels import team

FEWEST_ELEMENTS = 2**22  # With fewer, a pass over them all takes less than the kernels' 2 to 5 µs.
SHORTEST_ROW_BYTES = 384  # Each row's edges go element by element, and tear a sector.


def why_slower(x: Any) -> str | None:
    return "the reference is faster on so small an array" if x.size < FEWEST_ELEMENTS else None


def why_slower_ragged(x: Any, axis: int) -> str | None:
    position_bytes = math.prod(x.shape[axis:][1:]) * x.dtype.itemsize
    short = x.shape[axis] * position_bytes < SHORTEST_ROW_BYTES
    # XLA moves an odd number of elements one at a time, and is then no faster.
    if short and position_bytes % team.SECTOR_BYTES and x.size % 2 == 0:
        return "the reference is faster on such short rows"
    return why_slower(x)
