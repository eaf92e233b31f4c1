"""Random dense layers, and their passes as the kernels take them."""

import dataclasses

import jax
import numpy as np
from jax import lax

from jaxgpuops.convolution.kernels import Pass
from jaxgpuops.convolution.layer import Layer
from pallas_kernels.convolution.problem import Axis
from pallas_kernels.dense import plan
from tests.conv_oracle import random_layer
from tests.helpers import whole_numbers

CHANNELS = 1, 3, 4, 8, 13, 16, 24, 40, 64, 64, 72, 100, 128, 136, 200


def dense_layer(rng, general=False):
    layer = random_layer(rng, general)
    while (inputs := int(rng.choice(CHANNELS))) * (outputs := int(rng.choice(CHANNELS))) < 64:
        pass
    batch = int(rng.choice([1, 2, 3, 5, 9]))
    return dataclasses.replace(
        layer, batch=batch, groups=1, inputs=inputs, outputs=outputs, boundary="constant"
    )


def as_pass(role, layer, arrays, result_type, bias=None):
    """`arrays` has "x", "w" and "y"."""
    lows = [low for low, _ in layer.padding]
    columns = layer.sizes, layer.taps, layer.y_shape[1:-1], layer.stride, layer.dilation, lows
    axes = tuple(Axis(*row) for row in zip(*columns, layer.spread, strict=True))
    ours = Layer(axes, 1, layer.inputs, layer.outputs, (lax.Precision.DEFAULT,) * 2)
    arrays = {**arrays, role: jax.ShapeDtypeStruct(arrays[role].shape, result_type)}
    return Pass(role, ours, arrays, bias)


def random_pass(rng, role):
    """A pass that the tensor cores take, on whole numbers, and its exact result."""
    while True:
        layer = dense_layer(rng, general=rng.random() < 0.3)
        dtype = rng.choice(["bfloat16", "float16", "float32"])
        result_type = np.dtype(rng.choice([dtype, "float32"]))
        shapes = layer.x_shape, (1, *layer.w_shape), layer.y_shape
        x, w, y = (whole_numbers(rng, shape, dtype) for shape in shapes)
        channels = layer.outputs if role == "y" else layer.inputs
        bias = (
            whole_numbers(rng, (1, channels), dtype) if role != "w" and rng.random() < 0.5 else None
        )
        case = as_pass(role, layer, {"x": x, "w": w, "y": y}, result_type, bias)
        if plan.takes(case.dense_problem()):
            break
    if role == "w":
        expected = layer.weight_gradient(x, y)[None]
    else:
        expected = layer.forward(x, w[0]) if role == "y" else layer.data_gradient(y, w[0])
    return case, (expected + (0 if bias is None else bias[0].astype(float))).astype(result_type)
