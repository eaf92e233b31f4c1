"""`correlate` and `convolve` beside NumPy and SciPy, over geometry and types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import jaxgpuops as jgo
from tests.support import filter_oracle
from tests.support.filter_oracle import BOUNDARIES, MODES
from tests.support.helpers import assert_same, random, run, whole_numbers


@pytest.mark.quick("reference-10", "reference-11", "reference-12", "interpret-5")
@pytest.mark.parametrize("seed", range(14))
def test_random_geometry(seed, implementation):
    rng = np.random.default_rng(seed)
    shape, taps, options = filter_oracle.random_geometry(rng)
    x, kernel = whole_numbers(rng, shape), whole_numbers(rng, taps)
    result = run(jgo.correlate, x, kernel, implementation=implementation, **options)
    assert_same(result, filter_oracle.correlate(x, kernel, **options))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["correlate", "convolve"])
def test_centring_flipping_and_conjugation_are_scipys(name, mode):
    rng = np.random.default_rng(0)
    x, kernel = random(rng, (7, 8), "complex64"), random(rng, (4, 3), "complex64")
    expected = getattr(scipy.signal, name)(x, kernel, mode, method="direct")
    np.testing.assert_allclose(getattr(jgo, name)(x, kernel, mode), expected, atol=1e-5)


@pytest.mark.quick("reference-constant", "reference-mirror", "reference-wrap", "interpret-nearest")
@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.races
def test_boundaries_are_scipys_over_several_tiles(boundary, implementation):
    rng = np.random.default_rng(0)
    x, kernel = whole_numbers(rng, (70, 301)), whole_numbers(rng, (5, 3))
    result = run(
        jgo.correlate,
        x,
        kernel,
        mode="same",
        boundary=boundary,
        fill_value=2,
        implementation=implementation,
    )
    assert_same(result, scipy.ndimage.correlate(x, kernel, mode=boundary, cval=2))


@pytest.mark.quick("reference-reflect", "reference-wrap", "interpret-nearest")
@pytest.mark.parametrize("boundary", list(BOUNDARIES)[1:])
def test_a_boundary_extends_as_far_as_the_filter_needs(boundary, implementation):
    rng = np.random.default_rng(0)
    x, kernel = whole_numbers(rng, (1, 2, 3)), whole_numbers(rng, (3, 7, 14))
    result = run(jgo.correlate, x, kernel, boundary=boundary, implementation=implementation)
    assert_same(result, filter_oracle.correlate(x, kernel, boundary=boundary))


@pytest.mark.quick(
    "reference-int8-uint8-None-int16",
    "reference-uint32-int8-int64-int64",
    "reference-bfloat16-bfloat16-float32-float32",
    "interpret-float64-float64-float16-float16",
)
@pytest.mark.parametrize(
    ("data", "filter", "preferred", "result"),
    [
        *((t, t, None, t) for t in ("bool", "int8", "uint16", "uint32", "int64")),
        *((t, t, None, t) for t in ("float16", "bfloat16", "float64", "complex64", "complex128")),
        ("uint8", "float32", None, "float32"),
        ("int8", "uint8", None, "int16"),
        ("float32", "complex64", None, "complex64"),
        ("bool", "bool", "int32", "int32"),
        ("uint32", "int8", "int64", "int64"),
        ("bfloat16", "bfloat16", "float32", "float32"),
        ("float64", "float64", "float16", "float16"),
    ],
)
def test_types(data, filter, preferred, result, implementation, x64):
    rng = np.random.default_rng(0)
    x, kernel = random(rng, (9, 37), data), random(rng, (2, 3), filter)
    options = {"mode": "same", "fill_value": 1}
    actual = run(
        jgo.convolve,
        x,
        kernel,
        preferred_element_type=preferred,
        implementation=implementation,
        **options,
    )
    inexact = jnp.issubdtype(result, np.inexact)
    wide = np.complex128 if inexact else np.int64
    expected = filter_oracle.correlate(x.astype(wide), np.flip(kernel).astype(wide), **options)
    if not inexact:
        assert_same(actual, expected.astype(result))
        return
    assert actual.dtype == result
    assert (
        abs(actual.astype(wide) - expected).max()
        <= 2 * float(jnp.finfo(result).eps) * abs(expected).max()
    )


def test_16_bit_floats_accumulate_in_float32(implementation):
    ones = np.ones(1024, jnp.bfloat16)  # A bfloat16 sum would stop at 256.
    assert_same(
        run(jgo.correlate, ones, ones, mode="valid", implementation=implementation),
        ones[:1] * ones.dtype.type(1024),
    )


@pytest.mark.parametrize("taps", [37, 30_011])
def test_nan_and_infinity_reach_only_their_windows(taps, implementation):
    """Prime lengths, so that the last chunk of taps is short in either kernel."""
    x = np.ones(taps + 99, np.float32)
    x[3], x[-4] = np.nan, np.inf
    result = run(
        jgo.correlate, x, np.ones(taps, np.float32), mode="valid", implementation=implementation
    )
    assert_same(result, np.float32([np.nan] * 4 + [taps] * 92 + [np.inf] * 4))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0), (2, 1)])
def test_vmap_equals_a_loop(in_axes, implementation):
    rng = np.random.default_rng(0)
    xs, kernels = whole_numbers(rng, (5, 3, 33)), whole_numbers(rng, (5, 4))
    operands = [
        a[0] if axis is None else np.moveaxis(a, 0, axis)
        for a, axis in zip((xs, kernels), in_axes, strict=True)
    ]

    def mapped(x, kernel, **how):
        return jax.vmap(lambda x, k: jgo.correlate(x, k, "same", boundary="wrap", **how), in_axes)(
            x, kernel
        )

    picks = [[0 if axis is None else i for axis in in_axes] for i in range(5)]
    expected = [
        filter_oracle.correlate(xs[i], kernels[j], "same", boundary="wrap") for i, j in picks
    ]
    assert_same(run(mapped, *operands, implementation=implementation), expected)


def test_nested_lists_and_a_traced_fill():
    assert_same(jgo.convolve([[1, 2], [3, 4]], [1, 1], axes=0), np.int32([[1, 2], [4, 6], [3, 4]]))
    filled = jax.jit(lambda fill: jgo.convolve([1.0, 2.0], [1.0, 10.0], fill_value=fill))
    assert_same(filled(5.0), np.float32([51, 12, 25]))
    assert jax.grad(lambda fill: filled(fill).sum())(5.0) == 11


def test_big_endian_data():
    assert_same(jgo.convolve(np.array([1, 2], ">f4"), np.float32([1, 1])), np.float32([1, 3, 2]))


@pytest.mark.quick("reference-fft", "interpret-direct")
@pytest.mark.parametrize("method", ["direct", "fft"])
def test_a_boundary_for_each_axis(method, implementation):
    """A cylinder, with a fill past its ends. The boundaries follow `axes`."""
    rng = np.random.default_rng(0)
    x, y, kernel = (random(rng, shape, "float32") for shape in ((20, 32), (20, 32), (5, 3)))

    def expected(x, fill):
        padded = np.pad(np.pad(x, [(0, 0), (2, 2)], "wrap"), [(1, 1), (0, 0)], constant_values=fill)
        return filter_oracle.correlate(padded.astype(float), kernel.T, "valid")

    def both(x, y, **how):
        options = {"axes": (1, 0), "boundary": ["wrap", "constant"], "fill_value": 3, **how}
        result, pull_back = jax.vjp(lambda x: jgo.correlate(x, kernel, "same", **options), x)
        return result, *pull_back(y)

    result, in_x = run(both, x, y, method=method, implementation=implementation)
    np.testing.assert_allclose(result, expected(x, 3), atol=2e-5)
    np.testing.assert_allclose(np.vdot(in_x, x), np.vdot(y, expected(x, 0)), atol=1e-3)
