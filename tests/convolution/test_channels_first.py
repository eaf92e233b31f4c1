"""`conv_general_dilated` on channels-first data, and on the convolutions of JAX's own gradients."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax import lax

import jaxgpuops as jgo
from tests.support.conv_checks import depthwise
from tests.support.conv_oracle import random_layer
from tests.support.dense_cases import square
from tests.support.helpers import assert_same, run, whole_numbers
from tests.support.offline import compile_for_gpu


def passes(layer, convolution, x, w, y):
    geometry = layer.stride, layer.padding, layer.spread, layer.dilation
    result, transpose = jax.vjp(lambda x, w: convolution(x, w, *geometry, None, layer.groups), x, w)
    return result, *transpose(y)


def by_us(layer, *arrays, **how):
    return passes(layer, functools.partial(jgo.conv_general_dilated, **how), *arrays)


def by_jaxs_rules(layer, *arrays, **how):
    return jgo.accelerate(functools.partial(passes, layer, lax.conv_general_dilated), **how)(
        *arrays
    )


def check(layer, route, implementation, dtype="float32"):
    rng = np.random.default_rng(0)
    x, w, y = (whole_numbers(rng, s, dtype) for s in (layer.x_shape, layer.w_shape, layer.y_shape))
    arrays = (np.moveaxis(array, -1, 1) for array in (x, w, y))
    results = run(functools.partial(route, layer), *arrays, implementation=implementation)
    expected = layer.forward(x, w), layer.data_gradient(y, w), layer.weight_gradient(x, y)
    for result, values in zip(results, expected, strict=True):
        assert_same(result, np.moveaxis(values, -1, 1).astype(dtype))


@pytest.mark.quick(
    "interpret-0-by_us",
    "interpret-2-by_jaxs_rules",
    "reference-1-by_jaxs_rules",
    "reference-3-by_jaxs_rules",
)
@pytest.mark.parametrize("route", [by_us, by_jaxs_rules])
@pytest.mark.parametrize("seed", range(16))
def test_random_layers(seed, route, implementation):
    layer = random_layer(np.random.default_rng([seed, 6]), general=True)
    check(
        layer if seed % 4 == 3 else dataclasses.replace(layer, inputs=1, outputs=1),
        route,
        implementation,
    )


@pytest.mark.parametrize("route", [by_us, by_jaxs_rules])
def test_a_pointwise_layer_is_a_matrix_product(route):
    layer = square(2, 4, 8, 16, 1)
    check(layer, route, "reference")
    arrays = (
        jax.ShapeDtypeStruct((s[0], s[-1], *s[1:-1]), "bfloat16")
        for s in (layer.x_shape, layer.w_shape, layer.y_shape)
    )
    steps = jgo.explain(functools.partial(route, layer), *arrays, device="H100")
    assert len(steps) == 3 and all("needs no transposition" in step.reason for step in steps)


REAL_LAYERS = {
    "3x3": (depthwise(16, 144, (56, 56), (3, 3)), "float32"),
    "7x7": (depthwise(16, 96, (56, 56), (7, 7)), "bfloat16"),
    "odd": (depthwise(15, 143, (55, 57), (3, 3)), "float16"),
    "small": (depthwise(32, 576, (7, 7), (5, 5)), "bfloat16"),
    "dilated": (depthwise(8, 64, (64, 64), (3, 3), dilation=4), "bfloat16"),
    "strided": (
        dataclasses.replace(depthwise(8, 96, (112, 112), (3, 3)), stride=(2, 2)),
        "bfloat16",
    ),
    "1d": (dataclasses.replace(depthwise(4, 512, (4096,), (4,)), padding=((3, 0),)), "bfloat16"),
    "3d": (depthwise(2, 32, (16, 24, 32), (3, 3, 3)), "float32"),
    "image": (depthwise(2, 3, (200, 300), (15, 15)), "float32"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("route", [by_us, by_jaxs_rules])
@pytest.mark.parametrize("name", REAL_LAYERS)
def test_real_layers(name, route):
    check(REAL_LAYERS[name][0], route, "pallas", REAL_LAYERS[name][1])


def test_a_depthwise_layer_under_vmap_transposes_nothing():
    def gradients(x, w):
        def layer(w, image):  # As Equinox has it.
            return lax.conv_general_dilated(image[None], w, (1, 1), "SAME", feature_group_count=24)[
                0
            ]

        layer = jgo.accelerate(layer, implementation="pallas")
        y, transpose = jax.vjp(jax.vmap(layer, (None, 0)), w, x)
        return transpose(y)

    compiled = compile_for_gpu(gradients, ((16, 24, 56, 56), "float32"), ((24, 1, 3, 3), "float32"))
    assert " transpose(" not in compiled.as_text() and "conv_rolling" in compiled.as_text()


@pytest.mark.parametrize("numbers", [("NHWC", "HWIO", "NHWC"), ("NCHW", "HWIO", "NCHW")])
@pytest.mark.parametrize("inputs", [1, 4, 64])
def test_a_weight_gradient_is_recognised_and_a_transposition_is_shown(inputs, numbers):
    def loss(w, x):
        options = {"dimension_numbers": numbers, "feature_group_count": 64 // inputs}
        return jax.numpy.sin(lax.conv_general_dilated(x, w, (1, 1), "SAME", **options)).sum()

    shapes = (3, 3, inputs, 64), (32, 64, 64, 64)
    operands = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    steps = jgo.explain(jgo.accelerate(jax.grad(loss)), *operands, device="H100")
    assert [step.operation for step in steps] == ["conv", "conv_weight_gradient"]
    is_transposed = numbers[0] == "NCHW" and inputs > 1
    assert all(step.plan and ("transposition" in step.reason) == is_transposed for step in steps)
