"""`jaxgpuops.signal` beside `scipy.signal`."""

import numpy as np
import pytest
import scipy.signal

import jaxgpuops as jgo
from tests.support.filter_oracle import MODES
from tests.support.helpers import assert_same, random, run, whole_numbers

TYPES = "float32", "complex64", "int32"


def operands(rng, rank, mode, dtype):
    """Either may be the larger. Their products are exact."""
    shapes = rng.integers(1, 8, (2, rank))
    if mode == "valid":
        shapes = rng.permutation(np.sort(shapes, 0))
    arrays = [whole_numbers(rng, shape, dtype) for shape in shapes]
    return [x + 1j * whole_numbers(rng, x.shape) if dtype == "complex64" else x for x in arrays]


@pytest.mark.quick("reference-correlate-full", "interpret-convolve-same")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_any_rank(name, mode, implementation):
    for seed in range(1 if implementation == "interpret" else 6):
        rng = np.random.default_rng([seed, *(name + mode).encode()])
        a, b = operands(rng, rng.integers(1, 4), mode, TYPES[seed % 3])
        result = run(getattr(jgo.signal, name), a, b, mode=mode, implementation=implementation)
        assert_same(result, getattr(scipy.signal, name)(a, b, mode, method="direct"))


@pytest.mark.quick(
    "reference-convolve2d-full",
    "reference-correlate2d-valid",
    "interpret-convolve2d-full",
    "interpret-convolve2d-same",
)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
def test_matrices(name, mode, implementation):
    boundaries = ["symm", "fill", "wrap", "pad", "circular", "symmetric"]
    for seed, boundary in enumerate(boundaries[: 1 if implementation == "interpret" else None]):
        rng = np.random.default_rng([seed, *(name + mode).encode()])
        a, b = operands(rng, 2, mode, TYPES[(seed + 1) % 3])
        options = {"mode": mode, "boundary": boundary, "fillvalue": 2}
        result = run(getattr(jgo.signal, name), a, b, implementation=implementation, **options)
        assert_same(result, getattr(scipy.signal, name)(a, b, **options))


@pytest.mark.parametrize("seed", range(18))
def test_fftconvolve_broadcasts_on_other_axes(seed):
    rng, mode = np.random.default_rng(seed), MODES[seed % 3]
    a, b = operands(rng, 3, mode, TYPES[seed // 3 % 2])
    axes = [int(axis) for axis in rng.permutation(3)[: rng.integers(1, 4)]]
    for axis in {0, 1, 2} - set(axes):
        sizes = [(1, 3), (4, 1), (2, 2)][rng.integers(3)]
        a, b = (x.take(range(n), axis, mode="wrap") for x, n in zip((a, b), sizes, strict=True))
    result, expected = (m.fftconvolve(a, b, mode, axes) for m in (jgo.signal, scipy.signal))
    np.testing.assert_allclose(result, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("method", ["fft", "auto"])
def test_every_method_is_exact_for_integers_and_close_for_floats(method):
    rng = np.random.default_rng(0)
    a, b = random(rng, 900, "int32"), random(rng, 700, "int32")
    assert_same(jgo.signal.convolve(a, b, method=method), np.convolve(a, b))
    a, b = random(rng, 900, "float32"), random(rng, 700, "float32")
    result = jgo.signal.correlate(a, b, method=method)
    np.testing.assert_allclose(result, np.correlate(a, b, "full"), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "a", "b", "mode", "expected"),
    [
        ("convolve", [1, 2, 3, 4], [1, 10], "same", [1, 12, 23, 34]),
        ("correlate2d", [[1, 2, 3, 4]], [[1, 10]], "same", [[21, 32, 43, 4]]),
        ("convolve", [1, 2], [1, 10, 100, 1000], "valid", [12, 120, 1200]),
    ],
)
def test_centres_and_swaps(name, a, b, mode, expected, any_implementation):
    result = run(getattr(jgo.signal, name), a, b, mode=mode, implementation=any_implementation)
    assert result.tolist() == expected


def test_a_nan_stays_local_whichever_array_is_smaller(implementation):
    long, short = np.float32([1, 2, np.nan, 4, 5, 6]), np.float32([1, 0])
    for a, b in (long, short), (short, long), (long[1:4], np.ones(5, np.float32)):
        result = run(jgo.signal.convolve, a, b, implementation=implementation)
        assert_same(result, np.convolve(a, b))


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
def test_a_small_matrix_may_come_first(name, implementation):
    rng = np.random.default_rng(0)
    a, b = (whole_numbers(rng, s) + 1j * whole_numbers(rng, s) for s in [(2, 3), (9, 8)])
    result = run(getattr(jgo.signal, name), a, b, implementation=implementation)
    assert_same(result, getattr(scipy.signal, name)(a, b))


def test_scalars_integers_and_empty_arrays():
    assert jgo.signal.convolve(2, 3).item() == jgo.signal.fftconvolve(2, 3).item() == 6
    assert jgo.signal.correlate(1j, 1j) == 1
    assert jgo.signal.fftconvolve([1, 2], [3, 4]).dtype == np.float32
    assert jgo.signal.fftconvolve([], [1.0, 2.0]).shape == (0,)
