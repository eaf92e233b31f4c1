"""Runs a depthwise layer on channels-first data as it lies: each channel is a sample of its own."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.choice import Implementation
from jaxgpuops.convolution.layer import Layer
from jaxgpuops.convolution.primitive import PASSES
from jaxgpuops.filtering.slide import slide
from pallas_kernels.convolution.general.candidates import can_roll_along
from pallas_kernels.convolution.problem import Axis
from pallas_kernels.filtering.problem import Window

FEWEST_CHANNELS = 8  # With fewer, channels-last loads are narrow.


def _is_filter(layer: Layer) -> bool:
    """Whether it goes to the filters' kernels, which suit one channel, and any count of taps."""
    axes = layer.axes
    if not all(a.stride == a.dilation == a.spread == 1 and min(a.low, a.high) >= 0 for a in axes):
        return False
    if any(axis.taps == 1 and axis.extended for axis in axes):  # To a filter that is a batch axis.
        return False
    # Most products of so large a filter meet padding. Skipping those pays for the transpositions.
    is_mostly_padding = any(2 * axis.size < 3 * axis.taps and axis.extended for axis in axes)
    is_faster = layer.groups < FEWEST_CHANNELS or not is_mostly_padding
    return layer.groups == 1 or (is_faster and not can_roll_along(axes))


def takes(layer: Layer) -> bool:
    is_empty = 0 in (*layer.core_shape("x"), *layer.core_shape("w"), *layer.core_shape("y"))
    is_depthwise = layer.inputs == layer.outputs == 1 and 1 <= len(layer.axes) <= 3
    return is_depthwise and not is_empty and (can_roll_along(layer.axes) or _is_filter(layer))


def _as_planes(layer: Layer) -> Layer:
    """A thread walks down the first axis and loads along the last, so it needs two."""
    return layer._replace(axes=(Axis(1, 1, 1),) * (len(layer.axes) == 1) + layer.axes, groups=1)


def _run(
    role: str, layer: Layer, dtype: np.dtype, how: Implementation, *operands: jax.Array
) -> jax.Array:
    """Each array is (N or 1, C, *spatial)."""
    added = [2, *[3] * (len(layer.axes) == 1)]
    x, other = (jnp.expand_dims(array[..., None], added) for array in operands)
    params = {"layer": _as_planes(layer), "dtype": dtype, "summed": (-3,) * (role == "w")}
    (result,) = PASSES[role](
        x, other[:, :, :, None] if role == "y" else other, implementation=how, **params
    )
    return (result[:, :, :, 0] if role == "w" else result).squeeze([*added, -1])


def convolve(
    layer: Layer, dtype: np.dtype, how: Implementation, x: jax.Array, w: jax.Array
) -> jax.Array:
    """Of x, (N, C, *sizes), and w, (C, *taps)."""
    if not _is_filter(layer):
        return _run("y", layer, dtype, how, x, w[None])
    windows = {a: Window(axis.low, axis.high) for a, axis in enumerate(layer.axes, 2)}
    axes, fill = tuple(range(1, x.ndim)), np.zeros((), dtype)
    return slide(x, w.conj(), False, axes, windows, fill, dtype, "direct", how)


def weight_gradient(
    layer: Layer, dtype: np.dtype, how: Implementation, x: jax.Array, y: jax.Array
) -> jax.Array:
    """(C, *taps), from arrays of (N, C, *sizes)."""
    if not (
        _is_filter(layer) and x.dtype == y.dtype == dtype and jnp.issubdtype(dtype, np.floating)
    ):
        return _run("w", layer, dtype, how, x, y)[0]
    w = jax.ShapeDtypeStruct(layer.core_shape("w")[:-1], dtype)
    return jax.linear_transpose(lambda w: convolve(layer, dtype, how, x, w), w)(y)[0]
