"""The values of the matrix functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxgpuops as jgo
from tests.support.helpers import assert_same, run
from tests.support.matrices import positive_definite, ragged

FUNCTIONS = {
    "sqrtmh": (jgo.sqrtmh, scipy.linalg.sqrtm),
    "inv_sqrtmh": (jgo.inv_sqrtmh, lambda a: np.linalg.inv(scipy.linalg.sqrtm(a))),
    "logmh": (jgo.logmh, scipy.linalg.logm),
    "powmh": (
        lambda a, **how: jgo.powmh(a, -0.25, **how),
        lambda a: scipy.linalg.fractional_matrix_power(a, -0.25),
    ),
    "expmh": (jgo.expmh, scipy.linalg.expm),
    "project_psd": (
        lambda a, **how: jgo.project_psd(a - 2 * np.eye(a.shape[-1], dtype=a.dtype)[None], **how),
        lambda a: (lambda x: (x + scipy.linalg.polar(x)[1]) / 2)(a - 2 * np.eye(len(a))),
    ),
    "funmh": (lambda a, **how: jgo.funmh(a, jnp.cos, **how), scipy.linalg.cosm),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_agrees_with_scipy_and_ignores_padding(name):
    ours, theirs = FUNCTIONS[name]
    a, sizes = ragged(positive_definite(np.random.default_rng(0), (6, 5, 5), "complex64"))
    for given, size, result in zip(a, sizes, jax.jit(ours)(a, sizes=sizes), strict=True):
        expected = np.zeros((5, 5), complex)
        if size:
            expected[:size, :size] = theirs(given[:size, :size].astype(complex))
        np.testing.assert_allclose(result, expected, atol=1e-5 * max(1, abs(expected).max()))
        assert_same(result, np.conj(result.T))


def gpu_cases():
    for dtype, largest in {"float32": 8, "float64": 5, "complex64": 5, "complex128": 4}.items():
        for n in 1, 3, largest, largest + 1, 20:
            # Past that the products are XLA's, and its autotuner stalls under the race checker.
            races = [pytest.mark.races] if n <= largest else []
            yield pytest.param(n, dtype, "pallas", marks=[pytest.mark.gpu, *races])


@pytest.mark.parametrize(
    ("n", "dtype", "how"),
    [(3, "float32", "interpret"), (2, "complex128", "interpret"), *gpu_cases()],
)
def test_kernels_agree_with_scipy_in_value_and_derivative(n, dtype, how, x64):
    rng = np.random.default_rng(n)
    a, da = positive_definite(rng, (2, 130, n, n), dtype)
    skew = np.triu(da) - np.triu(da).conj().mT

    def f(a, da, **how):
        return jax.jvp(lambda a: jgo.expmh(a, **how), (a,), (da,))

    kernels = [step.kernel for step in jgo.explain(f, a, da, implementation=how)]
    assert kernels.count("fused") == (2 if a[0].nbytes <= 256 else 0)
    expected = np.stack(
        [scipy.linalg.expm_frechet(*pair) for pair in zip(a + 0j, da + 0j, strict=True)], 1
    )
    tolerance = 200 * np.finfo(dtype).eps * abs(expected).max()
    np.testing.assert_allclose(run(f, a, da + skew, implementation=how), expected, atol=tolerance)


def test_a_singular_covariance(any_implementation):
    a = np.outer([1, 2, 2], [1, 2, 2]).astype(np.float32)
    np.testing.assert_allclose(
        run(jgo.sqrtmh, a, implementation=any_implementation), a / 3, atol=2e-3
    )


def test_floors_and_negative_values():
    a = np.float32([np.diag([-1e-8, 4]), np.diag([-1, 4])])
    assert_same(jgo.sqrtmh(a)[0], np.float32(np.diag([0, 2])))
    assert np.isnan(jgo.sqrtmh(a)[1]).all()
    np.testing.assert_allclose(
        jgo.inv_sqrtmh(a, floor=[0.25, 16]), [np.diag([2, 0.5]), np.diag([0.25, 0.25])], rtol=1e-6
    )
    np.testing.assert_allclose(jgo.powmh(a, [0, 3]), [np.eye(2), np.diag([-1, 64])], rtol=1e-6)


def test_a_whole_power_keeps_a_small_negative_value():
    values = np.float32([-2, *np.geomspace(1, 1e6, 99)])
    corners = jgo.powmh(np.tile(np.diag(values), (4, 1, 1)), [1, 2, -1, 0.5])[:, 0, 0]
    np.testing.assert_allclose(corners, [-2, 4, -0.5, 0], rtol=1e-6)
    np.testing.assert_allclose(jgo.funmh(np.diag(values), lambda w: w)[0, 0], -2, rtol=1e-6)


def test_a_whole_power_of_a_singular_matrix_has_a_slope_in_the_power():
    slope = jax.grad(lambda p: jgo.powmh(np.float32(np.diag([-1e-8, 2])), p).sum())(2.0)
    np.testing.assert_allclose(slope, 4 * np.log(2), rtol=1e-6)


@pytest.mark.parametrize("samples", [1000, 30_000])
def test_the_root_of_a_covariance_of_collinear_features(samples, any_implementation):
    rng, count = np.random.default_rng(0), 600_000 // samples
    x = np.float32(rng.standard_normal((count, samples, 1)) * rng.uniform(0.5, 3, (count, 1, 2)))
    covariance = np.cumsum(x[..., None] * x[..., None, :], 1)[:, -1] / samples
    root = run(jgo.sqrtmh, covariance, implementation=any_implementation)
    np.testing.assert_allclose(root @ root, covariance, rtol=1e-4)


def test_a_bad_matrix_stays_bad_and_alone():
    a = np.float32([np.eye(2), [[np.inf, 0], [0, 1]]])
    for result in jgo.sqrtmh(a, floor=0.5), jgo.project_psd(a), jgo.funmh(a, jnp.ones_like):
        assert_same(result, np.float32([np.eye(2), np.full((2, 2), np.nan)]))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_complex_function_with_arguments_that_broadcast(dtype):
    a, times = (
        positive_definite(np.random.default_rng(0), (2, 3, 4, 4), dtype),
        np.float32([1, 2, 3]),
    )

    def evolve(w, t, power):
        return jnp.exp(-1j * (t * w**power).astype(np.complex64))

    expected = scipy.linalg.expm(-1j * times[:, None, None] * (a @ a))
    np.testing.assert_allclose(jgo.funmh(a, evolve, times, 2), expected, atol=5e-5)


def test_f_never_sees_padding():
    seen = []

    def f(w):
        jax.debug.callback(lambda w: seen.append(float(w)), w)
        return w

    jgo.funmh(np.diag(np.float32([5, 7, 9])), f, sizes=2).block_until_ready()
    jax.effects_barrier()
    assert set(seen) == {5, 7}


def test_a_function_that_returns_a_constant_or_what_it_captures():
    assert_same(jgo.funmh(np.eye(2), lambda _: 2.0), np.float32(2 * np.eye(2)))
    assert jax.grad(lambda c: jnp.trace(jgo.funmh(np.eye(2), lambda _: c)))(3.0) == 2


def test_a_closure_is_read_at_each_call():
    def f(w):
        return w * factor

    for factor in 2, 3:
        assert_same(jgo.funmh(np.eye(2), f), np.float32(factor * np.eye(2)))


@pytest.mark.parametrize("shape", [(0, 3, 3), (4, 0, 0)])
def test_empty(shape):
    a = np.zeros(shape, np.float32)
    assert jgo.funmh(a, jnp.sin).shape == shape
    assert jax.grad(lambda a: jgo.logmh(a, sizes=1).sum())(a).shape == shape
