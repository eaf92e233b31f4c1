"""Values that other libraries have got wrong."""

import jax
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.helpers import assert_same, run

NAN = np.nan
RAMP = [1, 2, 3, 4]


def f32(values):
    return np.array(values, np.float32)


CASES = {
    "constant": (f32(RAMP), f32([1, 1, 1]), {"mode": "same"}, f32([3, 6, 9, 7])),
    "wrap": (f32(RAMP), f32([1, 1, 1]), {"mode": "same", "boundary": "wrap"}, f32([7, 6, 9, 8])),
    "reflect": (
        f32(RAMP),
        f32([1, 1, 1]),
        {"mode": "same", "boundary": "reflect"},
        f32([4, 6, 9, 11]),
    ),
    "mirror": (
        f32(RAMP),
        f32([1, 1, 1]),
        {"mode": "same", "boundary": "mirror"},
        f32([5, 6, 9, 10]),
    ),
    "even filter": (f32(RAMP), f32([1, 10]), {"mode": "same"}, f32([1, 12, 23, 34])),
    "filter longer than data": (
        f32([1, 2]),
        f32([1, 10, 100, 1000]),
        {"mode": "same"},
        f32([12, 120]),
    ),
    "uint8 wraps": (np.uint8([200, 100]), np.uint8([1, 1]), {}, np.uint8([200, 44, 100])),
    "uint8 into int32": (
        np.uint8([200, 100]),
        np.uint8([1, 1]),
        {"preferred_element_type": np.int32},
        np.int32([200, 300, 100]),
    ),
    "int32 is exact": (
        np.int32([2**24 + 1, 1]),
        np.int32([1, 1]),
        {},
        np.int32([2**24 + 1, 2**24 + 2, 1]),
    ),
    "no TF32": (f32([1 + 2**-12] * 4), f32([0, 1, 0]), {"mode": "same"}, f32([1 + 2**-12] * 4)),
    "NaN stays local": (
        f32([1, NAN, 3, 4, 5, 6]),
        f32([1, 1]),
        {"mode": "valid"},
        f32([NAN, NAN, 7, 9, 11]),
    ),
    "NaN meets a zero tap": (f32([NAN, 2, 3]), f32([1, 0]), {"mode": "valid"}, f32([NAN, 3])),
    "NaN fill": (
        f32(RAMP),
        f32([1, 1, 1]),
        {"mode": "same", "fill_value": NAN},
        f32([NAN, 6, 9, NAN]),
    ),
    "four axes": (
        f32(np.ones([3] * 4)),
        f32(np.ones([2] * 4)),
        {"mode": "valid"},
        f32(np.full([2] * 4, 16)),
    ),
    "no axes": (f32(RAMP), f32(2), {}, f32([2, 4, 6, 8])),
}


@pytest.mark.quick(
    "reference-uint8 into int32",
    "reference-no TF32",
    "reference-NaN meets a zero tap",
    "interpret-NaN fill",
)
@pytest.mark.parametrize("name", CASES)
def test_convolve(name, any_implementation):
    x, kernel, options, expected = CASES[name]
    assert_same(
        run(jgo.convolve, x, kernel, implementation=any_implementation, **options), expected
    )


def test_the_centre_of_an_even_correlation(any_implementation):
    result = run(jgo.correlate, RAMP, [1, 10], mode="same", implementation=any_implementation)
    assert_same(result, np.int32([10, 21, 32, 43]))


@pytest.mark.exhaustive
def test_a_filter_as_large_as_the_image(implementation):
    ones = np.ones((300, 300), np.float32)
    overlap = np.minimum(np.arange(1, 600), np.arange(599, 0, -1))
    assert_same(
        run(jgo.convolve, ones, ones, implementation=implementation),
        f32(np.outer(overlap, overlap)),
    )


def test_the_weight_gradient(any_implementation):
    def gradient(kernel, **how):
        return jax.grad(lambda k: jgo.correlate(f32(RAMP), k, "valid", **how).sum())(kernel)

    assert_same(run(gradient, f32([1, 1]), implementation=any_implementation), f32([6, 9]))


@pytest.mark.parametrize(
    ("shape", "taps", "options", "expected"),
    [
        ((0, 5), (3,), {}, np.zeros((0, 7))),
        ((0,), (3,), {"mode": "same", "boundary": "reflect"}, []),
        ((0,), (3,), {"fill_value": 2}, [6, 6]),
        ((4,), (0,), {"mode": "same", "boundary": "wrap"}, [0, 0, 0, 0]),
        ((4,), (0,), {"boundary": "reflect"}, [0, 0, 0]),
        ((0,), (0,), {}, []),
    ],
)
def test_empty_operands(shape, taps, options, expected, any_implementation):
    def f(x, kernel):
        return jgo.correlate(x, kernel, implementation=any_implementation, **options)

    x, kernel = f32(np.ones(shape)), f32(np.ones(taps))
    assert_same(f(x, kernel), f32(expected))
    dx, dkernel = jax.grad(lambda *operands: f(*operands).sum(), (0, 1))(x, kernel)
    assert_same(dx, np.zeros_like(x))
    assert_same(dkernel, np.full_like(kernel, 2 * options.get("fill_value", 0)))
