"""`jaxgpuops.ndimage` beside `scipy.ndimage`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from jax.test_util import check_grads

import jaxgpuops as jgo
from tests.support import filter_oracle
from tests.support.helpers import assert_same, random, run, whole_numbers
from tests.support.ndimage_calls import LINEAR, random_call


def both(name, x, implementation, **options):
    ours = run(getattr(jgo.ndimage, name), x, implementation=implementation, **options)
    return ours, getattr(scipy.ndimage, name)(x, **options)


def assert_close(actual, expected, tolerance=3e-6):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=tolerance * max(1, abs(expected).max()))


@pytest.mark.parametrize("name", jgo.ndimage.__all__)
def test_the_arguments_are_scipys(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters for m in (jgo.ndimage, scipy.ndimage)
    )
    shared = [(p.name, p.kind, p.default) for p in theirs.values() if p.name != "kwargs"]
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(shared)] == shared


@pytest.mark.quick(
    "reference-convolve1d",
    "reference-laplace",
    "reference-uniform_filter1d",
    "interpret-uniform_filter",
)
@pytest.mark.parametrize("name", LINEAR)
def test_random_arguments(name, implementation):
    for seed in range(1 if implementation == "interpret" else 6):
        rng = np.random.default_rng([seed, *name.encode()])
        shape, options = random_call(rng, name)
        assert_close(*both(name, random(rng, shape, "float32"), implementation, **options))


@pytest.mark.quick(
    "reference-convolve1d",
    "reference-laplace",
    "reference-uniform_filter1d",
    "interpret-correlate1d",
)
@pytest.mark.parametrize("name", [n for n in LINEAR if "gaussian" not in n])
def test_integers_are_exact_and_wrap_around(name, implementation):
    types = [
        ("uint8", None),
        ("int16", None),
        ("uint8", "int32"),
        ("bool", None),
        ("int8", "uint8"),
    ]
    for seed, (dtype, output) in enumerate(types[: 1 if implementation == "interpret" else None]):
        rng = np.random.default_rng([seed, *name.encode()])
        shape, options = random_call(rng, name, whole=True)
        if dtype == "bool":  # SciPy would leave numbers other than 0 and 1 in its bools.
            output = "uint8"
        assert_same(
            *both(name, random(rng, shape, dtype), implementation, output=output, **options)
        )


@pytest.mark.quick(
    "float64-convolve1d",
    "float64-laplace",
    "float64-uniform_filter",
    "complex64-convolve",
    "complex64-laplace",
    "complex64-uniform_filter1d",
)
@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_wide_and_complex_images(name, dtype, x64):
    rng = np.random.default_rng(list(name.encode()))
    shape, options = random_call(rng, name)
    if dtype == "complex64":
        options["cval"] *= 1 - 2j
        if "weights" in options:
            options["weights"] = random(rng, options["weights"].shape, dtype)
    results = both(name, random(rng, shape, dtype), "auto", **options)
    assert_close(*results, tolerance=1e-13 if dtype == "float64" else 1e-5)


def test_an_even_filter_is_centred_as_in_scipy(any_implementation):
    result = jgo.ndimage.convolve(
        [1, 2, 3, 4], [1, 10], mode="constant", implementation=any_implementation
    )
    assert result.tolist() == [12, 23, 34, 40]


def test_the_mean_of_ones_is_one(any_implementation):
    ones = np.ones(8, np.uint8)
    assert_same(
        run(jgo.ndimage.uniform_filter, ones, size=7, implementation=any_implementation), ones
    )


@pytest.mark.quick("reference-int32", "interpret-uint32")
@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_means_of_wide_integers_do_not_overflow(dtype, implementation):
    x = random(np.random.default_rng(0), (9, 11), dtype)
    assert_same(*both("uniform_filter", x, implementation, size=(3, 7), mode="constant", cval=5))


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_a_gaussian_of_integers_is_within_a_unit_for_each_pass(dtype, implementation):
    x = random(np.random.default_rng(0), (20, 30), dtype)
    ours, theirs = both("gaussian_filter", x, implementation, sigma=1.5)
    assert ours.dtype == dtype and abs(ours.astype(int) - theirs).max() <= 2


def test_a_mean_leaves_a_flat_integer_image_as_it_is():
    flat = np.arange(256, dtype=np.uint8)[:, None, None] * np.ones((5, 5), np.uint8)
    for sigma in 0.7, 1, 1.3, 2, 5:
        assert_same(jgo.ndimage.gaussian_filter(flat, sigma, axes=(1, 2)), flat)
    assert_same(jgo.ndimage.correlate(flat, np.ones((1, 3, 3)) / 9), flat)


def test_fractional_weights_truncate_and_wrap_as_in_scipy(implementation):
    x = random(np.random.default_rng(0), 50, "uint8")
    assert_same(*both("correlate1d", x, implementation, weights=[0.25, -1.5, 0.5]))


@pytest.mark.quick(
    "reference-uint8-float32",
    "reference-bfloat16-bfloat16",
    "reference-float16-float16",
    "interpret-bfloat16-bfloat16",
)
@pytest.mark.parametrize(
    ("dtype", "output"), [("uint8", "float32"), ("bfloat16",) * 2, ("float16",) * 2]
)
def test_narrow_types_are_summed_in_float32(dtype, output, implementation):
    x = random(np.random.default_rng(0), (20, 30), jnp.dtype(dtype))
    result = run(
        jgo.ndimage.gaussian_filter, x, sigma=1, output=output, implementation=implementation
    )
    expected = scipy.ndimage.gaussian_filter(x.astype(float), 1)
    assert result.dtype == output
    np.testing.assert_allclose(
        result.astype(float), expected, max(jnp.finfo(output).eps / 2, 1e-6), 1e-6
    )


@pytest.mark.parametrize("name", ["sobel", "uniform_filter"])
def test_a_nan_reaches_exactly_its_windows(name, implementation):
    x = np.ones((20, 30), np.float32)
    x[7, 9] = x[0, 29] = np.nan
    result = run(getattr(jgo.ndimage, name), x, implementation=implementation)
    assert_same(np.isnan(result), scipy.ndimage.maximum_filter(np.isnan(x), 3))


@pytest.mark.quick("reference-constant", "reference-reflect", "reference-wrap", "interpret-mirror")
@pytest.mark.parametrize("mode", filter_oracle.BOUNDARIES)
def test_a_filter_much_longer_than_the_data_follows_numpy_pad(mode, implementation):
    x = random(np.random.default_rng(0), (3, 2), "float32")
    result = run(jgo.ndimage.uniform_filter, x, size=15, mode=mode, implementation=implementation)
    expected = filter_oracle.correlate(x, np.full((15, 15), 1 / 225), "same", boundary=mode)
    assert_close(result, expected.astype(np.float32))


def test_a_mode_for_each_axis_of_a_filter_and_a_traced_cval(implementation):
    rng = np.random.default_rng(0)
    x, weights = whole_numbers(rng, (6, 7)), whole_numbers(rng, (3, 5))
    extended = np.pad(np.pad(x, [(1, 1), (0, 0)], "wrap"), [(0, 0), (2, 2)], constant_values=4)
    expected = filter_oracle.correlate(extended, weights, "valid")

    def f(x, weights, cval=4, **how):
        return jgo.ndimage.correlate(x, weights, mode=["wrap", "constant"], cval=cval, **how)

    assert_same(run(f, x, weights, implementation=implementation), expected)
    assert_same(run(f, x, weights, 4.0, implementation=implementation), expected)


@pytest.mark.parametrize("name", ["gaussian_filter", "uniform_filter", "gaussian_laplace"])
def test_nothing_to_filter(name):
    for shape, axes in [((), None), ((0, 4), None), ((3, 4), ())]:
        x = np.ones(shape, np.float32)
        assert_same(getattr(jgo.ndimage, name)(x, 2, axes=axes), x)


def test_a_sigma_of_zero_leaves_its_axis_whether_traced_or_not():
    x = random(np.random.default_rng(0), (8, 9), "float32")
    f = functools.partial(jgo.ndimage.gaussian_filter, order=1, radius=4)
    for g in f, jax.jit(f):
        assert_close(g(x, (0.0, 1.0)), scipy.ndimage.gaussian_filter(x, (0, 1), order=1))


def test_derivatives_in_sigma(implementation, x64):
    rng = np.random.default_rng(0)
    x, y = random(rng, (2, 9, 11), "float64")
    sigma, step, options = np.array([1.2, 0.8]), 1e-6, {"order": (0, 1), "radius": 3}

    def loss(module, sigma, **how):
        return (module.gaussian_filter(x, sigma, **options, **how) * y).sum()

    expected = [
        (loss(scipy.ndimage, sigma + d) - loss(scipy.ndimage, sigma - d)) / (2 * step)
        for d in step * np.eye(2)
    ]
    gradient = jax.grad(functools.partial(loss, jgo.ndimage))
    np.testing.assert_allclose(run(gradient, sigma, implementation=implementation), expected, 1e-6)


@pytest.mark.quick("reference-mode2", "interpret-mode1")
@pytest.mark.parametrize("mode", ["reflect", ("wrap", "constant"), ("nearest", "mirror")])
def test_the_gradient_is_the_transpose_of_scipys_filter(mode, implementation):
    y = random(np.random.default_rng(0), (12, 7), "float32")
    options = {"sigma": (1, 1.3), "order": (1, 0), "mode": mode}
    impulses = np.eye(y.size).reshape(-1, *y.shape)
    expected = np.tensordot(scipy.ndimage.gaussian_filter(impulses, axes=(1, 2), **options), y)

    def pull_back(y, **how):
        return jax.vjp(lambda x: jgo.ndimage.gaussian_filter(x, **options, **how), y)[1](y)[0]

    result = run(pull_back, y, implementation=implementation)
    assert_close(result, expected.reshape(y.shape).astype(np.float32))


@pytest.mark.quick("reference")
def test_vmap_over_sigma_with_a_shared_image(implementation):
    x, sigmas = random(np.random.default_rng(0), (9, 11), "float32"), np.float32([0.5, 1, 2])

    def pyramid(x, sigmas, **how):
        smooth = jax.vmap(
            lambda x, s: jgo.ndimage.gaussian_filter(x, s, radius=2, **how), (None, 0)
        )
        levels, pull_back = jax.vjp(lambda x: smooth(x, sigmas), x)
        return levels, pull_back(levels)[0]

    levels, gradient = run(pyramid, x, sigmas, implementation=implementation)
    smooth = functools.partial(scipy.ndimage.gaussian_filter, radius=2)
    assert_close(levels, np.stack([smooth(x, s) for s in sigmas]))
    assert_close(gradient, sum(smooth(smooth(x, s), s) for s in sigmas))  # It is symmetric.


@pytest.mark.exhaustive
def test_second_derivatives_in_the_image_and_sigma_together(x64):
    def f(x, sigma):
        return jgo.ndimage.gaussian_filter(jnp.asarray(x), sigma, radius=2, mode="mirror")

    check_grads(jax.jit(f), (random(np.random.default_rng(0), (5, 6), "float64"), 1.1), order=2)


def test_the_gradient_magnitude_of_a_flat_image_has_no_nan_in_its_gradient():
    gradient = jax.grad(lambda x: jgo.ndimage.gaussian_gradient_magnitude(x, 1).sum())
    assert_same(gradient(jnp.zeros((5, 5))), np.zeros((5, 5), np.float32))


@pytest.mark.parametrize("scale", [2000, 1e-3])
def test_a_float16_gradient_magnitude_neither_overflows_nor_vanishes(scale):
    x = (scale * random(np.random.default_rng(0), (9, 9), "float32")).astype(np.float16)
    result = jgo.ndimage.gaussian_gradient_magnitude(x, 1)
    expected = scipy.ndimage.gaussian_gradient_magnitude(x.astype(float), 1)
    assert result.dtype == np.float16
    np.testing.assert_allclose(np.asarray(result, float), expected, 1e-3, 1e-7)


@pytest.mark.parametrize(
    "f",
    [
        lambda module, x: module.gaussian_laplace(x, 1, axes=(1, 2)),
        lambda module, x: module.correlate(x, np.eye(3)[None]),
    ],
    ids=["no sigma", "one tap"],
)
def test_an_axis_that_nothing_slides_on_may_be_symbolic(f):
    x = random(np.random.default_rng(0), (3, 6, 7), "float32")
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6, 7"), np.float32)
    exported = jax.export.export(jax.jit(functools.partial(f, jgo.ndimage)))(spec)
    assert_close(exported.call(x), f(scipy.ndimage, x))


def test_arguments_in_other_forms():
    x, sizes = random(np.random.default_rng(0), (6, 7), "float32"), jnp.array([2, 3])
    for name in "gaussian_filter", "uniform_filter":
        ours, theirs = getattr(jgo.ndimage, name), getattr(scipy.ndimage, name)
        assert_close(jax.jit(lambda x, f=ours: f(x, sizes))(x), theirs(x, [2, 3]))
        assert_close(ours(x, 3.0, output=">f4"), theirs(x, 3))
