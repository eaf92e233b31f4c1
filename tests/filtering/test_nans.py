"""Where SciPy's filters keep a NaN out of a sum, ours do too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import jaxgpuops as jgo
from tests.support.helpers import assert_same, run, whole_numbers

NAN = np.nan


def test_a_nan_in_the_second_signal(any_implementation):
    a, b = np.ones(4, np.float32), np.float32([NAN, 1, 1, 1])
    result = run(jgo.signal.correlate, a, b, implementation=any_implementation)
    assert_same(result, np.float32([1, 2, 3, NAN, NAN, NAN, NAN]))


@pytest.mark.races
@pytest.mark.parametrize(
    ("name", "mode", "size", "taps", "dtype"),
    [("convolve", "full", 30_000, 9, "float32"), ("correlate", "same", 40, 24, "complex64")],
)
def test_vectors_sum_only_their_overlap(name, mode, size, taps, dtype, implementation):
    """The long one has tiles that meet neither end."""
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, size, dtype), whole_numbers(rng, (3, taps), dtype)
    b[0, 0] = b[1, -1] = NAN

    def each(a, b, **how):
        return jax.vmap(lambda b: getattr(jgo.signal, name)(a, b, mode, **how))(b)

    expected = np.stack([getattr(scipy.signal, name)(a, row, mode, "direct") for row in b])
    assert_same(run(each, a, b, implementation=implementation), expected)


@pytest.mark.parametrize("name", ["correlate", "convolve2d"])
def test_matrices_multiply_their_padding_as_in_scipy(name):
    a, b = np.ones((4, 5), np.float32), np.float32([[NAN, 1], [1, 1]])
    options = {"method": "direct"} if name == "correlate" else {}
    assert_same(getattr(jgo.signal, name)(a, b), getattr(scipy.signal, name)(a, b, **options))


@pytest.mark.parametrize("traced", [False, True], ids=["static", "traced"])
def test_a_zero_weight_takes_no_nan(traced, any_implementation):
    x, weights = np.float32([1, NAN, 3, 4]), [0, 1, 0]
    f = jgo.ndimage.correlate
    f, operands = (f, [x, weights]) if traced else (functools.partial(f, weights=weights), [x])
    assert_same(run(f, *operands, implementation=any_implementation), x)
    assert_same(f(*operands, implementation=any_implementation), x)


@pytest.mark.parametrize(("dtype", "mode"), [("float32", "reflect"), ("uint8", "constant")])
def test_a_footprint_with_holes(dtype, mode, implementation):
    rng = np.random.default_rng(0)
    x, weights = abs(whole_numbers(rng, (9, 14))), whole_numbers(rng, (4, 3))
    weights[::2, ::2] = weights[-1] = 0
    if dtype == "float32":
        x[0, 1], x[5, 9] = NAN, np.inf
    x, options = x.astype(dtype), {"mode": mode, "cval": NAN, "output": np.float32}
    result = run(jgo.ndimage.convolve, x, weights, implementation=implementation, **options)
    assert_same(result, scipy.ndimage.convolve(x, weights, **options))


def test_other_filters_multiply_every_tap():
    x, weights = np.float32([1, NAN, 3, 4]), np.float32([0, 1, 0])
    assert_same(jgo.ndimage.correlate1d(x, weights), scipy.ndimage.correlate1d(x, weights))
    assert_same(jgo.correlate(x, weights, "same"), np.float32([NAN, NAN, NAN, 4]))


@pytest.mark.parametrize("size", [3, 8], ids=["longer than the data", "shorter"])
def test_a_zero_weight_has_its_gradient_and_passes_no_nan_back(size, implementation):
    x, weights = np.arange(1, size + 1, dtype=np.float32), np.float32([0, 2, 0, 0, 3])
    cotangents = np.stack([x, np.where(x == 1, NAN, x)])
    theirs = functools.partial(scipy.ndimage.correlate, mode="constant")

    def gradients(x, weights, cotangents, **how):
        f = functools.partial(jgo.ndimage.correlate, mode="constant", **how)
        return jax.vmap(jax.vjp(f, x, weights)[1])(cotangents)

    dx, dweights = run(gradients, x, weights, cotangents, implementation=implementation)
    assert_same(dx, [theirs(cotangent, weights[::-1]) for cotangent in cotangents])
    assert_same(dweights[0], [theirs(x, tap) @ x for tap in np.eye(5)])


def test_a_loss_that_masks_the_nans_has_a_gradient():
    x = np.float32([1, 2, NAN, 4, 5, 6, 7])
    gradient = jax.grad(lambda w: jgo.ndimage.correlate(x, w)[4:6].sum())(jnp.float32([0, 1, 0]))
    assert_same(gradient, np.float32([9, 11, 13]))


def test_a_traced_sigma_of_zero_spreads_no_nan(implementation):
    x = np.ones((20, 30), np.float32)
    x[7, 9] = NAN
    f = jgo.ndimage.gaussian_filter
    result = run(f, x, np.float32([0, 1]), radius=2, implementation=implementation)
    np.testing.assert_allclose(result, scipy.ndimage.gaussian_filter(x, (0, 1), radius=2), 1e-6)


def test_a_traced_sigma_out_of_range_gives_nan(any_implementation):
    def smooth(x, sigmas, **how):
        def f(sigma):
            return jgo.ndimage.gaussian_filter(x, sigma, radius=2, **how)

        return jax.vmap(lambda sigma: jax.jvp(f, [sigma], [jnp.ones_like(sigma)]))(sigmas)

    x, sigmas = np.arange(6, dtype=np.float32), np.float32([-1, -1e-20, np.inf, NAN, 0, 1])
    for result in run(smooth, x, sigmas, implementation=any_implementation):
        assert np.isnan(result[:4]).all() and np.isfinite(result[4:]).all()


def test_no_step_is_nan_for_a_traced_sigma_in_range():
    x = np.arange(4, dtype=np.float32)
    with jax.debug_nans(True), jax.debug_infs(True):
        assert jax.grad(lambda s: jgo.ndimage.gaussian_filter(x, s, radius=1)[0])(1.0) > 0
