"""`conv` and `conv_transpose`: they check their arguments and describe them as a layer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxgpuops._core import eager, narrowing
from jaxgpuops._core.arguments import as_array, product_type
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops.convolution import arguments
from jaxgpuops.convolution.activation.function import Unfused, as_activation
from jaxgpuops.convolution.activation.passes import ACTIVATED
from jaxgpuops.convolution.causal import api as causal
from jaxgpuops.convolution.layer import Layer
from jaxgpuops.convolution.primitive import PASSES
from jaxgpuops.filtering.api import Boundary, as_boundaries
from pallas_kernels import team
from pallas_kernels.convolution.problem import layer_sum_type

Padding = str | int | Sequence[int | Sequence[int]]

_PADDINGS = "VALID", "SAME", "CAUSAL"


@eager.cached(x=eager.factor, w=eager.factor, bias=eager.factor)
@narrowing.checked_products("x", "w", requested="preferred_element_type")
def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    dilation: int | Sequence[int] = 1,
    boundary: Boundary | Sequence[Boundary] = "constant",
    activation: Callable[[jax.Array], jax.Array] | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """A convolution layer, NHWC by OHWI. The filter is not flipped.

    Args:
        x: The data, `(N, *spatial, C)`, with 1 to 3 spatial axes.
        w: The weights, `(O, *taps, C // groups)`. Its last axis sets the groups, and is 1 for a
            depthwise layer.
        bias: None, or `(O,)`.
        stride: The distance between windows, for all spatial axes or for each.
        padding: "VALID", "SAME" (as in lax), "CAUSAL", an integer, or for each spatial axis an
            integer or a `(low, high)` pair.
        dilation: The distance between taps, for all spatial axes or for each.
        boundary: What the padding holds: zeros for "constant", or the data repeated by "nearest",
            "reflect", "mirror" or "wrap", with `scipy.ndimage`'s meanings. A sequence has one for
            each spatial axis.
        activation: An elementwise function, such as `jax.nn.silu`. The kernel applies it to the
            sums with their bias, before they are rounded.
        precision: As in lax. The default allows a dense float32 layer to use TF32, and
            "highest" doesn't.
        preferred_element_type: The result's type. The default is that of the promoted operands.
            Integers are exact, and wrap around where NumPy's type does.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        `(N, *outputs, O)`, which is empty if the filter is longer than the padded data.
    """
    check_implementation(implementation)
    x, w, rank = _data_and_weights("x", x, w)
    (_, *sizes, channels), (outputs, *taps, inputs) = x.shape, w.shape
    groups = channels // inputs if inputs else 1
    if groups < 1 or groups * inputs != channels:
        raise ValueError(
            f"x has {channels} channels, which don't divide into groups of {inputs}, the last axis "
            f"of w with shape {w.shape}; w must be (O, *taps, C // groups)."
        )
    _check_outputs_divide(w, groups, f"the {groups} groups that its last axis sets")
    geometry = _geometry(stride, padding, dilation, rank)
    axes = arguments.spatial_axes(sizes, taps, *geometry, boundaries=as_boundaries(boundary, rank))
    if any(axis.outputs and not axis.size and axis.boundary != "constant" for axis in axes):
        raise ValueError(
            f"x of shape {x.shape} is empty, so boundary={boundary!r} has nothing to extend; "
            'use boundary="constant".'
        )
    layer = Layer(axes, groups, inputs, outputs // groups, arguments.as_precision(precision))
    operands = {"x": x, "w": w, **arguments.as_bias(bias, outputs)}
    dtype = product_type(operands, preferred_element_type)
    if activation is not None and layer.is_causal and w.size:  # Its backward pass is one kernel.
        options = axes[0].dilation, dtype, activation
        return causal.convolve(operands, *options, False, "direct", implementation)[0]
    return _activated("y", layer, dtype, activation, implementation, *operands.values())


@eager.cached(y=eager.factor, w=eager.factor, bias=eager.factor)
@narrowing.checked_products("y", "w", requested="preferred_element_type")
def conv_transpose(
    y: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    output_shape: Sequence[int] | None = None,
    activation: Callable[[jax.Array], jax.Array] | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The transpose of `conv` in `x`, with the same `w` and no conjugation.

    Args:
        y: `(N, *spatial, O)`, shaped as `conv`'s result.
        w: The weights as `conv` takes them, `(O, *taps, C // groups)`.
        bias: None, or `(C,)`.
        groups: The number of groups, which the shapes don't tell here.
        output_shape: The result's spatial sizes. The default is the smallest, and each may be
            more by under its stride or its dilation, as with PyTorch's `output_padding`. For
            "SAME" the default is `y`'s sizes times the stride, and each may be less by under it.

    The other arguments are `conv`'s, and describe that convolution.

    Returns:
        `(N, *output_shape, C)`.
    """
    check_implementation(implementation)
    y, w, rank = _data_and_weights("y", y, w)
    (_, *outputs, channels), (filters, *taps, inputs) = y.shape, w.shape
    if channels != filters:
        raise ValueError(
            f"y has {channels} channels, and w of shape {w.shape} is for {filters}; "
            "w must be (O, *taps, C // groups), with y's channels first."
        )
    groups = arguments.as_count("groups", groups)
    _check_outputs_divide(w, groups, f"groups={groups}")
    strides, pads, dilations = _geometry(stride, padding, dilation, rank)
    least = _unpadded_sizes(outputs, taps, strides, pads, dilations)
    sizes = default = tuple(max(size, 0) for size in least)
    if output_shape is not None:
        sizes = arguments.for_each_axis("output_shape", output_shape, rank, range(2**62))
    axes = arguments.spatial_axes(sizes, taps, strides, pads, dilations)
    if output_shape is not None and pads != "SAME":
        # Under a dilation, such a size has more windows than y has values. They add nothing.
        axes = tuple(
            axis._replace(outputs=count) if 0 <= axis.size - size < axis.dilation else axis
            for axis, count, size in zip(axes, outputs, least, strict=True)
        )
    if [axis.outputs for axis in axes] != outputs:
        if output_shape is None:
            raise ValueError(
                f"padding={padding!r} gives every input more than y's spatial sizes, "
                f"{tuple(outputs)}; use less padding."
            )
        room = (
            "less by under a stride" if pads == "SAME" else "more by under a stride or a dilation"
        )
        raise ValueError(
            f"output_shape={output_shape!r} does not suit y's spatial sizes, {tuple(outputs)}; "
            f"use {default}, or {room}."
        )
    layer = Layer(axes, groups, inputs, filters // groups, arguments.as_precision(precision))
    operands = {"y": y, "w": w, **arguments.as_bias(bias, groups * inputs)}
    dtype = product_type(operands, preferred_element_type)
    return _activated("x", layer, dtype, activation, implementation, *operands.values())


@functools.partial(jax.jit, static_argnums=range(4), inline=True)
def apply(
    role: str,
    layer: Layer,
    dtype: np.dtype,
    implementation: Implementation,
    data: jax.Array,
    *parameters: jax.Array,
) -> jax.Array:
    """Runs a pass in which the whole batch shares the weights and the bias."""
    shared = [parameter[None] for parameter in parameters]
    params = {"layer": layer, "dtype": dtype, "summed": ()}
    return PASSES[role](data, *shared, implementation=implementation, **params)[0]


def _activated(
    role: str,
    layer: Layer,
    dtype: np.dtype,
    function: Any,
    implementation: Implementation,
    data: jax.Array,
    *parameters: jax.Array,
) -> jax.Array:
    sum_type = layer_sum_type(data.dtype, parameters[0].dtype, dtype)
    activation = as_activation(function, sum_type, dtype)
    if activation is None:
        return apply(role, layer, dtype, implementation, data, *parameters)
    if isinstance(activation, Unfused):
        layer = layer._replace(remark=activation.reason)
        sums = apply(role, layer, team.sum_type(dtype), implementation, data, *parameters)
        return activation(sums, dtype)
    shared = [parameter[None] for parameter in parameters]
    params = {"layer": layer, "dtype": dtype, "summed": (), "activation": activation}
    return ACTIVATED[role](data, *shared, implementation=implementation, **params)[0]


def _data_and_weights(name: str, data: Any, w: Any) -> tuple[jax.Array, jax.Array, int]:
    data, w = as_array(name, data), as_array("w", w)
    if not 3 <= data.ndim <= 5:
        raise ValueError(
            f"{name} has shape {data.shape}; it must be (N, *spatial, channels), with 1 to 3 "
            "spatial axes. Add an axis for a missing batch, or use vmap for a second one."
        )
    if w.ndim != data.ndim:
        raise ValueError(
            f"w has shape {w.shape}, and {name} of shape {data.shape} has {data.ndim - 2} spatial "
            "axes; w must be (O, *taps, C // groups), with taps for each."
        )
    arguments.check_fixed_sizes(name, data, w)
    return data, w, data.ndim - 2


def _check_outputs_divide(w: jax.Array, groups: int, into: str) -> None:
    if w.shape[0] % groups:
        raise ValueError(
            f"w has shape {w.shape}, whose {w.shape[0]} output channels don't divide into {into}; "
            f"make its first axis a multiple of {groups}."
        )


def _geometry(
    stride: Any, padding: Any, dilation: Any, rank: int
) -> tuple[tuple[int, ...], arguments.Padding, tuple[int, ...]]:
    return (
        arguments.for_each_axis("stride", stride, rank),
        arguments.as_padding(padding, rank, _PADDINGS),
        arguments.for_each_axis("dilation", dilation, rank),
    )


def _unpadded_sizes(
    outputs: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    padding: arguments.Padding,
    dilations: Sequence[int],
) -> tuple[int, ...]:
    """What the windows cover, less the padding. Too much padding makes a size negative."""
    sizes = []
    for a, (count, stride) in enumerate(zip(outputs, strides, strict=True)):
        window = arguments.extent(taps[a], dilations[a])
        reach = (
            (count - 1) * stride + window - sum(arguments.margins(padding, a, 0, window, stride))
        )
        sizes.append(count * stride if padding == "SAME" else reach if count else 0)
    return tuple(sizes)
