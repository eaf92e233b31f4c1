"""Both FFT kernels must be right under any tiling, not only those that the planner prefers."""

import dataclasses
import math

import jax
import numpy as np
import pytest
import scipy.signal

from pallas_kernels import team
from pallas_kernels.filtering.fft import candidates, overlap_save, plan
from pallas_kernels.filtering.fft.tiling import Tiling
from pallas_kernels.filtering.problem import Window, describe
from tests.support import filter_oracle
from tests.support.helpers import assert_accurate, random


def correlated(x, taps, windows, fill=0):
    """By SciPy in 64 bits. An axis with no window broadcasts."""
    x, taps = (a.astype(np.promote_types(a.dtype, float)) for a in (x, taps))
    sliding = [axis for axis, window in enumerate(windows) if window]
    for axis in sliding:
        low, high, boundary = windows[axis]
        margins = [(low, high) if a == axis else (0, 0) for a in range(x.ndim)]
        mode = filter_oracle.BOUNDARIES.get(boundary, "constant")
        x = np.pad(x, margins, mode, **({"constant_values": fill} if mode == "constant" else {}))
    full = scipy.signal.fftconvolve(x, np.flip(taps, sliding), axes=sliding)
    valid = [
        slice(n - 1, size) if w else slice(None)
        for n, size, w in zip(taps.shape, x.shape, windows, strict=True)
    ]
    return full[tuple(valid)]


def check(tiling, target, x, taps, windows, fill=0):
    result = jax.jit(lambda x, taps: plan.correlate(tiling, target, x, taps, fill))(x, taps)
    expected = correlated(x, taps, windows, fill)
    assert_accurate(result.reshape(expected.shape), expected)


def random_problem(rng, rank):
    """Some axes slide, as a filter's or as its gradient's, among batch axes of every kind."""
    longest, columns = {1: 3000, 2: 70, 3: 20}[rank], []
    for _ in range(rank):
        size = int(rng.choice([rng.integers(4, longest), 2 ** rng.integers(3, 6)]))
        halo = int(rng.integers(1, max(longest // 5, 5)))
        low, high = [(halo // 2, halo - halo // 2), (halo, halo), (0, halo)][rng.integers(3)]
        taps = halo + 1 if rng.random() < 0.7 else size + low + high - halo
        columns.append(
            (size, taps, Window(low, high, str(rng.choice(list(filter_oracle.BOUNDARIES)))))
        )
    for n in rng.integers(2, 6, rng.integers(3)).tolist():
        kinds = (n, 1, None), (n, n, None), (1, n, None), (n, n, Window(0, 0))
        columns.insert(rng.integers(len(columns) + 1), kinds[rng.integers(4)])
    return zip(*columns, strict=True)


@pytest.mark.quick("interpret-0", "interpret-1", "interpret-5")
@pytest.mark.races
@pytest.mark.parametrize("seed", range(24))
def test_random_tilings(seed, target, monkeypatch):
    if seed % 5 == 0:
        monkeypatch.setattr(team, "index_type", lambda *_: np.dtype(np.int64))
    rng = np.random.default_rng(seed)
    shape, taps_shape, windows = random_problem(rng, 1 + seed % 3)
    dtype = np.dtype(rng.choice(["float32", "float32", "float64", "complex64", "complex128"]))
    x, taps, fill = random(rng, shape, dtype), random(rng, taps_shape, dtype), seed % 4 // 3 * 2
    # Few SMs, so that teams share a block and take several jobs.
    target = dataclasses.replace(target, device=dataclasses.replace(target.device, sm_count=2))
    tilings = list(candidates.fitting(describe(x, taps, windows, dtype), not fill, target.device))
    tilings = [t for t in tilings if t.crosses == bool(seed % 2)] or tilings
    tilings = sorted(tilings, key=lambda t: t.jobs * t.turns)[: len(tilings) // 2 + 1]
    check(tilings[rng.integers(len(tilings))], target, x, taps, windows, fill)


def full(taps):
    return Window(taps - 1, taps - 1, "constant")


# The shapes of the data and the filter, the windows, and the tiling's arguments.
LARGEST = {
    "a long row": ((70_000,), (5000,), [full(5000)], ((32768,), 0, 32)),
    "a filter as long as the data": ((8192,), (8192,), [full(8192)], ((16384,), 0, 32)),
    "one period": ((90, 512), (27, 27), [Window(13, 13, "wrap")] * 2, ((64, 512), 0, 32)),
    "a cube": ((40, 30, 30), (9, 9, 9), [Window(4, 4, "mirror")] * 3, ((32, 32, 32), 2, 32)),
    "parked": ((300, 200), (300, 200), [Window(9, 9)] * 2, ((128, 256), 1, 32, True, 2)),
    "parked, one piece": ((300, 200), (30, 20), [Window(9, 9)] * 2, ((256, 128), 0, 32, True)),
}


@pytest.mark.quick("interpret-parked-float32", "interpret-one period-float32")
@pytest.mark.races
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LARGEST)
def test_the_largest_transforms(name, dtype, target):
    shape, taps_shape, windows, (lengths, packed, points, *rest) = LARGEST[name]
    if dtype == "float64":
        points //= 2
        lengths = tuple(
            n // 2 if a == packed and math.prod(lengths) > 2**14 else n
            for a, n in enumerate(lengths)
        )
    rng = np.random.default_rng(0)
    x, taps = random(rng, shape, dtype), random(rng, taps_shape, dtype)
    tiling = Tiling(describe(x, taps, windows, x.dtype), True, lengths, packed, points, *rest)
    if not tiling.teams_per_sm(target.device):
        pytest.skip("this GPU has too little shared memory")
    check(tiling, target, x, taps, windows)


@pytest.mark.quick("interpret-float32-1")
@pytest.mark.parametrize(("dtype", "packed"), [("float32", 1), ("complex64", None)])
def test_spectra_made_in_lax_are_the_kernel_s(dtype, packed, target):
    rng = np.random.default_rng(0)
    x, taps = random(rng, (3, 99, 5, 6), dtype), random(rng, (3, 9, 1, 6), dtype)
    problem = describe(x, taps, [None, full(9), None, None], x.dtype)
    tiling = Tiling(problem, True, (1, 128, 2, 4), packed, 16)
    by_kernel = jax.jit(lambda taps: overlap_save.spectra_of(tiling, target, taps))(taps)
    np.testing.assert_allclose(overlap_save.spectra_in_lax(tiling, taps), by_kernel, atol=1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_every_plan_can_launch_and_keeps_its_memory_small(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    few, many = (np.exp(rng.uniform(0.7, top / rank, rank)).astype(int) for top in (7, 18))
    taps, outputs = (few, many) if seed % 2 else (many, few)
    dtype = np.dtype(rng.choice(["float16", "float32", "float64", "complex128"]))
    data, filter = (jax.ShapeDtypeStruct(s.tolist(), dtype) for s in (taps + outputs - 1, taps))
    problem, device = (
        describe(data, filter, [Window(0, 0)] * rank, dtype),
        team.named_device(["H100", "L4"][seed % 3 // 2]),
    )
    tiling = plan.best(problem, True, device)
    assert 0 < tiling.teams_per_sm(device) * tiling.policy.shared_bytes <= device.max_shared_bytes
    partial_bytes = tiling.splits * math.prod(problem.result_shape) * problem.sum_type.itemsize
    assert tiling.splits == 1 or partial_bytes <= max(2 * problem.total_bytes, 2**20)
