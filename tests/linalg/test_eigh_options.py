"""`sizes`, `b` and `subset_by_index`."""

import jax
import numpy as np
import pytest
import scipy.linalg

import jaxgpuops as jgo
from tests.support.helpers import assert_same, random, run
from tests.support.matrices import lapack_measures, positive_definite, ragged


def on_gpu(*case):
    return pytest.param(
        *case, "pallas", marks=[pytest.mark.gpu, pytest.mark.races][: 1 + (case[0] < 40)]
    )


@pytest.mark.quick("13-complex64-U-reference")
@pytest.mark.parametrize(
    ("n", "dtype", "uplo", "how"),
    [
        (13, "complex64", "U", "reference"),
        (3, "complex64", "U", "interpret"),
        (10, "complex64", "L", "interpret"),
        on_gpu(6, "float32", "L"),
        on_gpu(5, "complex128", "U"),
        on_gpu(16, "float32", "U"),
        on_gpu(21, "complex64", "L"),
        on_gpu(37, "float32", "L"),
        on_gpu(90, "float64", "U"),
        on_gpu(130, "complex128", "L"),
    ],
)
def test_only_the_leading_square_of_one_triangle_is_read(n, dtype, uplo, how, x64):
    noise = random(np.random.default_rng(0), (2 * n + 2, n, n), dtype)
    a, sizes = ragged(noise + noise.conj().mT)
    given = np.where(np.tri(n, dtype=bool) if uplo == "L" else np.tri(n, dtype=bool).T, a, np.nan)
    given[-2, 0, 0] = np.nan

    def solve(a, sizes, **how):
        options = {"UPLO": uplo, "symmetrize_input": False, "sizes": sizes, **how}
        return *jgo.eigh(a, **options), jgo.eigvalsh(a, **options)

    results = run(solve, given, sizes, implementation=how)
    for i, (size, w, v, values) in enumerate(zip(sizes, *results, strict=True)):
        assert not (w[size:].any() or values[size:].any() or v[size:].any() or v[:, size:].any())
        w, v, values = w[:size], v[:size, :size], values[:size]
        if i == len(a) - 2:
            assert np.isnan(w).all() and np.isnan(v).all() and np.isnan(values).all()
        elif size:
            assert max(lapack_measures(a[i, :size, :size], w, v)) < 20
            np.testing.assert_allclose(values, w, atol=20 * np.finfo(dtype).eps * abs(w).max())
            assert (np.diff(w) >= 0).all()


def test_mixed_sizes(any_implementation):
    a = np.pad(np.float32([[2, 1], [1, 2]]), (0, 2), constant_values=np.nan)

    def f(a, **how):
        w, pullback = jax.vjp(lambda a: jgo.eigvalsh(a, sizes=2, **how), a)
        return w, *pullback(np.ones(4, np.float32))

    w, gradient = run(f, a, implementation=any_implementation)
    np.testing.assert_allclose(w, [1, 3, 0, 0], rtol=1e-6)
    np.testing.assert_allclose(gradient, np.diag([1, 1, 0, 0]), atol=1e-6)


@pytest.mark.parametrize(
    "sizes",
    [[-3, 1, 9], np.int64([-(2**32) + 2, 1, 2**32]), np.uint32([0, 1, 2**31]), np.int8([0, 1, 2])],
)
def test_sizes_are_clamped(sizes):
    assert_same(jgo.eigvalsh([np.eye(2)] * 3, sizes=sizes), np.tri(3, 2, -1, np.float32))


def test_a_subset_slices_the_result():
    a = random(np.random.default_rng(0), (3, 4, 4), "float32")
    for part, whole in zip(
        jgo.eigh(a, sizes=3, subset_by_index=(1, 4)), jgo.eigh(a, sizes=3), strict=True
    ):
        assert_same(part, whole[..., 1:4])
    assert jgo.eigvalsh(a, subset_by_index=[0, 1]).shape == (3, 1)


def test_a_multiple_of_the_identity_for_b(any_implementation):
    w = run(jgo.eigvalsh, [[2, 1], [1, 2]], b=2 * np.eye(2), implementation=any_implementation)
    np.testing.assert_allclose(w, [0.5, 1.5], rtol=1e-6)


@pytest.mark.parametrize(("n", "dtype"), [(4, "complex64"), (12, "float32")])
@pytest.mark.parametrize("how", ["reference", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_the_generalised_problem_agrees_with_scipy(n, dtype, how):
    rng = np.random.default_rng(0)
    a, b = random(rng, (2, 1, n, n), "float32"), positive_definite(rng, (5, n, n), dtype)
    b[2, -1, -1], b[3, 0, 0], b[4] = -1, np.inf, 0

    def solve(a, b, **how):
        return jgo.eigh(a, "L", False, b=b, **how)

    w, v = run(solve, a, b + np.triu(np.full_like(b, np.nan), 1), implementation=how)
    assert np.isnan(w[:, 2:]).all() and np.isnan(v[:, 2:]).all()
    for i, j in np.ndindex(2, 2):
        values, vectors = scipy.linalg.eigh(a[i, 0].astype(complex), b[j].astype(complex))
        pivots = vectors[abs(vectors).argmax(0), range(n)]
        np.testing.assert_allclose(w[i, j], values, atol=2e-5)
        np.testing.assert_allclose(v[i, j], vectors * abs(pivots) / pivots, atol=1e-4)
