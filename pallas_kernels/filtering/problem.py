"""What every filter kernel computes: out[o] = sum over t of data[o + t - low] * filter[t].

Data, filter and result have one rank. A batch axis is an axis with one tap. A batch axis that is
summed, as in a filter's gradient, is one with a single output.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

from pallas_kernels.filtering.boundaries import REPEATING

# Two boundaries that pad only to line the terms up. Products with VOID may be skipped. Those with
# ABSENT must be, at some cost, because 0 * NaN would put NaN where no term is.
VOID, ABSENT = "void", "absent"

# The operand whose zeros are no terms of the sums, and so take no NaN from the other one.
Sparse = Literal["data", "filter"] | None


class Window(NamedTuple):
    """How far the data is extended along an axis that the filter slides on, and with what."""

    low: int
    high: int
    boundary: str = VOID

    @property
    def repeats_data(self) -> bool:
        return self.boundary in REPEATING

    @property
    def reach(self) -> int:
        """The margins repeat only elements this close to an end."""
        return max(self.low, self.high) + 1


@dataclasses.dataclass(frozen=True)
class Axis:
    size: int  # Of the data.
    taps: int
    outputs: int
    low: int = 0
    boundary: str = VOID
    paired: bool = False  # Each output has its own filter, and data of size one is shared.

    @property
    def high(self) -> int:
        return 0 if self.paired else self.outputs + self.taps - 1 - self.size - self.low

    @property
    def extended(self) -> bool:
        return self.low > 0 or self.high > 0

    @property
    def has_void(self) -> bool:
        return self.extended and self.boundary in (VOID, ABSENT)

    @property
    def filter_size(self) -> int:
        return self.outputs if self.paired else self.taps

    @property
    def shares_data(self) -> bool:
        return self.paired and self.size == 1

    def merges_with(self, other: "Axis") -> bool:
        """Whether the two, as neighbours, act as one longer axis."""
        if self.low or self.high or other.low or other.high:
            return False
        alike = (self.paired, self.shares_data) == (other.paired, other.shares_data)
        return alike and (self.taps == other.taps == 1 or self.outputs == other.outputs == 1)


def output_size(size: Any, filter_size: Any, window: Window | None) -> Any:
    """An axis with no window is a batch axis, on which the operands broadcast."""
    if window is None:
        return filter_size if size == 1 else size
    return size + window.low + window.high - filter_size + 1
