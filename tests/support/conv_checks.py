"""Runs a layer's passes, and checks them against the loops in NumPy."""

import functools

import jax
import numpy as np

import jaxgpuops as jgo
from tests.support.conv_oracle import Layer, widen, with_output_padding
from tests.support.helpers import assert_same, run, whole_numbers


def depthwise(batch, channels, sizes, taps, dilation=1):
    ones, reach = (1,) * len(sizes), [(n - 1) * dilation for n in taps]
    padding = tuple((n // 2, n - n // 2) for n in reach)
    return Layer(batch, channels, 1, 1, sizes, taps, ones, (dilation,) * len(sizes), padding, ones)


def operands_of(layer, make, rng, dtype):
    shapes = layer.x_shape, layer.w_shape, layer.w_shape[:1], layer.y_shape
    return [make(rng, shape, dtype) for shape in shapes]


def all_passes(x, w, bias, cotangent, **options):
    y, transpose = jax.vjp(lambda *operands: jgo.conv(*operands, **options), x, w, bias)
    return y, *transpose(cotangent)


def expected_passes(layer, x, w, bias, cotangent):
    return (
        layer.forward(x, w) + widen(bias),
        layer.data_gradient(cotangent, w),
        layer.weight_gradient(x, cotangent),
        widen(cotangent).reshape(-1, len(bias)).sum(0),
    )


def check_exactly(layer, implementation, dtype=np.float32):
    operands = operands_of(layer, whole_numbers, np.random.default_rng(0), dtype)
    results = run(all_passes, *operands, **layer.options, implementation=implementation)
    for result, expected in zip(results, expected_passes(layer, *operands), strict=True):
        assert_same(result, expected.astype(dtype))


def check_output_padding(layer, call):
    """Values and gradients of `conv_transpose`, at a size whose own convolution is longer."""
    padded = with_output_padding(layer, np.maximum(layer.stride, layer.dilation) - 1)
    x, w, _, y = operands_of(padded, whole_numbers, np.random.default_rng(0), np.float32)
    options = {**layer.options, "groups": layer.groups, "output_shape": padded.sizes}
    del options["boundary"]

    def passes(y, w, x, **how):
        result, transpose = jax.vjp(functools.partial(jgo.conv_transpose, **how), y, w)
        return result, *transpose(x)

    expected = padded.data_gradient(y, w), padded.forward(x, w), padded.weight_gradient(x, y)
    for result, values in zip(call(passes, y, w, x, **options), expected, strict=True):
        assert_same(result, values.astype(np.float32))


DILATED = [
    Layer(2, 2, 1, 2, (11,), (3,), (2,), (5,), ((4, 1),), (1,)),
    Layer(2, 1, 2, 3, (7, 8), (2, 3), (1, 2), (4, 3), ((1, 1), (2, 2)), (1, 1)),
    Layer(
        1, 3, 1, 1, (5, 4, 6), (2, 1, 2), (1, 1, 3), (3, 4, 2), ((0, 0), (1, 1), (2, 0)), (1,) * 3
    ),
]
