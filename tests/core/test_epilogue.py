"""A function planted in the epilogue meets each result of every kernel exactly once."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.signal

from pallas_kernels import team
from pallas_kernels.convolution.general import direct, rolling
from pallas_kernels.convolution.general import problem as general
from pallas_kernels.convolution.general.tiling import Cut, DirectTiling, RollingTiling
from pallas_kernels.convolution.problem import Axis
from pallas_kernels.convolution.tensor_core import plan as tensor_core
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.filtering import problem as direct_filter
from pallas_kernels.filtering.direct import global_memory, tiled
from pallas_kernels.filtering.direct.tiling import Tiling
from pallas_kernels.filtering.fft import plan as fft
from pallas_kernels.filtering.fft import tiling as fft_tiling
from pallas_kernels.filtering.problem import Window
from pallas_kernels.filtering.separable import candidates, fused
from pallas_kernels.filtering.separable import problem as separable
from pallas_kernels.filtering.stencil import kernel as stencil
from pallas_kernels.filtering.stencil import plan as stencil_plan
from tests.support.dense_cases import as_function, as_pass, square
from tests.support.helpers import assert_same

NARROW, WIDE = np.dtype("bfloat16"), np.dtype(np.float32)


def planted(sums):
    """It shows a second call, a partial sum, a missing bias, and bits lost to early rounding."""
    return (3 * ((sums + 2**20 + 0.5).astype(np.int32) & 15) + 1).astype(np.float32)


@pytest.fixture(autouse=True)
def _plant(monkeypatch):
    finish = Epilogue.finish
    monkeypatch.setattr(Epilogue, "finish", lambda *args: planted(finish(*args)))


def numbers(*shapes, dtype=NARROW):
    """Their sums of products are exact in float32, and mostly not in bfloat16."""
    rng = np.random.default_rng(0)
    return [rng.integers(-40, 41, shape).astype(dtype) for shape in shapes]


def check(result, sums):
    assert (sums.astype(NARROW).astype(float) != sums).any()
    assert_same(np.ravel(result), planted(sums).astype(NARROW).ravel())


@pytest.mark.parametrize(
    ("kernel", "run", "tap_threads", "piece", "splits"),
    [
        pytest.param(tiled, 1, 1, 6, 1, id="tiled"),
        pytest.param(tiled, 2, 3, 6, 1, id="tiled, split in a team"),
        pytest.param(global_memory, 1, 1, 2, 1, id="global"),
        pytest.param(global_memory, 1, 1, 2, 3, id="global, split"),
    ],
)
def test_direct_filters(kernel, run, tap_threads, piece, splits, target):
    x, taps = numbers(30, 6)
    problem = direct_filter.describe(x, taps, [Window(0, 0)], NARROW)
    tiling = Tiling(problem, 128, 0, run, 1, (16,), (tap_threads,), (piece,), splits=splits)
    result = jax.jit(lambda x, taps: kernel.correlate(tiling, target, x, taps, 0))(x, taps)
    check(result, np.correlate(x.astype(float), taps.astype(float)))


@pytest.mark.parametrize("how", [(), (True,), (True, 2)], ids=["fused", "cross", "cross, split"])
def test_transforms(how, target):
    x, taps = numbers(1100, 1080 if len(how) == 2 else 6)
    problem = direct_filter.describe(x, taps, [Window(0, 0)], NARROW)
    tiling = fft_tiling.Tiling(problem, True, (1024,), 0, 16, *how)
    result = jax.jit(lambda x, taps: fft.correlate(tiling, target, x, taps, 0))(x, taps)
    check(result, np.correlate(x.astype(float), taps.astype(float)))


def test_stencils(target):
    x, taps = numbers(30, 6)
    problem = direct_filter.describe(x, taps, [Window(0, 0)], NARROW)
    tiling = stencil_plan.plan(problem, tuple(range(6)), False).tiling
    result = jax.jit(lambda x, taps: stencil.correlate(tiling, target, x, taps, 0))(x, taps)
    check(result, np.correlate(x.astype(float), taps.astype(float)))


def test_the_fused_filter(target):
    x, *filters = numbers((6, 9), (1, 2), (1, 3), dtype=WIDE)
    problem = separable.describe(x, (2, 3), [Window(0, 0)] * 2, WIDE, NARROW)
    tiling = next(candidates.layouts(problem, target.device))
    result = jax.jit(lambda x: fused.correlate(tiling, target, x, filters))(x)
    check(result, scipy.signal.correlate2d(x, np.outer(*filters), "valid"))


LAYER = square(2, 7, 2, 2, 3, rank=1)
AXES = [Axis(7, 3, 7, low=1)]


@pytest.mark.parametrize("kernel", ["global", "global, split", "tiled", "rolling"])
def test_general_layers(kernel, target):
    x, w, y, bias = numbers(LAYER.x_shape, LAYER.w_shape, LAYER.y_shape, (1, 2))
    operands = {"data": x, "filter": np.moveaxis(w, 0, -1)[None], "bias": bias}
    problem = general.describe(x, operands["filter"], y, bias, AXES, 1)
    cuts = Cut(), Cut(4, parts=3 if "split" in kernel else 1), Cut(), Cut(), Cut()
    if kernel == "rolling":
        convolve, tiling = rolling.convolve, RollingTiling(problem, cuts)
    else:
        convolve, tiling = direct.convolve, DirectTiling(problem, cuts, kernel == "tiled")
    result = jax.jit(lambda operands: convolve(tiling, target, operands)[0])(operands)
    check(result, LAYER.forward(x, w) + bias[0].astype(float))


@pytest.mark.parametrize("splits", [1, 3])
def test_the_rolling_gradient(splits, target):
    x, y = numbers(LAYER.x_shape, LAYER.y_shape)
    sums = np.moveaxis(LAYER.weight_gradient(x, y), 0, -1)[None]
    problem = general.describe(x, sums.astype(NARROW), y, None, AXES, 1)
    tiling = RollingTiling(problem, (Cut(), Cut(4), Cut(), Cut(), Cut()), splits=splits)
    check(jax.jit(lambda x, y: rolling.filter_gradient(tiling, target, x, y)[0])(x, y), sums)


@pytest.mark.parametrize(
    ("role", "dtype", "sm_count"),
    [("y", NARROW, 1), ("w", NARROW, 1), ("w", NARROW, 3), ("w", WIDE, 1)],
    ids=["forward", "gradient", "gradient, split", "gradient, rounded after the kernel"],
)
def test_tensor_cores(role, dtype, sm_count, target):
    if not (target.interpret or target.has_tensor_cores):
        pytest.skip("these kernels are for sm_90")
    layer = square(2, 16, 16, 16, 1)
    shapes = layer.x_shape, (1, *layer.w_shape), layer.y_shape, (1, 16)
    x, w, y, bias = numbers(*shapes, dtype=dtype)
    case = as_pass(role, layer, {"x": x, "w": w, "y": y}, NARROW, bias if role == "y" else None)
    device = dataclasses.replace(team.ASSUMED_DEVICE, sm_count=sm_count)
    tilings = tensor_core.ranked(case.dense_problem(), device)
    tiling = next(t for t in tilings if (t.epilogue.splits > 1) == (sm_count > 1))
    f, operands = as_function(case, tensor_core.Plan(tiling), target.interpret)
    result = (f if target.interpret else jax.jit(f))(*operands)
    biased = layer.forward(x, w[0]) + bias[0].astype(float)
    check(result, biased if role == "y" else layer.weight_gradient(x, y))
