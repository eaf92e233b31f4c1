"""The values and vectors of `eigh` and `eigvalsh`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops.eigen import reference
from tests.helpers import assert_same, random, run
from tests.matrices import hard_matrices, lapack_measures


def check_accuracy(n, dtype, solve):
    rng = np.random.default_rng(n)
    noise = random(rng, (200, n, n), dtype)
    a = np.concatenate([hard_matrices(n, dtype, rng), noise + noise.conj().mT])
    w, v = solve(a)
    assert (w.dtype, v.dtype) == (a.real.dtype, a.dtype)
    assert all(measure < 20 for measure in lapack_measures(a, w, v))
    assert (w[:, 1:] >= w[:, :-1]).all()
    # An entry that is the largest, up to rounding, is real and positive.
    largest = abs(v) >= abs(v).max(-2, keepdims=True) * (1 - 4 * np.finfo(dtype).eps)
    assert (largest & (v.real > 0) & (v.imag == 0)).any(-2).all()


@pytest.mark.races
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "n", [1, 2, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 9))]
)
def test_accuracy(n, dtype, implementation, x64):
    check_accuracy(n, dtype, lambda a: run(jgo.eigh, a, implementation=implementation))


@pytest.mark.parametrize(
    ("n", "dtype"), [(9, "float32"), (33, "float64"), (3, "complex64"), (12, "complex128")]
)
def test_auto_takes_what_the_kernel_does_not(n, dtype, x64):
    check_accuracy(n, dtype, lambda a: jax.device_get(jgo.eigh(a)))


def test_the_reference_takes_a_long_batch_in_parts(monkeypatch):
    monkeypatch.setattr(reference, "LARGEST_BATCH", 100)
    check_accuracy(5, "complex64", lambda a: jax.device_get(jgo.eigh(a)))


def test_ones_just_past_a_size_class():
    np.testing.assert_allclose(jgo.eigvalsh(np.ones((33, 33))), [0] * 32 + [33], atol=1e-4)


@pytest.mark.parametrize("n", [1, 4, 5])
def test_eigvalsh_agrees_with_numpy(n, implementation):
    a = random(np.random.default_rng(0), (3, 50, n, n), "float32")
    expected = np.linalg.eigvalsh((a.astype(float) + a.mT) / 2)
    np.testing.assert_allclose(
        run(jgo.eigvalsh, a, implementation=implementation), expected, atol=3e-6
    )


def test_signs_and_extreme_scale(any_implementation):
    w, v = run(
        jgo.eigh,
        np.float32([[[5, 2], [2, 2]], [[3e38, 0], [0, 1]], [[0, 3e38], [3e38, 0]]]),
        implementation=any_implementation,
    )
    np.testing.assert_allclose(v[0], np.array([[-1, 2], [2, 1]]) / 5**0.5, atol=1e-6)
    np.testing.assert_allclose(w[1:, 1], 3e38, rtol=1e-6)
    assert np.isfinite(w).all() and np.isfinite(v).all()


@pytest.mark.parametrize("uplo", [None, "L", "U"])
def test_the_other_triangle_is_never_read(uplo, any_implementation):
    a = np.float32([[[2, junk], [1, 2]] for junk in (99, np.nan, 3e38)])
    a = a.mT if uplo == "U" else a
    w, _ = run(jgo.eigh, a, UPLO=uplo, symmetrize_input=False, implementation=any_implementation)
    np.testing.assert_allclose(w, [[1, 3]] * 3, rtol=1e-6)


def test_bad_or_slow_neighbours_change_no_bit(any_implementation):
    rng = np.random.default_rng(0)
    calm = np.float32(np.diag([1, -0.0, 3, 4]) + 1e-4 * random(rng, (150, 4, 4), "float32"))
    calm[::4] = np.diag([1, -0.0, 3, 3])
    rough = calm.copy()
    rough[1::2] = random(rng, (75, 4, 4), "float32")
    rough[1, 0, 1], rough[3, 2, 2], rough[149, 3, 0] = np.nan, np.inf, -np.inf
    bad = np.isin(np.arange(150), [1, 3, 149])
    for alone, together in zip(
        *(run(jgo.eigh, a, implementation=any_implementation) for a in (calm, rough)), strict=True
    ):
        assert np.isnan(together[bad]).all() and np.isfinite(together[~bad]).all()
        assert_same(together[::2].view(np.int32), alone[::2].view(np.int32))


@pytest.mark.parametrize("shape", [(0, 3, 3), (4, 0, 0)])
def test_empty(shape, any_implementation):
    w, v = jgo.eigh(np.zeros(shape, np.complex64), implementation=any_implementation)
    assert (w.shape, v.shape) == (shape[:-1], shape)
    gradient = jax.grad(lambda a: jgo.eigh(a, implementation=any_implementation)[1].real.sum())(v)
    assert gradient.shape == shape


def test_it_returns_jaxs_named_tuple_and_promotes_integers():
    result = jgo.eigh([[2, 1], [1, 2]])
    assert type(result) is type(jnp.linalg.eigh(np.eye(2)))
    assert result.eigenvalues.dtype == np.float32
    np.testing.assert_allclose(result.eigenvalues, [1, 3], rtol=1e-6)
