"""A convolution as the kernels see it. Along every axis,

    result[o] = sum over t of data[(o * stride + t * dilation - low) / spread] * filter[t],

leaving out the terms whose division is not exact. The axes are the batch's, the spatial ones, and
three of channels: a group's inputs (taps alone), the groups, and a group's outputs. All three
passes of a layer have this form.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.boundaries import REPEATING

Shape = tuple[int, ...]
INPUTS, GROUPS, OUTPUTS = -3, -2, -1  # The channels' places among the axes.


def layer_sum_type(data: np.dtype, weights: np.dtype, result: np.dtype) -> np.dtype:
    """Float sums have 64 bits where the data has integers that float32 would round."""
    dtype = team.sum_type(data, weights, result)
    is_wide = data.kind in "iu" and data.itemsize >= 4
    return np.result_type(dtype, np.float64) if is_wide and dtype.kind != "i" else dtype


class Axis(NamedTuple):
    size: int  # Of the data.
    taps: int
    outputs: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    spread: int = 1
    boundary: str = "constant"
    paired: bool = False  # Each output has its own filter, of one tap.

    @property
    def high(self) -> int:
        """How far the last window passes the end of the spread data."""
        last = (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation - self.low
        return last - (self.size - 1) * self.spread

    @property
    def extent(self) -> int:
        """Of the spread data, with the padding that windows reach."""
        return max(self.low, 0) + (self.size - 1) * self.spread + 1 + max(self.high, 0)

    @property
    def extended(self) -> bool:
        return self.low > 0 or self.high > 0

    @property
    def repeats_data(self) -> bool:
        return self.boundary in REPEATING and self.extended

    @property
    def filter_size(self) -> int:
        return self.outputs if self.paired else self.taps

    def for_data(self) -> "Axis":
        """The axis of the gradient in the data, which slides the flipped filter on the result."""
        low = (self.taps - 1) * self.dilation - self.low
        return Axis(
            self.outputs, self.taps, self.size, self.spread, self.dilation, low, self.stride
        )

    def for_filter(self) -> "Axis":
        """The axis of the gradient in the filter, which slides the result on the data."""
        if self.paired:
            return self
        return self._replace(
            taps=self.outputs, outputs=self.taps, stride=self.dilation, dilation=self.stride
        )


@dataclasses.dataclass(frozen=True)
class Operand:
    dtype: np.dtype
    shape: Shape  # One where it is broadcast.
    groups_first: bool = False  # As in the data, where a group's inputs lie together.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @functools.cached_property
    def order(self) -> list[int]:
        """The axes from the outermost in memory. A thread's vector holds a box in this order."""
        *outer, inputs, groups, outputs = range(len(self.shape))
        return [*outer, *((groups, inputs) if self.groups_first else (inputs, groups)), outputs]

    @functools.cached_property
    def strides(self) -> Shape:
        strides = team.strides_of([self.shape[a] for a in self.order])
        # The order swaps two axes at most, so it is its own inverse.
        return tuple(strides[self.order[a]] if n > 1 else 0 for a, n in enumerate(self.shape))


@dataclasses.dataclass(frozen=True)
class Problem:
    axes: tuple[Axis, ...]
    spatial: range  # The spatial axes' places.
    data: Operand
    filter: Operand
    result: Operand
    bias: Operand | None = None

    def for_filter(self) -> "Problem":
        axes = tuple(axis.for_filter() for axis in self.axes)
        return Problem(axes, self.spatial, self.data, self.result, self.filter)

    @functools.cached_property
    def sum_type(self) -> np.dtype:
        return layer_sum_type(self.data.dtype, self.filter.dtype, self.result.dtype)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.filter.nbytes + self.result.nbytes

    @property
    def group_size(self) -> int:
        """The weights of one group at one tap: 1 for a depthwise layer."""
        return math.prod(self.axes[a].taps * self.axes[a].outputs for a in (INPUTS, OUTPUTS))


def describe(
    data: Any, filter: Any, result: Any, bias: Any, spatial: Sequence[Axis], groups: int
) -> Problem:
    """The problem for arrays (*batch, *sizes, channels), of which the batches broadcast.

    The filter is (*batch, *taps, a group's inputs, all outputs), and the bias (*batch, outputs).
    A batch axis that the result lacks is summed.
    """
    rank = len(data.shape) - len(spatial) - 1
    inputs, outputs = data.shape[-1] // groups, result.shape[-1] // groups
    axes = []
    for sizes in zip(data.shape[:rank], filter.shape, result.shape, strict=False):
        count, (_, filters, results) = max(sizes), sizes
        summed = results < count
        axes.append(Axis(count, count, 1) if summed else Axis(count, 1, count, paired=filters > 1))
    # What no window reaches is cut off, so that a tile's overhang doesn't read it.
    for axis in spatial:
        unread = 0 if axis.repeats_data else max(-axis.high, 0) // axis.spread
        axes.append(axis._replace(size=max(axis.size - unread, 1)))
    axes += [
        Axis(inputs, inputs, 1),
        Axis(groups, 1, groups, paired=True),
        Axis(1, 1, outputs, stride=0, paired=True),
    ]
    channels = 1, groups, outputs
    return Problem(
        tuple(axes),
        range(rank, rank + len(spatial)),
        Operand(data.dtype, (*data.shape[:-1], inputs, groups, 1), groups_first=True),
        Operand(filter.dtype, (*filter.shape[:-1], groups, outputs)),
        Operand(result.dtype, (*result.shape[:-1], *channels)),
        None
        if bias is None
        else Operand(bias.dtype, (*bias.shape[:-1], *[1] * len(spatial), *channels)),
    )
