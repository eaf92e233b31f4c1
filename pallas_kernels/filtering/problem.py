"""What every filter kernel computes: out[o] = sum over t of data[o + t - low] * filter[t].

Data, filter and result have one rank. A batch axis is an axis with one tap. A batch axis that is
summed, as in a filter's gradient, is one with a single output.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pallas_kernels.team import sum_type

MIRRORING = "reflect", "mirror"
REPEATING = "nearest", *MIRRORING, "wrap"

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
    def slides(self) -> bool:
        """Whether it is more than a batch axis or a sum."""
        return min(self.taps, self.outputs) > 1

    @property
    def repeats_data(self) -> bool:
        return self.extended and self.boundary in REPEATING

    @property
    def window(self) -> Window | None:
        is_batch = self.taps == 1 and not (self.low or self.high)
        return None if is_batch else Window(self.low, self.high, self.boundary)

    @property
    def largest_position(self) -> int:
        """That a kernel computes. Reflections take a position's remainder by twice the size."""
        return self.outputs + self.taps + 2 * self.size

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


@dataclasses.dataclass(frozen=True)
class Problem:
    """One sum, over as few axes as it can have."""

    axes: tuple[Axis, ...]
    data_type: np.dtype
    filter_type: np.dtype
    result_type: np.dtype
    sparse: Sparse = None

    @property
    def slides(self) -> bool:
        """If not, it has nothing to transform."""
        return any(axis.slides for axis in self.axes)

    @property
    def data_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return tuple(axis.filter_size for axis in self.axes)

    @functools.cached_property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @functools.cached_property
    def sum_type(self) -> np.dtype:
        taps = math.prod(axis.taps for axis in self.axes)
        if self.result_type == np.bool_ and taps >= 2**32:
            return np.dtype(np.int64)  # The count of true products must not wrap to zero.
        return sum_type(self.data_type, self.filter_type, self.result_type)

    @functools.cached_property
    def total_bytes(self) -> int:
        return (
            math.prod(self.data_shape) * self.data_type.itemsize
            + math.prod(self.filter_shape) * self.filter_type.itemsize
            + math.prod(self.result_shape) * self.result_type.itemsize
        )


def describe(
    data: Any, filter: Any, windows: Sequence[Window | None], dtype: np.dtype, sparse: Sparse = None
) -> Problem:
    """The problem for these operands, with as few axes as it can have."""
    axes: list[Axis] = []
    for size, filter_size, window in zip(data.shape, filter.shape, windows, strict=True):
        outputs = output_size(size, filter_size, window)
        if window is None:
            axis = Axis(size, 1, outputs, paired=filter_size > 1)
        else:
            axis = Axis(size, filter_size, outputs, window.low, window.boundary)
        if size == filter_size == outputs == 1 and not axis.low:
            continue
        if axes and axes[-1].merges_with(axis):
            outer = axes.pop()
            sizes = outer.size * size, outer.taps * axis.taps, outer.outputs * outputs
            axis = Axis(*sizes, paired=axis.paired)
        axes.append(axis)
    if all(axis.paired for axis in axes):  # A thread's run of outputs needs a sliding axis.
        axes.insert(0, Axis(1, 1, 1))
    types = np.dtype(data.dtype), np.dtype(filter.dtype), np.dtype(dtype)
    return Problem(tuple(axes), *types, sparse)
