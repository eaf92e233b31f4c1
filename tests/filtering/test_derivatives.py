"""Derivatives of the filters. A correlation is bilinear, so NumPy gives them exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxgpuops as jgo
from tests.support import filter_oracle
from tests.support.filter_oracle import BOUNDARIES
from tests.support.helpers import assert_same, random, run, whole_numbers


def pullback(x, kernel, cotangent, **options):
    return jax.vjp(functools.partial(jgo.correlate, **options), x, kernel)[1](cotangent)


def transposed(linear, like, cotangent):
    """By applying the map to each basis vector."""
    basis = np.eye(like.size, dtype=like.dtype).reshape(-1, *like.shape)
    return np.array([(linear(e) * cotangent).sum() for e in basis]).reshape(like.shape)


def check_gradients(shape, taps, options, implementation):
    rng = np.random.default_rng(0)
    x, kernel = whole_numbers(rng, shape), whole_numbers(rng, taps)
    cotangent = whole_numbers(rng, filter_oracle.correlate(x, kernel, **options).shape)
    dx, dkernel = run(pullback, x, kernel, cotangent, implementation=implementation, **options)
    unfilled = {**options, "fill_value": 0}
    assert_same(
        dx, transposed(lambda e: filter_oracle.correlate(e, kernel, **unfilled), x, cotangent)
    )
    assert_same(
        dkernel, transposed(lambda e: filter_oracle.correlate(x, e, **options), kernel, cotangent)
    )


@pytest.mark.quick("reference-1", "reference-3", "reference-4", "interpret-0")
@pytest.mark.parametrize("seed", range(6))
def test_gradients_over_random_geometry(seed, implementation):
    check_gradients(
        *filter_oracle.random_geometry(np.random.default_rng(seed), largest=5), implementation
    )


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(("shape", "taps"), [((2, 13, 9), (4, 3)), ((2, 3), (7, 9))])
def test_gradients_fold_each_boundary(shape, taps, boundary):
    check_gradients(shape, taps, {"mode": "same", "boundary": boundary, "fill_value": 2}, "auto")


@pytest.mark.races
def test_a_filters_gradient_over_much_data_splits_the_taps(kernel_implementation):
    rng = np.random.default_rng(0)
    x, kernel, cotangent = (whole_numbers(rng, s) for s in ((3, 150, 201), (3, 4), (3, 148, 198)))

    def gradient(x, kernel, cotangent, **how):
        return pullback(x, kernel, cotangent, mode="valid", **how)[1]

    (step,) = jgo.explain(gradient, x, kernel, cotangent, device="H100")
    assert step.kernel == "global" and "split" in step.plan
    result = run(gradient, x, kernel, cotangent, implementation=kernel_implementation)
    assert_same(result, filter_oracle.correlate(x, cotangent, "valid")[0])


@pytest.mark.quick("interpret-in_axes0", "reference-in_axes1", "reference-in_axes2")
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_the_gradient_of_a_vmap_sums_over_what_was_shared(in_axes, implementation):
    rng = np.random.default_rng(0)
    shapes = [
        (3,) * (axis == 0) + shape for axis, shape in zip(in_axes, [(2, 6), (3,)], strict=True)
    ]
    x, kernel, cotangent = (whole_numbers(rng, shape) for shape in (*shapes, (3, 2, 8)))

    def gradients(x, kernel, **how):
        return jax.vjp(jax.vmap(functools.partial(jgo.correlate, **how), in_axes), x, kernel)[1](
            cotangent
        )

    def loop(x, kernel):
        pairs = zip(np.broadcast_to(x, (3, 2, 6)), np.broadcast_to(kernel, (3, 3)), strict=True)
        return np.stack([filter_oracle.correlate(*pair) for pair in pairs])

    dx, dkernel = run(gradients, x, kernel, implementation=implementation)
    assert_same(dx, transposed(lambda e: loop(e, kernel), x, cotangent))
    assert_same(dkernel, transposed(lambda e: loop(x, e), kernel, cotangent))


@pytest.mark.quick("options0-complex128-complex128", "options1-float64-float64")
@pytest.mark.parametrize(
    ("data", "filter"),
    [("float64", "float64"), ("complex128", "complex128"), ("float64", "complex128")],
)
@pytest.mark.parametrize("options", [{"boundary": "reflect"}, {"fill_value": 1.5}])
def test_second_derivatives_match_finite_differences(data, filter, options, x64):
    rng = np.random.default_rng(0)
    operands = random(rng, (2, 6), data), random(rng, (4,), filter)
    with jax.numpy_dtype_promotion("standard"):
        check_grads(functools.partial(jgo.correlate, mode="same", **options), operands, order=2)


def test_a_second_derivative_stays_on_the_kernels(kernel_implementation):
    def second(x, kernel, **how):
        first = jax.grad(
            lambda k, x: (jgo.convolve(x, k, "same", boundary="mirror", **how) ** 2).sum()
        )
        return jax.grad(lambda x: (first(kernel, x) ** 2).sum())(x)

    operands = np.float32([1, -2, 3, 0, 2]), np.float32([2, 1, -1])
    steps = jgo.explain(second, *operands, implementation=kernel_implementation)
    assert {step.kernel for step in steps} == {"tiled"}
    assert_same(
        run(second, *operands, implementation=kernel_implementation),
        second(*operands, implementation="reference"),
    )


def test_gradients_have_their_operands_types():
    x, kernel = np.ones(4, jnp.bfloat16), np.ones(2, np.float32)
    dx, dkernel = pullback(x, kernel, np.ones(3, np.float32), mode="valid")
    assert_same(dx, np.array([1, 2, 2, 1], jnp.bfloat16))
    assert_same(dkernel, np.float32([3, 3]))
    assert_same(
        jax.grad(lambda k: jgo.correlate(np.uint8([200, 100]), k).sum())(kernel),
        np.float32([300, 300]),
    )


@pytest.mark.quick(
    "reference-shape1-taps1",
    "reference-shape2-taps2",
    "reference-shape3-taps3",
    "interpret-shape0-taps0",
)
@pytest.mark.parametrize(
    ("shape", "taps"),
    [((100,), (40,)), ((100,), (60,)), ((9, 12), (7, 10)), ((30_100,), (30_011,))],
)
@pytest.mark.races
def test_nan_in_a_cotangent_reaches_only_its_window(shape, taps, implementation):
    x, kernel = np.ones(shape, np.float32), np.ones(taps, np.float32)
    cotangent = np.ones(np.subtract(shape, taps) + 1, np.float32)
    cotangent.flat[1] = np.nan

    def gradient(*operands, **how):
        return pullback(*operands, mode="valid", **how)[0]

    result = run(gradient, x, kernel, cotangent, implementation=implementation)
    expected = np.zeros_like(x)
    for corner in np.ndindex(cotangent.shape):
        expected[tuple(slice(c, c + n) for c, n in zip(corner, taps, strict=True))] += cotangent[
            corner
        ]
    assert_same(result, expected)


def test_16_bit_margins_fold_in_float32():
    x, kernel = np.ones(4, jnp.bfloat16), np.ones(2001, jnp.bfloat16)
    dx, _ = pullback(x, kernel, x, mode="same", boundary="nearest")
    assert_same(dx, np.array([3998, 4, 4, 3998], jnp.bfloat16))
