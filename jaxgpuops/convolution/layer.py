"""A layer relates three arrays: the data x, the weights w and the outputs y.

    x: (*batch, *sizes, channels)
    w: (*batch, output channels, *taps, a group's inputs)
    y: (*batch, *outputs, output channels)

Each pass computes one from the other two. The batches broadcast. Their last axis is the user's
own, on which w has a size of one, and the others come from vmap.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.convolution.problem import Axis
from pallas_kernels.filtering.problem import Window

Shape = tuple[Any, ...]
Precision = tuple[lax.Precision, lax.Precision]


class Layer(NamedTuple):
    axes: tuple[Axis, ...]
    groups: int
    inputs: int  # Of one group.
    outputs: int
    precision: Precision
    is_transposed: bool = False  # Whether the caller keeps the data with its channels elsewhere.
    remark: str = ""  # For `explain`.

    @property
    def is_causal(self) -> bool:
        """Whether `causal_conv` could run it."""
        axis = self.axes[0]
        causal = Axis(
            axis.size, axis.taps, axis.size, 1, axis.dilation, (axis.taps - 1) * axis.dilation
        )
        return self.axes == (causal,) and self.inputs == self.outputs == 1

    @property
    def is_channels_first_product(self) -> bool:
        """Whether it is a matrix product for each sample, on data that lies channels first."""
        is_pointwise = all(axis == Axis(axis.size, 1, axis.size) for axis in self.axes)
        positions = math.prod(axis.size for axis in self.axes)
        # The weights' gradient has a matrix for each sample, which must be smaller than its data.
        return (
            self.is_transposed
            and is_pointwise
            and self.groups == 1
            and positions >= min(self.inputs, self.outputs)
        )

    def core_shape(self, role: str) -> Shape:
        """The shape of "x", "w" or "y", less its batch."""
        if role == "w":
            return self.groups * self.outputs, *(axis.taps for axis in self.axes), self.inputs
        if role == "x":
            return *(axis.size for axis in self.axes), self.groups * self.inputs
        return *(axis.outputs for axis in self.axes), self.groups * self.outputs

    def batch_shape(self, role: str, array: Any) -> Shape:
        return array.shape[: -len(self.core_shape(role))]

    def margins(self) -> dict[int, Window]:
        """What repeats the data, for each such axis of x, counted from its end."""
        return {
            a - len(self.axes) - 1: Window(max(axis.low, 0), max(axis.high, 0), axis.boundary)
            for a, axis in enumerate(self.axes)
            if axis.repeats_data
        }

    def on_extended_data(self) -> "Layer":
        """The same layer, for data that has its `margins` already."""

        def extend(axis: Axis) -> Axis:
            low, high = (max(n, 0) if axis.repeats_data else 0 for n in (axis.low, axis.high))
            size = low + axis.size + high
            return axis._replace(size=size, low=axis.low - low, boundary="constant")

        return self._replace(axes=tuple(map(extend, self.axes)))

    def reversed(self) -> "Layer":
        """The layer that maps y to x, given `reversed_weights`. The boundary must be constant."""
        axes = tuple(axis.for_data() for axis in self.axes)
        return self._replace(axes=axes, inputs=self.outputs, outputs=self.inputs)

    def reversed_weights(self, w: jax.Array) -> jax.Array:
        batch, (_, *taps, _) = self.batch_shape("w", w), self.core_shape("w")
        grouped = w.reshape(*batch, self.groups, self.outputs, *taps, self.inputs)
        swapped = jnp.swapaxes(grouped, len(batch) + 1, -1)
        flipped = jnp.flip(swapped, range(-len(taps) - 1, -1))
        return flipped.reshape(*batch, self.groups * self.inputs, *taps, self.outputs)

    def spread_bias(self, bias: jax.Array) -> jax.Array:
        """(*batch, channels), with spatial axes of one."""
        return jnp.expand_dims(bias, range(-len(self.axes) - 1, -1))
