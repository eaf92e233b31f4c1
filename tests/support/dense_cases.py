"""Random dense layers, and their passes as the kernels take them."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from jax import lax

from jaxgpuops.convolution.kernels import Pass
from jaxgpuops.convolution.layer import Layer
from pallas_kernels import team
from pallas_kernels.convolution.problem import Axis
from pallas_kernels.convolution.tensor_core import plan
from tests.support import conv_oracle
from tests.support.helpers import whole_numbers

CHANNELS = 1, 3, 4, 8, 13, 16, 24, 40, 64, 64, 72, 100, 128, 136, 200
ROLES = "y", "x", "w"

on_hopper = pytest.mark.skipif(
    not team.Target(team.present_device() or team.ASSUMED_DEVICE).has_tensor_cores,
    reason="these kernels are for sm_90",
)


def square(batch, side, inputs, outputs, taps, stride=1, dilation=1, rank=2):
    """The same along every axis, and padded by half its filter."""
    pad = taps // 2 * dilation
    axes = (n * rank for n in [(side,), (taps,), (stride,), (dilation,), ((pad, pad),), (1,)])
    return conv_oracle.Layer(batch, 1, inputs, outputs, *axes)


REAL_LAYERS = {
    "3x3": (square(8, 56, 64, 64, 3), "bfloat16"),
    "deep": (square(16, 14, 256, 256, 3), "float16"),
    "pointwise": (square(8, 56, 64, 256, 1), "bfloat16"),
    "shortcut": (square(8, 28, 256, 512, 1, stride=2), "bfloat16"),
    "strided": (square(8, 56, 128, 128, 3, stride=2), "bfloat16"),
    "first": (square(3, 224, 3, 64, 7, stride=2), "bfloat16"),
    "tf32": (square(8, 28, 128, 128, 3), "float32"),
    "odd": (square(7, 31, 37, 53, 3), "bfloat16"),
    "dilated": (square(3, 40, 96, 160, 3, dilation=12), "bfloat16"),
    "7x7": (square(3, 32, 72, 72, 7), "bfloat16"),
    "1d": (square(3, 3000, 80, 200, 5, rank=1), "float16"),
    "3d": (square(1, 24, 64, 64, 3, rank=3), "bfloat16"),
    "16 phases": (square(2, 60, 32, 64, 5, stride=4), "bfloat16"),
}


def dense_layer(rng, general=False):
    """With enough channels for the tensor cores, and not too many phases."""
    while True:
        layer = conv_oracle.random_layer(rng, general)
        inputs, outputs = map(int, rng.choice(CHANNELS, 2))
        if inputs * outputs >= plan.FEWEST_WEIGHTS and math.prod(layer.stride) < plan.MOST_VIEWS:
            sizes = {
                "batch": int(rng.choice([1, 2, 3, 5, 9])),
                "inputs": inputs,
                "outputs": outputs,
            }
            return dataclasses.replace(layer, **sizes, groups=1, boundary="constant")


def as_pass(role, layer, arrays, result_type, bias=None):
    """`arrays` has "x", "w" and "y"."""
    lows = [low for low, _ in layer.padding]
    columns = layer.sizes, layer.taps, layer.y_shape[1:-1], layer.stride, layer.dilation, lows
    axes = tuple(Axis(*row) for row in zip(*columns, layer.spread, strict=True))
    ours = Layer(axes, 1, layer.inputs, layer.outputs, (lax.Precision.DEFAULT,) * 2)
    arrays = {**arrays, role: jax.ShapeDtypeStruct(arrays[role].shape, result_type)}
    return Pass(role, ours, arrays, bias)


def random_pass(rng, role, spoiled=False):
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
    if spoiled:
        conv_oracle.spoil(rng, x)
    if role == "w":
        expected = layer.weight_gradient(x, y)[None]
    else:
        expected = layer.forward(x, w[0]) if role == "y" else layer.data_gradient(y, w[0])
    return case, (expected + (0 if bias is None else bias[0].astype(float))).astype(result_type)


def exact_pass(role, layer, first, second):
    """A float32 pass on these two of x, w and y, in that order, and its result in float64."""
    known = dict(zip("xwy".replace(role, ""), (first, second), strict=True))
    with np.errstate(invalid="ignore"):
        if role == "w":
            expected = layer.weight_gradient(first, second)[None]
        else:
            known["w"] = known["w"][None]
            forward = role == "y"
            expected = (
                layer.forward(first, second) if forward else layer.data_gradient(second, first)
            )
    return as_pass(role, layer, {**known, role: expected}, np.float32), expected


def random_plan(rng, case, choices):
    """On a GPU of few SMs, a team takes several tiles even of a small problem."""
    device = dataclasses.replace(team.ASSUMED_DEVICE, sm_count=int(rng.choice([1, 2, 3, 7])))
    tilings = plan.ranked(case.dense_problem(), device)[:choices]
    return plan.Plan(tilings[rng.integers(len(tilings))])


def as_function(case, chosen, interpret=False):
    """A function that runs this plan, and its operands. It returns a list if there are several."""
    known = {name: array for name, array in case.arrays.items() if name != case.role}

    def f(first, second, third=None):
        arrays = {**case.arrays, **dict(zip(known, (first, second), strict=True))}
        more = {"slopes": case.slopes._replace(values=third)} if case.slopes else {"bias": third}
        traced = dataclasses.replace(case, arrays=arrays, **more)
        results = traced.run(chosen, team.Target(chosen.tiling.device, interpret))
        return results if len(results) > 1 else results[0]

    third = case.slopes.values if case.slopes else case.bias
    return f, [*known.values(), *([] if third is None else [third])]
