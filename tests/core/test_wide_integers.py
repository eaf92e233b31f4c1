"""Integers keep their low bits and their high ones, with `jax_enable_x64` off."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import jaxgpuops as jgo
from jaxgpuops import ndimage, signal
from tests.support.helpers import assert_same, random, run

RAMP = 2**29 + np.arange(6, dtype=np.int32)
FLAT = np.full((5, 6), 5000001, np.int32)


def test_low_bits_survive_a_large_offset(any_implementation):
    options = {"output": np.float32, "implementation": any_implementation}
    for result in run(ndimage.sobel, RAMP, **options), ndimage.sobel(RAMP, **options):
        assert_same(result, np.float32([1, 2, 2, 2, 2, 1]))


def test_a_gaussian_of_flat_wide_integers_is_flat(any_implementation):
    how = {"implementation": any_implementation}
    assert_same(run(ndimage.gaussian_filter, FLAT, sigma=1, **how), FLAT)
    assert_same(run(ndimage.gaussian_filter, FLAT, 1.3, radius=2, **how), FLAT)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("correlate1d", {"weights": [0.1, 0.2, -0.3]}),
        ("gaussian_filter", {"sigma": 1, "order": 1, "mode": "constant", "cval": 2**29}),
        ("gaussian_gradient_magnitude", {"sigma": 1}),
        ("laplace", {}),
    ],
)
def test_wide_integers_into_floats(name, options):
    x = 2**29 + np.random.default_rng(0).integers(0, 9, (6, 7), np.uint32)
    result = getattr(ndimage, name)(x, output=np.float32, **options)
    expected = getattr(scipy.ndimage, name)(x, output=float, **options)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_wide_signal_under_float_taps(implementation):
    taps = np.float32([1, -1])
    for operands in (RAMP, taps), (taps, RAMP):
        result = run(signal.convolve, *operands, mode="valid", implementation=implementation)
        assert_same(result, np.ones(5, np.float32))


def test_derivatives_of_wide_sums(implementation):
    def loss(module, sigma, output, **how):
        return module.gaussian_filter(RAMP, sigma, 1, output, radius=3, **how).sum()

    def gradient(sigma, **how):  # Transposed outside the call that turned 64 bits on.
        return jax.grad(jax.jit(lambda sigma: loss(ndimage, sigma, np.float32, **how)))(sigma)

    rise = loss(scipy.ndimage, 1.301, float) - loss(scipy.ndimage, 1.299, float)
    result = run(gradient, 1.3, implementation=implementation)
    np.testing.assert_allclose(result, np.float32(rise / 0.002), 1e-4, strict=True)


def test_wide_sums_export_with_a_symbolic_batch():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6"), np.int32)
    f = jax.jit(lambda x: ndimage.gaussian_filter(x, 1, axes=1))
    assert_same(jax.export.export(f, platforms=["cpu", "cuda"])(spec).call(FLAT), FLAT)


def flat_images(dtype):
    """Each has one level, from the least to the greatest that the type holds."""
    limits = np.iinfo(dtype)
    levels = [
        limits.min,
        limits.max,
        min(255, limits.max),
        *random(np.random.default_rng(0), 61, dtype),
    ]
    return np.array(levels, dtype)[:, None, None] * np.ones((2, 3), dtype)


def test_a_flat_image_stays_flat(any_implementation):
    flat, weights = flat_images("uint16"), np.ones((1, 3, 3)) / 9
    how = {"implementation": any_implementation}
    assert_same(run(ndimage.correlate, flat, weights=weights, **how), flat)
    assert_same(run(ndimage.correlate, flat, weights, **how), flat)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "uint32"])
def test_any_weights_that_sum_to_one_keep_it_flat(dtype):
    flat = flat_images(dtype)
    sharpening = np.array([[[-3.3, 7.6, -3.3]]])
    for weights in np.ones((1, 5, 5)) / 25, np.ones((1, 31, 31)) / 961, sharpening:
        assert_same(ndimage.convolve(flat, weights), flat)
    if flat.itemsize < 4:  # In float32, these sum to a little under one.
        assert_same(ndimage.convolve(flat, np.ones((1, 5, 5), np.float32) / 25), flat)


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_a_sum_just_under_a_whole_number_is_still_truncated(dtype):
    x, weights = random(np.random.default_rng(0), 4000, dtype), np.float32([1, 510, 513]) / 1024
    assert_same(jax.jit(ndimage.correlate1d)(x, weights), scipy.ndimage.correlate1d(x, weights))


LOUD, LARGE = np.full(50, 30000), np.array([[2**31, 1], [1, 1]])
TOO_WIDE = {
    "sums": lambda **how: signal.correlate(LOUD, LOUD, "valid", **how),
    "int32 by int64": lambda **how: jgo.convolve(jnp.asarray(LOUD), LOUD, **how),
    "traced int32 by int64": lambda **how: jax.jit(lambda x: jgo.convolve(x, LOUD, **how))(LOUD),
    "lists": lambda **how: signal.convolve2d([[2**16]], [[2**16]], **how),
    "a fill": lambda **how: signal.correlate2d([[1]], [[2, 2]], fillvalue=2**30, **how),
    "mixed signs": lambda **how: signal.convolve(jnp.uint32([2**30]), jnp.int32([2]), **how),
    "mixed signs, traced": lambda **how: jax.jit(functools.partial(signal.convolve, **how))(
        np.uint32([2**31]), np.int32([1])
    ),
    "a preferred type": lambda **how: jgo.correlate(
        LOUD.astype(np.int16), LOUD.astype(np.int16), preferred_element_type=np.int64, **how
    ),
    "an output": lambda **how: ndimage.sobel(jnp.int32([[0, 2**30]]), output=int, **how),
    "weights": lambda **how: ndimage.correlate1d(LOUD, LOUD, **how),
    "constants under jit": lambda **how: jax.jit(lambda: signal.convolve(LOUD, LOUD, **how))(),
    "an image": lambda **how: ndimage.gaussian_filter(LARGE, 1, output=np.float32, **how),
    "uint64": lambda **how: jgo.correlate(np.uint64([2**32]), [1.0], **how),
    "Python's": lambda **how: signal.fftconvolve([1, -(2**31) - 1], [1], **how),
    "frames": lambda **how: jgo.mask_padding([LARGE, LARGE], 1, **how),
    "big-endian": lambda **how: jgo.eigvalsh(LARGE.astype(">i8"), **how),
    "a layer": lambda **how: jgo.conv(LARGE[None], np.ones((1, 1, 2)), **how),
}


@pytest.mark.parametrize("name", TOO_WIDE)
def test_what_32_bits_cannot_hold_is_refused(name):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        TOO_WIDE[name]()


@pytest.mark.parametrize("name", ["sums", "constants under jit"])
def test_every_implementation_refuses_it(name, implementation):
    with pytest.raises(ValueError, match=r"45000000000.*jax_enable_x64"):
        TOO_WIDE[name](implementation=implementation)


def test_an_earlier_call_of_the_same_types_hides_nothing():
    assert signal.correlate(LOUD // 10, LOUD // 10, "valid") == 450_000_000
    jgo.eigvalsh(LARGE // 2)
    for call in TOO_WIDE["sums"], lambda: jgo.eigvalsh(LARGE):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            call()


def test_the_mend_gives_scipys_value(x64):
    assert_same(TOO_WIDE["sums"](), scipy.signal.correlate(LOUD, LOUD, "valid"))


def test_what_fits_is_scipys_value():
    steps, image = np.array([2**30, 2**30]), np.uint8([[0, 200, 255]])
    assert signal.convolve(steps, [1, -1]).tolist() == [2**30, 0, -(2**30)]
    assert jax.jit(lambda x: signal.convolve(x, [1, -1]))(steps).tolist() == [2**30, 0, -(2**30)]
    q15 = jax.jit(lambda x: signal.convolve(x, [2**14, 2**14], "valid"))(np.int16([-(2**15)] * 2))
    assert q15.tolist() == [-(2**30)]
    assert signal.convolve(np.uint32([7]), np.int32([-2])).tolist() == [-14]
    assert ndimage.correlate([1.0], np.array([2**40])).tolist() == [2**40]
    result = jax.jit(lambda x: ndimage.sobel(x, output=int))(image)
    assert result.tolist() == scipy.ndimage.sobel(image, output=int).tolist()
    steep = np.arange(9) * 10**6  # The squares of its slopes need 64 bits.
    result, expected = (m.gaussian_gradient_magnitude(steep, 1) for m in (ndimage, scipy.ndimage))
    assert result.tolist() == expected.tolist()


def test_types_that_wrap_in_scipy_still_wrap():
    x = LOUD.astype(np.int32)
    assert_same(signal.correlate(x, x, "valid"), scipy.signal.correlate(x, x, "valid"))
