"""The padding of a blocked array, one padded axis at a time."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Tail:
    """What pads one axis. All of it lies in the blocks that come last along that axis."""

    outer_axis: int  # The physical axis that counts those blocks, from the end, to survive vmap.
    block: tuple[int, ...]  # The inner block: the physical shape's last sizes.
    parts: tuple[int, ...]  # The block's axes that belong to the padded axis, outermost first.
    live: int  # Positions along the padded axis, in its last block, that hold data.

    def mask(self) -> np.ndarray:
        """Which elements of such a block are padding. It broadcasts to the block's shape."""
        shape = [size if axis in self.parts else 1 for axis, size in enumerate(self.block)]
        return np.arange(math.prod(shape)).reshape(shape) >= self.live
