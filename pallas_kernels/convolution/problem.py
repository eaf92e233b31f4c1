"""What every convolution kernel computes. Along each axis,

    result[o] = sum over t of data[(o * stride + t * dilation - low) / spread] * filter[t],

leaving out the terms whose division is not exact.
"""

from typing import NamedTuple

import numpy as np

from pallas_kernels import team
from pallas_kernels.filtering.problem import REPEATING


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
