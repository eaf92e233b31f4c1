"""Derivatives of `eigh` and `eigvalsh`."""

import functools

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxgpuops as jgo
from tests.helpers import random, run


def pushforward(a, da, **options):
    return jax.jvp(functools.partial(jgo.eigh, **options), (a,), (da,))[1]


@pytest.mark.parametrize(
    ("n", "dtype", "options"),
    [
        (3, "float64", {}),
        (10, "float64", {"UPLO": "U", "symmetrize_input": False}),
        (3, "complex128", {"symmetrize_input": False}),
    ],
)
@pytest.mark.slow
def test_second_derivatives_match_finite_differences(n, dtype, options, x64):
    a = random(np.random.default_rng(0), (2, n, n), dtype)
    check_grads(jax.jit(functools.partial(jgo.eigh, **options)), (a,), order=2, eps=1e-6)
    check_grads(jax.jit(functools.partial(jgo.eigvalsh, **options)), (a,), order=2, eps=1e-6)


def test_a_simple_vector_among_repeated_values(any_implementation):
    a, da = np.diag(np.float32([4, 1, 1])), np.float32([[0, 1, 0], [1, 0, 0], [0, 0, 0]])
    dw, dv = run(pushforward, a, da, implementation=any_implementation)
    np.testing.assert_allclose(dv[:, 2], [0, 1 / 3, 0], atol=1e-6)
    assert np.isfinite(dv).all() and not dw.any()


def test_a_simple_vector_keeps_its_true_higher_derivatives(x64):
    a, da = np.diag([4.0, 1, 1]), np.array([[1.0, 2, 3], [2, -1, 5], [3, 5, 2]])

    def top(t):
        return jgo.eigh(a + t * da).eigenvectors[:, 2]

    times = np.linspace(-0.02, 0.02, 13)
    path = np.linalg.eigh(a + times[:, None, None] * da).eigenvectors[..., 2]
    taylor = np.polynomial.polynomial.polyfit(times, path * np.sign(path[:, :1]), 8)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(jax.jacrev(top)))(0.0), 2 * taylor[2], atol=1e-6)
    np.testing.assert_allclose(
        jax.jit(jax.jacrev(jax.jacfwd(jax.jacfwd(top))))(0.0), 6 * taylor[3], atol=1e-4
    )


@pytest.mark.parametrize("scale", [0, 1, 1e-30])
def test_fully_repeated_values_give_finite_derivatives(scale):
    loss = jax.jit(jax.grad(lambda a: sum((x**3).sum() for x in jgo.eigh(a))))
    assert np.isfinite(loss(scale * np.eye(3, dtype=np.float32))).all()


def test_the_ignored_triangle(any_implementation):
    def derivatives(a, **how):
        values = functools.partial(jgo.eigvalsh, UPLO="L", symmetrize_input=False, **how)
        return *jax.jvp(values, (a,), (np.float32([[0, np.nan], [0, 0]]),)), jax.grad(
            lambda a: values(a)[1]
        )(a)

    w, dw, gradient = run(
        derivatives, np.float32([[2, 99], [1, 2]]), implementation=any_implementation
    )
    np.testing.assert_allclose(w, [1, 3], rtol=1e-6)
    np.testing.assert_allclose(gradient, [[0.5, 0], [1, 0.5]], atol=1e-6)
    assert not dw.any()
