"""The fused kernel must be right under any tiling, and the planner must fuse where that pays."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import scipy.ndimage

import jaxgpuops as jgo
from pallas_kernels import team
from pallas_kernels.filtering.problem import Window
from pallas_kernels.filtering.separable import candidates, fused
from pallas_kernels.filtering.separable.plan import best_tiling
from pallas_kernels.filtering.separable.problem import describe
from tests.support import filter_oracle
from tests.support.helpers import assert_same, run, whole_numbers


@pytest.mark.quick("interpret-0", "interpret-2", "interpret-3", "interpret-9")
@pytest.mark.races
@pytest.mark.parametrize("seed", range(12))
def test_random_tilings(seed, target, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(team, "index_type", lambda *_: np.dtype(np.int64))
    rng = np.random.default_rng(seed)
    rank = 2 + seed % 3
    axes = sorted(rng.permutation(rank)[: min(rank, 2 + seed % 2)])
    data_type, dtype = map(np.dtype, ["ff", "dd", "bi", "ef"][seed % 4])
    x = whole_numbers(rng, rng.integers(2, [90, 30, 12][rank - 2], rank), data_type)
    filters = [whole_numbers(rng, rng.integers(2, 8), dtype) for _ in axes]
    taps, windows, expected = [1] * rank, [None] * rank, x.astype(dtype)
    for axis, filter in zip(axes, filters, strict=True):
        n, boundary = len(filter), str(rng.choice(list(filter_oracle.BOUNDARIES)))
        taps[axis], windows[axis] = n, Window(n - 1, n - 1, boundary)
        expected = filter_oracle.correlate(expected, filter, axes=[axis], boundary=boundary)

    layouts = list(candidates.layouts(describe(x, taps, windows, dtype, dtype), target.device))
    layout = layouts[rng.integers(len(layouts))]
    tile = int(rng.integers(3, 40)), *layout.tile[1:]
    tiling = candidates.with_padding(dataclasses.replace(layout, tile=tile))
    result = jax.jit(lambda x: fused.correlate(tiling, target, x, [f[None] for f in filters]))(x)
    assert_same(result, expected.ravel())


@pytest.mark.parametrize("seed", range(12))
def test_every_tiling_can_launch(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = int(rng.integers(2, 6)), np.dtype(rng.choice(["float32", "float64", "int64"]))
    shape = np.exp(rng.uniform(0, 24 / rank, rank)).astype(int).tolist()
    axes = rng.permutation(rank)[: 2 + seed % 2]
    taps = [int(rng.integers(2, 50)) if axis in axes else 1 for axis in range(rank)]
    windows = [Window(n // 2, (n - 1) // 2, "wrap") if n > 1 else None for n in taps]
    problem = describe(jax.ShapeDtypeStruct(shape, dtype), taps, windows, dtype, dtype)
    device = team.named_device(["H100", "L4"][seed // 2 % 2])
    tiling = best_tiling(problem, device)
    assert tiling or len(problem.filtered) == 3  # Two axes always fit.
    if tiling:
        tiling.policy.resolved(device)


@pytest.mark.parametrize(
    ("shape", "sigma", "launches"),
    [
        ((16, 2048, 2048), (0, 2, 2), 1),
        ((383, 385, 387), 1, 1),
        ((8, 1080, 1920, 3), (0, 3, 3, 0), 1),
        ((64, 64, 64, 64), 0.5, 2),
        ((200, 512, 512), (30, 1, 1), 2),
        ((4096, 4096), 30, 2),
    ],
)
def test_short_filters_share_a_launch(shape, sigma, launches):
    smooth = functools.partial(jgo.ndimage.gaussian_filter, sigma=sigma)
    (step,) = jgo.explain(smooth, jax.ShapeDtypeStruct(shape, np.float32), device="H100")
    assert len(step.kernel.split("+")) == launches
    assert ("fused" in step.kernel) == (sigma != 30)


@pytest.mark.quick("interpret-long")
@pytest.mark.parametrize("sigma", [(0.4, 0.4, 7), (0.5, 0.1, 0.5)], ids=["long", "one tap"])
def test_fused_and_single_passes_in_one_plan(sigma, kernel_implementation):
    x = np.random.default_rng(0).standard_normal((6, 9, 20), np.float32)
    smooth = functools.partial(jgo.ndimage.gaussian_filter, sigma=sigma)
    assert "+" in jgo.explain(smooth, x, implementation="pallas", device="H100")[0].kernel
    result = run(smooth, x, implementation=kernel_implementation)
    np.testing.assert_allclose(result, scipy.ndimage.gaussian_filter(x, sigma), atol=1e-6)
