"""`relative_floor`, in the matrix functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.helpers import random, run


def with_values(values, dtype):
    n = len(values)
    q = np.linalg.qr(random(np.random.default_rng(0), (n, n), dtype)).Q
    return (q * np.asarray(values, q.real.dtype)) @ q.conj().T


def root(a, share, floor=-np.inf):
    w, v = np.linalg.eigh((a + a.conj().T) / 2)
    return (v * np.maximum(w, max(share * w[-1], floor)) ** -0.25) @ v.conj().T


@pytest.mark.quick("reference-20", "interpret-3")
@pytest.mark.parametrize("n", [3, 20])
def test_each_matrix_has_its_own_floor(any_implementation, n):
    a = with_values([0] * (n - 2) + [0.5, 1], "float32") * np.float32(
        [[[1e-20]], [[1]], [[1e20]], [[0]]]
    )
    shares, floors = np.float32([0.01, 0.01, 0.7, 0.01]), np.float32([0, 0.1, 0, 1e-8])

    def f(a, shares, floors, **how):
        return jgo.powmh(a, -0.25, relative_floor=shares, floor=floors, **how)

    results = run(f, a, shares, floors, implementation=any_implementation)
    for result, *case in zip(results, np.float64(a), shares, floors, strict=True):
        np.testing.assert_allclose(result, root(*case), atol=1e-4 * abs(root(*case)).max())


def test_padding_is_not_the_largest_value():
    a = np.diag(np.float32([0, 4, 1e6]))
    for f, expected in [
        (jgo.sqrtmh, [1, 2]),
        (jgo.inv_sqrtmh, [1, 0.5]),
        (jgo.logmh, [0, np.log(4)]),
    ]:
        result = f(a, relative_floor=0.25, sizes=2)
        np.testing.assert_allclose(result, np.diag([*expected, 0]), atol=1e-6)


def test_it_takes_one_solve():
    def loss(a):
        return jgo.inv_sqrtmh(a, relative_floor=1e-6).sum()

    a = jax.ShapeDtypeStruct((9, 300, 300), np.float32)
    steps = jgo.explain(jax.grad(loss), a, device="H100")
    assert [step.operation for step in steps] == ["eigh"]


@pytest.mark.quick("reference-values1-complex128")
@pytest.mark.parametrize(
    ("values", "dtype"), [([0, 1, 2], "float64"), ([0, 0, 0, 0.7, 0.7, 1, 2], "complex128")]
)
def test_derivatives_follow_the_largest_value(any_implementation, values, dtype, x64):
    a, n = with_values(values, dtype), len(values)
    e, weights = random(np.random.default_rng(1), (2, n, n), dtype)

    def loss(t, power):
        return (power(a + t * e, 0.2 + 0.1 * t) * weights).sum().real

    def derivatives(t, **how):
        def power(a, share):
            padded = jnp.pad(a, (0, 1), constant_values=np.nan)
            return jgo.powmh(padded, -0.25, relative_floor=share, sizes=n, **how)[:n, :n]

        first = jax.grad(lambda t: loss(t, power))
        return jax.jvp(first, (t,), (1.0,))

    first, second = run(derivatives, 0.0, implementation=any_implementation)
    below, at, above = (loss(t, root) for t in (-1e-4, 0, 1e-4))
    np.testing.assert_allclose(first, (above - below) / 2e-4, rtol=1e-6)
    np.testing.assert_allclose(second, (above - 2 * at + below) / 1e-8, rtol=1e-4)


@pytest.mark.quick("reference")
def test_a_repeated_largest_value_has_no_derivative_only_if_the_floor_is_reached(
    any_implementation,
):
    a = np.float32([with_values(w, "float64") for w in ([1, 2, 2], [0, 2, 2], [0, 0, 0])])

    def gradient(a, **how):
        f = functools.partial(jgo.logmh, relative_floor=0.1, floor=1e-6, **how)
        return jax.grad(lambda a: jnp.trace(f(a), 0, 1, 2).sum())(a)

    above, floored, zero = run(gradient, a, implementation=any_implementation)
    np.testing.assert_allclose(above, np.linalg.inv(a[0]), atol=1e-5)
    assert np.isnan(floored).all() and not zero.any()


@pytest.mark.quick("reference")
def test_a_floor_of_zero_has_the_derivatives_of_a_fixed_one(any_implementation):
    a, shares = (
        np.float32([np.diag(w) for w in ([-1, 4], [-1, -4], [0, 0])]),
        np.float32([0, 0.1, 0.1]),
    )

    def derivatives(a, **how):
        f = functools.partial(jgo.sqrtmh, floor=0, **how)
        return jax.jvp(f, (a,), (jnp.ones_like(a),))[1], jax.grad(lambda a: f(a).sum())(a)

    expected = [[[0, 0.4], [0.4, 0.25]], np.zeros((2, 2)), np.zeros((2, 2))]
    for result in run(derivatives, a, relative_floor=shares, implementation=any_implementation):
        np.testing.assert_allclose(result, expected, atol=1e-6)
