"""How Hopper's TMA and tensor cores (wgmma) see memory.

In shared memory both work on rows of 128 bytes. A row's 16-byte pieces are swizzled by its address
alone, so a matrix may start at any row of a box that was copied there.
"""

import dataclasses
from typing import NamedTuple

from pallas_kernels.team.values import Value

ROW_BYTES = 128
LONGEST_BOX = 256  # Along one axis.
MAP_BYTES = 128  # Of a tensor map, which describes a view to TMA.


@dataclasses.dataclass(frozen=True)
class View:
    """Up to five strided axes of a flat array, copied one box at a time. All is in elements.

    The last axis is contiguous, and the box has one row of it. The start and the other strides
    are multiples of 16 bytes, and may overlap. Outside the shape, loads give zeros and stores do
    nothing.
    """

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


class Matrix(NamedTuple):
    """An operand of the tensor cores, in shared memory. Distances are in bytes."""

    address: Value
    # For a product that sums along its rows: from `address`, each run of eight rows to sum.
    # Without these, it sums the first `depth` bytes of consecutive rows.
    runs: tuple[int, ...] = ()
    depth: int = 0
    # With `runs`, a matrix wider than a row has blocks this far apart.
    block_distance: int = 0
