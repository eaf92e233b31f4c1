"""A correlation as the direct kernels see it: one sum, over as few axes as it can have."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_kernels.filtering.problem import Axis, Sparse, Window, output_size
from pallas_kernels.team import sum_type


@dataclasses.dataclass(frozen=True)
class Problem:
    axes: tuple[Axis, ...]
    data_type: np.dtype
    filter_type: np.dtype
    result_type: np.dtype
    sparse: Sparse = None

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
