"""Derivatives of the matrix functions, above all at repeated and nearly repeated eigenvalues."""

import decimal
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads

import jaxgpuops as jgo
from jaxgpuops.linalg.eigen.differences import divided_differences
from jaxgpuops.linalg.eigen.scalar import Floored
from tests.support.helpers import assert_same, random, run
from tests.support.matrices import positive_and_repeated, positive_definite, ragged


@pytest.mark.quick("interpret-e0--0.25", "reference-e1--0.5")
@pytest.mark.parametrize(("e", "expected"), [([[1, 0], [0, 0]], -0.25), ([[0, 1], [1, 0]], -0.5)])
def test_the_second_derivative_at_repeated_values(e, expected, any_implementation):
    def second(t, e, **how):
        return jax.grad(jax.grad(lambda t: jnp.trace(jgo.logmh(2 * jnp.eye(2) + t * e, **how))))(t)

    result = run(second, np.float32(0), np.float32(e), implementation=any_implementation)
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_the_third_derivative_at_repeated_values(x64):
    rng = np.random.default_rng(0)
    a, e = positive_and_repeated(rng, "complex128"), positive_definite(rng, (4, 4), "complex128")
    # The top right block of this exponential is the third term of Taylor's series.
    blocks = np.kron(np.eye(4), a) + np.kron(np.eye(4, k=1), e)
    expected = 6 * scipy.linalg.expm(blocks)[:4, -4:]

    def f(t):
        return jgo.expmh(a + t.astype(complex) * e).imag

    third = jax.jit(jax.jacfwd(jax.jacrev(jax.jacrev(f))))(jnp.float64(0))
    np.testing.assert_allclose(third, expected.imag, atol=1e-10 * abs(expected).max())


@pytest.mark.exhaustive
def test_mixed_derivatives_match_finite_differences(x64):
    a = positive_and_repeated(np.random.default_rng(0), "complex128")

    def f(a, p, floor):
        return jgo.powmh(a, p, floor=floor)

    check_grads(
        jax.jit(f), (a[None], np.array([0.3]), np.array(0.7)), order=2, modes=["rev"], eps=1e-6
    )


def test_derivatives_in_arguments_and_in_captured_arrays(x64):
    a = positive_and_repeated(np.random.default_rng(0), "float64")

    def f(a, rate, weights):
        return jgo.funmh(a, lambda w, z: jnp.exp(z * jnp.polyval(weights, w).astype(z.dtype)), rate)

    check_grads(jax.jit(f), (a, np.array(0.1 + 0.5j), np.array([0.2, -1, 0.5])), order=1, eps=1e-6)


def test_derivatives_in_a_python_number_outside_jit():
    def slope(p):
        return jax.jvp(lambda p: jgo.funmh(np.diag([1.0, 2]), lambda w: w**p).sum(), (p,), (1.0,))[
            1
        ]

    np.testing.assert_allclose(
        jax.jvp(slope, (2.0,), (1.0,)), 4 * np.log(2) ** np.array([1, 2]), 1e-6
    )


def exact_difference(f, points):
    """With ties broken far below float64's precision."""
    with decimal.localcontext(prec=200):
        xs = [
            decimal.Decimal(float(x)) + i * decimal.Decimal("1e-40") for i, x in enumerate(points)
        ]
        return float(sum(f(x) / math.prod(x - y for y in xs if y != x) for x in xs))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("ours", "exact", "at"),
    [
        (jnp.log, lambda x: x.ln(), 1e-6),
        (jax.lax.rsqrt, lambda x: 1 / x.sqrt(), 1e6),
        (jnp.sqrt, lambda x: x.sqrt(), 0.3),
        (jnp.exp, lambda x: x.exp(), 3.0),
    ],
)
def test_differences_are_accurate_at_every_gap(ours, exact, at, dtype, x64):
    gaps = np.array([0, *np.geomspace(np.finfo(dtype).eps, 1, 40)])
    w = (at * (1 + gaps[:, None] * [0, 1, 2.5])).astype(dtype)
    # The worst gap is where the quotient's rounding error meets the cubature's truncation error.
    for order, exponent in (1, 4 / 5), (2, 3 / 5):
        tolerance = 20 * np.finfo(dtype).eps ** exponent
        tables = jax.jit(jax.vmap(functools.partial(divided_differences, ours, order=order)))(w)
        expected = [exact_difference(exact, points[: order + 1]) for points in w]
        np.testing.assert_allclose(tables[:, *range(order + 1)], expected, rtol=tolerance)


def test_a_function_that_cancels_or_jumps():
    w = np.float32([1e-3, 1.0001e-3])
    np.testing.assert_allclose(
        divided_differences(lambda x: jnp.log(1 + x), w, order=1), 0.999, rtol=1e-4
    )
    w = np.float32([-1e-5, 1e-5, 1])
    np.testing.assert_allclose(divided_differences(jnp.sign, w, order=1)[0], [0, 1e5, 2], rtol=1e-4)


@pytest.mark.parametrize(
    ("f", "w", "expected"),
    [
        (Floored(jnp.log), [0, 1e-5, 1], np.log(1e5) / 1e-5),
        (Floored(jnp.log), [0, 1e-7, 1], np.log(1e3) / 1e-7),
        (lambda x, _: x - jnp.clip(x, -0.1, 0.1), [-0.2, 1, 1e3], 1 / 1.2),
        (lambda x, _: jnp.sin(x), [0, 12.5, 1e4], np.sin(12.5) / 12.5),
        (lambda x, _: jnp.log(1 + x), [1e-8, 9e-8, 1], 1),
    ],
)
def test_differences_far_below_the_largest_value(f, w, expected):
    table = jax.jit(functools.partial(divided_differences, f, order=1))(np.float32(w), 1e-10)
    np.testing.assert_allclose(table[0, 1], expected, rtol=1e-5)


def test_an_empty_matrix_adds_nothing_to_an_arguments_gradient():
    def total(c):
        return jgo.funmh([6 * np.eye(2)] * 2, lambda w: jnp.sqrt(w - c), sizes=[2, 0]).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(total))(2.0), -0.5, rtol=1e-6)


def test_a_healthy_gradient_makes_no_nan_on_the_way():
    with jax.debug_nans(True):
        gradient = jax.grad(lambda a: jnp.trace(jgo.funmh(a, jnp.log)))(2 * jnp.eye(2))
    np.testing.assert_allclose(gradient, np.eye(2) / 2)


def test_slopes_at_kinks_and_at_zero():
    def slope(f, values):
        return jax.grad(lambda a: jnp.trace(f(a)))(jnp.diag(jnp.float32(values)))

    assert_same(slope(jgo.project_psd, [-1, 0, 2]), np.float32(np.diag([0, 0, 1])))
    floored = functools.partial(jgo.sqrtmh, floor=0)
    assert_same(slope(floored, [-1, 0, 4]), np.float32(np.diag([0, 0, 0.25])))
    linear = jax.hessian(lambda a: jgo.powmh(a, 1).sum())(np.zeros((2, 2), np.float32))
    assert not linear.any()


def test_nan_in_padding_reaches_no_gradient():
    a, sizes = ragged(positive_definite(np.random.default_rng(0), (4, 3, 3), "float32"))
    cotangent = np.where(np.isnan(a), np.nan, random(np.random.default_rng(1), a.shape, "float32"))

    def gradients(a, cotangent, sizes=None):
        return jax.vjp(lambda a, p: jgo.powmh(a, p, sizes=sizes), a, np.float32(-0.5))[1](cotangent)

    in_a, in_p = jax.jit(gradients)(a, cotangent, sizes)
    assert np.isfinite(in_p) and not np.asarray(in_a)[np.isnan(a)].any()
    alone, _ = jax.jit(gradients)(a[2, :2, :2], cotangent[2, :2, :2])
    np.testing.assert_allclose(in_a[2, :2, :2], alone, atol=1e-5)
