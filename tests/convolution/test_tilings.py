"""Every kernel under random tilings: the planner picks few of them for a problem this small."""

import dataclasses
import math

import jax
import numpy as np
import pytest

from pallas_kernels.convolution.general import direct, rolling
from pallas_kernels.convolution.general.problem import describe
from pallas_kernels.convolution.general.tiling import (
    Cut,
    DirectTiling,
    RollingTiling,
    output_step,
    rolling_step,
)
from pallas_kernels.convolution.problem import Axis
from pallas_kernels.convolution.slopes import Slopes
from tests.support.conv_oracle import long_layer, random_layer, spoil
from tests.support.helpers import assert_same, whole_numbers

pytestmark = pytest.mark.races


def divisor(rng, count):
    return int(rng.choice([d for d in range(1, count + 1) if count % d == 0]))


def up_to(rng, most):
    return int(rng.integers(1, most + 1))


def case(rng, usable=lambda layer: True, draw=random_layer):
    """A layer, its problem, and its arrays with the weights as the kernels take them."""
    while not usable(layer := draw(rng, general=rng.random() < 0.4)):
        pass
    dtype = rng.choice(["float32", "bfloat16"])
    x, w, y = (whole_numbers(rng, s, dtype) for s in (layer.x_shape, layer.w_shape, layer.y_shape))
    bias = whole_numbers(rng, (1, w.shape[0]), dtype)
    lows = [low for low, _ in layer.padding]
    columns = layer.sizes, layer.taps, y.shape[1:-1], layer.stride, layer.dilation, lows
    axes = [Axis(*row, layer.boundary) for row in zip(*columns, layer.spread, strict=True)]
    return layer, axes, x, w, y, bias


def forward_problem(layer, axes, x, w, y, bias):
    operands = {"data": x, "filter": np.moveaxis(w, 0, -1)[None], "bias": bias}
    result = y.astype(np.float32)
    problem = describe(x, operands["filter"], result, bias, axes, layer.groups)
    return problem, operands, (layer.forward(x, w) + bias[0].astype(float)).astype(np.float32)


def gradient_problem(layer, axes, x, w, y, _):
    expected = np.moveaxis(layer.weight_gradient(x, y), 0, -1)[None].astype(np.float32)
    return describe(x, expected, y, None, axes, layer.groups), expected


def direct_tiling(rng, problem, staged):
    cuts, ragged = [], int(rng.choice(problem.spatial))
    for a, axis in enumerate(problem.axes):
        if a in problem.spatial:
            run = up_to(rng, min(axis.outputs, 3))
            step = output_step(axis) * up_to(rng, 2) if run > 1 else 1
            chunk = up_to(rng, min(axis.taps, 4)) if a == ragged else 1
            if axis.taps <= 3 and axis.spread == 1 and rng.random() < 0.5:
                chunk = axis.taps
        else:
            run, step, chunk = divisor(rng, axis.outputs), 1, divisor(rng, axis.taps)
        parts = up_to(rng, 3) if axis.taps > chunk and rng.random() < 0.3 else 1
        block = up_to(rng, min(Cut(run, step).tiles(axis), 3))
        cuts.append(Cut(run, step, chunk, block, parts))
    return DirectTiling(problem, tuple(cuts), staged)


def rolling_tiling(rng, problem, splits):
    cuts, rows = [], 1
    for a, axis in enumerate(problem.axes):
        if a not in problem.spatial:
            cuts.append(Cut(divisor(rng, axis.outputs) if a else 1))
            continue
        run = up_to(rng, 2) * axis.spread
        if a == problem.spatial[0]:
            rows, run = run, run * up_to(rng, 8)
        cuts.append(Cut(run, rolling_step(axis)))
    return RollingTiling(problem, tuple(cuts), rows, splits)


def can_roll(layer):
    one_rate = all(1 in pair for pair in zip(layer.stride, layer.spread, strict=True))
    return one_rate and math.prod(layer.w_shape) <= 400


@pytest.mark.quick("interpret-2-True", "interpret-6-True", "interpret-7-False", "interpret-9-False")
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_direct(seed, staged, target):
    rng = np.random.default_rng([seed, staged])
    problem, operands, expected = forward_problem(*case(rng))
    tiling = direct_tiling(rng, problem, staged)
    result = jax.jit(lambda operands: direct.convolve(tiling, target, operands))(operands)
    assert_same(result[0], expected.ravel())


@pytest.mark.quick(
    "interpret-0-False", "interpret-1-False", "interpret-6-True", "interpret-7-False"
)
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_direct_weight_gradient(seed, staged, target):
    rng = np.random.default_rng([seed, staged, 1])
    _, _, x, _, y, _ = arrays = case(rng)
    if seed % 2:
        spoil(rng, x)
    problem, expected = gradient_problem(*arrays)
    tiling = direct_tiling(rng, problem.for_filter(), staged)
    result = jax.jit(lambda x, y: direct.convolve(tiling, target, {"data": x, "filter": y}))(x, y)
    assert_same(result[0], expected.ravel())


@pytest.mark.quick("interpret-2", "interpret-3", "interpret-8", "interpret-12")
@pytest.mark.parametrize("seed", range(16))
def test_direct_with_long_taps_in_chunks_and_parts(seed, target):
    rng = np.random.default_rng([seed, 4])
    problem, operands, expected = forward_problem(*case(rng, draw=long_layer))
    cuts = [Cut()] * len(problem.axes)
    step, chunk, parts = output_step(problem.axes[1]), 1 + up_to(rng, 4), 1 + up_to(rng, 3)
    cuts[1] = Cut(up_to(rng, 3), step, chunk, parts=parts)
    tiling = DirectTiling(problem, tuple(cuts))
    result = jax.jit(lambda operands: direct.convolve(tiling, target, operands))(operands)
    assert_same(result[0], expected.ravel())


@pytest.mark.quick("interpret-1", "interpret-2", "interpret-3", "interpret-9")
@pytest.mark.parametrize("seed", range(16))
def test_rolling(seed, target):
    rng = np.random.default_rng([seed, 2])
    problem, operands, expected = forward_problem(*case(rng, can_roll))
    tiling = rolling_tiling(rng, problem, 0)
    result = jax.jit(lambda operands: rolling.convolve(tiling, target, operands))(operands)
    assert_same(result[0], expected.ravel())


@pytest.mark.quick("interpret-7", "interpret-8")
@pytest.mark.parametrize("seed", range(12))
def test_rolling_weight_gradient(seed, target):
    rng = np.random.default_rng([seed, 3])
    _, _, x, _, y, _ = arrays = case(rng, can_roll)
    if seed % 3:
        spoil(rng, x)
    problem, expected = gradient_problem(*arrays)
    tiling = rolling_tiling(rng, problem, int(rng.choice([1, 2, 5, 70])))
    result = jax.jit(lambda x, y: rolling.filter_gradient(tiling, target, x, y))(x, y)
    assert_same(result[0], expected.ravel())


def planar_layer(rng, general):
    """With rows that wide accesses divide, mostly."""
    layer = random_layer(rng, general)
    sizes = *layer.sizes[:-1], int(rng.choice([8, 12, 16, 24, 9]))
    padding = (
        *layer.padding[:-1],
        (low := up_to(rng, 4), max((layer.taps[-1] - 1) * layer.dilation[-1] - low, 0)),
    )
    return dataclasses.replace(layer, groups=1, inputs=1, outputs=1, sizes=sizes, padding=padding)


def planar_tiling(rng, problem, splits):
    tiling, last = rolling_tiling(rng, problem, splits), problem.spatial[-1]
    cut = Cut(int(rng.choice([2, 4, 8])) * problem.axes[last].spread)
    return dataclasses.replace(tiling, cuts=(*tiling.cuts[:last], cut, *tiling.cuts[last + 1 :]))


def has_outputs(layer):
    return can_roll(layer) and len(layer.sizes) > 1 and 0 not in layer.y_shape


@pytest.mark.quick("interpret-0", "interpret-1")
@pytest.mark.parametrize("seed", range(16))
def test_rolling_along_planes(seed, target):
    rng = np.random.default_rng([seed, 5])
    problem, operands, expected = forward_problem(*case(rng, has_outputs, planar_layer))
    tiling = planar_tiling(rng, problem, 0)
    result = jax.jit(lambda operands: rolling.convolve(tiling, target, operands))(operands)
    assert_same(result[0], expected.ravel())


@pytest.mark.quick("interpret-rolling-1", "interpret-planar-0", "interpret-direct-2")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kernel", ["rolling", "planar", "direct"])
def test_weight_gradients_with_slopes(kernel, seed, target):
    rng = np.random.default_rng([seed, 6])
    draws = {
        "rolling": [can_roll],
        "planar": [has_outputs, planar_layer],
        "direct": [lambda layer: max(layer.spread) == 1],
    }
    layer, axes, x, w, y, _ = case(rng, *draws[kernel])
    slopes = whole_numbers(rng, y.shape, y.dtype)
    products, y = y * slopes, np.where(slopes == 0, np.nan, y).astype(y.dtype)
    if seed % 3 == 1:
        spoil(rng, x)
    problem, expected = gradient_problem(layer, axes, x, w, products, None)
    problem = dataclasses.replace(problem, has_slopes=True)
    if kernel == "direct":
        tiling = direct_tiling(rng, problem.for_filter(), seed % 2 == 1)
    else:
        make = planar_tiling if kernel == "planar" else rolling_tiling
        tiling = make(rng, problem, int(rng.choice([1, 3, 32, 64])))

    @jax.jit
    def gradients(x, y, slopes):
        if kernel == "direct":
            return direct.convolve(
                tiling, target, {"data": x, "filter": y}, None, Slopes(slopes, True)
            )
        return rolling.filter_gradient(tiling, target, x, y, Slopes(slopes, True))

    weights, bias, stored = gradients(x, y, slopes)
    assert_same(weights, expected.ravel())
    assert_same(bias, products.reshape(-1, y.shape[-1]).sum(0, np.float32))
    assert_same(stored, products)
