"""Cholesky, QR, the solves and the determinants: their options, and what bad matrices get."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxgpuops as jgo
from jaxgpuops import linalg
from tests.support import factorisations
from tests.support.helpers import assert_same, random, run
from tests.support.matrices import positive_definite

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def test_the_eigensolvers_are_the_same_objects():
    assert linalg.eigh is jgo.eigh and linalg.eigvalsh is jgo.eigvalsh


def test_a_zero_pivot_is_swapped_away(any_implementation):
    x = run(linalg.solve, [[0, 1], [1, 1]], [2, 5], implementation=any_implementation)
    assert_same(x, np.float32([3, 2]))


def test_a_determinant_past_overflow(any_implementation):
    a = np.float32(1e30 * np.eye(8))
    sign, size = run(linalg.slogdet, a, implementation=any_implementation)
    assert sign == 1
    assert size == pytest.approx(552.62, abs=0.005)


@pytest.mark.quick("reference")
def test_nothing_overflows_on_the_way_to_a_determinant(implementation):
    blocks = np.float32(
        [
            [[[1e30, 0], [0, 1e30]], [[0, 1e-30], [1e-30, 0]]],
            [[[1e30, 1e30], [1e-30, 2e-30]], [[1e30, 1e-30], [1e30, 3e-30]]],
            [[[3e38, 3e38], [3e38, -3e38]], [[1e-37, 0], [0, 1e-37]]],
            [[[1e30, 0], [0, 1e30]], [[1e30, 0], [0, -1e30]]],
            [[[1e-30, 0], [0, 1e-30]], [[1e-30, 0], [0, 1e-30]]],
        ]
    )
    a = np.float32([scipy.linalg.block_diag(*pair) for pair in blocks])
    found = run(linalg.det, a, implementation=implementation)
    np.testing.assert_allclose(found, [-1, 2, -1800, -np.inf, 0], rtol=1e-5)


def test_a_product_of_many_pivots():
    a = np.diag(np.float32([1.99] * 150 + [0.5] * 150))
    np.testing.assert_allclose(jax.jit(linalg.det)(a), 0.995**150, rtol=1e-4)


@pytest.mark.quick("reference-3-complex64", "interpret-3-float32")
@pytest.mark.parametrize(
    ("n", "dtype"), [(1, "float32"), (3, "float32"), (3, "complex64"), (5, "float64")]
)
def test_values_agree_with_numpy_and_bad_matrices_stay_apart(n, dtype, implementation, x64):
    rng = np.random.default_rng(0)
    a, b = random(rng, (7, n, n), dtype), random(rng, (n, 2), dtype)
    a[4, :, -1], a[5, -1, -1], a[6, 0, -1] = 0, np.inf, np.nan

    def everything(a, b, **how):
        signed = linalg.slogdet(a, **how)
        return linalg.solve(a, b, **how), linalg.inv(a, **how), linalg.det(a, **how), *signed

    results = run(everything, a, b, implementation=implementation)
    good = a[:4]
    expected = np.linalg.solve(good, b), np.linalg.inv(good), np.linalg.det(good)
    for result, truth in zip(results, (*expected, *np.linalg.slogdet(good)), strict=True):
        assert result.dtype == truth.dtype
        assert_close(result[:4], truth)
        assert np.isnan(result[5:]).all()
    assert not any(np.isfinite(x[4]).all(0).any() for x in results[:2])
    assert [x[4] for x in results[2:]] == [0, 0, -np.inf]


@pytest.mark.quick("reference-False-True", "interpret-True-False")
@pytest.mark.parametrize("symmetrize", [False, True])
@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_and_returns_the_right_triangles(upper, symmetrize, implementation):
    rng = np.random.default_rng(0)
    a, noise = positive_definite(rng, (6, 3, 3), "complex64"), random(rng, (3, 3), "complex64")
    a[2, 2, 2], a[3, 0, 0], a[4, 2, 0], a[5] = -1, np.inf, np.nan, 0
    unread = noise - noise.conj().T if symmetrize else np.triu(noise * np.nan, 1) + 1j * np.eye(3)
    options = {"upper": upper, "symmetrize_input": symmetrize, "implementation": implementation}
    factor = run(linalg.cholesky, np.complex64(a + unread), **options)
    factor = factor.conj().mT if upper else factor
    assert_close(factor[:2], np.linalg.cholesky(a[:2]))
    assert not np.triu(factor, 1).any()
    assert (np.isnan(factor[2:]) == np.tri(3, dtype=bool)).all()


@pytest.mark.quick("reference")
def test_a_positive_definite_solve(implementation):
    rng = np.random.default_rng(0)
    a, b = positive_definite(rng, (4, 3, 3), "complex64"), random(rng, (3,), "float32")
    a[2, 1, 1], a[3, 0, 2] = -1, np.inf
    skew = np.complex64([[1j, 2, 0], [-2, 0, 0], [0, 0, 0]])
    x = run(linalg.solve, a + skew, b, assume_a="pos", implementation=implementation)
    assert_close(x[:2], np.linalg.solve(a[:2], b))
    assert np.isnan(x[2:]).all()


def with_nan_in_the_rest(a, lower, unit_diagonal=False):
    read = np.tri(a.shape[-1], k=-unit_diagonal, dtype=bool)
    return np.where(read if lower else read.T, a, np.nan)


@pytest.mark.quick("reference-C-True-False", "reference-1-False-True", "interpret-C-False-False")
@pytest.mark.parametrize("unit_diagonal", [False, True])
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("trans", [0, 1, "C"])
def test_solve_triangular(trans, lower, unit_diagonal, implementation):
    rng = np.random.default_rng(0)
    a, b = random(rng, (4, 3, 3), "complex64"), random(rng, (4, 3, 2), "complex64")
    a[2, 2, 2], b[2], a[3, 0, 1], a[3, 1, 0], b[1, 1, 1] = 0, 0, np.inf, np.inf, np.nan
    options = {"trans": trans, "lower": lower, "unit_diagonal": unit_diagonal}
    given = with_nan_in_the_rest(a, lower, unit_diagonal)
    x = run(linalg.solve_triangular, given, b, **options, implementation=implementation)
    assert_close(x[0], scipy.linalg.solve_triangular(a[0], b[0], **options))
    assert_close(x[1, :, 0], scipy.linalg.solve_triangular(a[1], b[1, :, 0], **options))
    assert np.isfinite(x[2]).all() == unit_diagonal
    assert np.isnan(x[3]).all()


@pytest.mark.quick("reference-False")
@pytest.mark.parametrize("lower", [False, True])
def test_cho_solve(lower, implementation):
    rng = np.random.default_rng(0)
    c, b = random(rng, (3, 3), "complex64") + 3, random(rng, (2, 3, 2), "complex64")

    def solve(c, b, **how):
        return linalg.cho_solve((c, lower), b, **how)

    x = run(solve, with_nan_in_the_rest(c, lower), b, implementation=implementation)
    assert_close(x, [scipy.linalg.cho_solve((c, lower), each) for each in b])


def test_cho_solve_takes_what_cho_factor_returns():
    a, b = np.float32([[4, 1], [1, 3]]), np.float32([1, 2])
    for factor in jax.scipy.linalg.cho_factor, jax.jit(jax.scipy.linalg.cho_factor):
        assert_close(linalg.cho_solve(factor(a), b), np.linalg.solve(a, b))


@pytest.mark.quick("reference-shapes0")
@pytest.mark.parametrize("shapes", [((2, 1, 3, 3), (4, 3, 2)), ((3, 3), (3, 3, 1))])
def test_batches_broadcast(shapes, implementation):
    rng = np.random.default_rng(0)
    a, b = (random(rng, shape, "float32") for shape in shapes)
    assert_close(run(linalg.solve, a, b, implementation=implementation), np.linalg.solve(a, b))


@pytest.mark.quick(
    "reference-4-2-complete-complex64", "reference-2-3-r-float32", "interpret-3-2-reduced-float32"
)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
@pytest.mark.parametrize(("m", "n"), [(3, 2), (4, 2), (2, 3)])
def test_qr_of_hard_matrices(m, n, mode, dtype, implementation):
    a = factorisations.hard_rectangles(m, n, dtype, np.random.default_rng(0))
    bad = np.where(np.eye(m, n, dtype=bool)[::-1], np.inf, a[-1:])
    found = run(linalg.qr, np.concatenate([a, bad]), mode=mode, implementation=implementation)
    q, r = (linalg.qr(a, implementation=implementation).Q, found) if mode == "r" else found
    assert r.shape[1:] == (m if mode == "complete" else min(m, n), n)
    assert not np.tril(r, -1).any()
    assert np.isnan(r[-1, 0]).all() and (mode == "r" or np.isnan(q[-1]).all())
    q, r = np.asarray(q[: len(a)]), r[: len(a)]
    assert factorisations.residual(a, q, r) < factorisations.BOUND
    assert factorisations.loss_of_orthogonality(q) < factorisations.BOUND
    diagonal = np.linalg.diagonal(r)
    assert (diagonal.real >= 0).all() and not diagonal.imag.any()


def test_raw_reflections_are_lapacks():
    a = random(np.random.default_rng(0), (2, 4, 3), "float32")
    a[1, 3, 2] = np.inf
    for found, truth in zip(linalg.qr(a, "raw"), np.linalg.qr(a[0], "raw"), strict=True):
        assert_close(found[0], truth)
        assert np.isnan(found[1]).all()


@pytest.mark.quick("reference-3-complex64", "interpret-2-float32")
@pytest.mark.parametrize(("n", "dtype"), [(2, "float32"), (3, "complex64"), (8, "float32")])
def test_the_generalised_eigenproblem(n, dtype, implementation):
    rng = np.random.default_rng(0)
    a, b = random(rng, (1, n, n), dtype), positive_definite(rng, (n + 3, n, n), dtype)
    b[-1, -1, -1], b[-2, 0, -1] = -1, np.inf
    sizes = np.minimum(np.arange(n + 3, dtype=np.int32), n)
    outside = np.indices((n, n)).max(0) >= sizes[:, None, None]

    def solve(a, b, sizes, **how):
        return jgo.eigh(a, "U", False, b=b, sizes=sizes, **how)

    given = [with_nan_in_the_rest(x, lower=False) for x in (a, np.where(outside, np.nan, b))]
    w, v = run(solve, *given, sizes, implementation=implementation)
    assert np.isnan(w[-2:]).all() and np.isnan(v[-2:]).all()
    assert not v[outside].any() and not w[outside[:, 0]].any()
    for k in range(1, n + 1):
        values, vectors = scipy.linalg.eigh(a[0, :k, :k], b[k, :k, :k], lower=False)
        pivots = vectors[abs(vectors).argmax(0), range(k)]
        assert_close(w[k, :k], values)
        assert_close(v[k, :k, :k], vectors * abs(pivots) / pivots, atol=1e-4)


def test_a_generalised_problem_too_large_for_its_kernel_keeps_the_eigensolvers():
    a = jax.ShapeDtypeStruct((512, 130, 130), np.float32)
    steps = jgo.explain(lambda a, b: jgo.eigh(a, b=b, implementation="pallas"), a, a, device="H100")
    assert [(step.operation, step.kernel) for step in steps] == [("eigh", "householder_divide")]


@pytest.mark.quick("shape1")
@pytest.mark.parametrize("shape", [(0, 2, 2), (2, 0, 0)])
def test_empty_arrays(shape):
    def everything(module, a):
        solved = module.solve(a, a), module.inv(a), module.cholesky(a)
        return *solved, module.det(a), *module.slogdet(a), *module.qr(a)

    @jax.jit
    def with_gradient(a):
        results, pull_back = jax.vjp(functools.partial(everything, linalg), a)
        return *results, *pull_back(results)

    a = np.zeros(shape, np.float32)
    for found, truth in zip(with_gradient(a), (*everything(np.linalg, a), a), strict=True):
        assert_same(found, truth)


def test_the_complete_q_of_no_columns():
    assert_same(linalg.qr(np.zeros((2, 0), np.float32), "complete").Q, np.eye(2, dtype=np.float32))


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("int32", "bool", "float32"),
        ("float32", "int64", "float32"),
        ("float64", "complex64", "complex128"),
    ],
)
def test_types_are_promoted_as_jax_does(a, b, result, x64):
    assert jax.eval_shape(linalg.solve, np.eye(2, dtype=a), np.ones(2, b)).dtype == result


A = np.ones((4, 3, 3), np.float32)
BAD_CALLS = [
    (lambda: linalg.inv(A[..., :2]), ValueError, r"a has shape \(4, 3, 2\).*square"),
    (lambda: linalg.det(A.astype(jnp.bfloat16)), TypeError, "bfloat16.*float32"),
    (lambda: linalg.qr(A[0, 0]), ValueError, r"a has shape \(3,\).*matrices"),
    (lambda: linalg.qr(A, "economic"), ValueError, "mode='economic'.*'reduced'"),
    (lambda: linalg.qr(A, "raw", implementation="pallas"), ValueError, '"raw".*"auto"'),
    (lambda: linalg.solve(A, A[..., 0]), ValueError, r"b has shape \(4, 3\).*b\[..., None\]"),
    (lambda: linalg.solve(A, 1.0), ValueError, r"b has shape \(\)"),
    (lambda: linalg.solve(A, A[:2]), ValueError, r"\(2, 3, 3\).*broadcast"),
    (lambda: linalg.solve(A, A, assume_a="sym"), ValueError, "assume_a='sym'.*'pos'"),
    (lambda: linalg.solve_triangular(A, A, "H"), ValueError, "trans='H'.*'C'"),
    (lambda: linalg.cho_solve(A, A), TypeError, "(?s)c_and_lower=.*pair"),
    (lambda: linalg.cholesky(A, upper="U"), TypeError, "upper='U'.*True or False"),
    (lambda: linalg.slogdet(A, method="svd"), ValueError, "method='svd'.*'lu'"),
    (lambda: linalg.inv(A, implementation="xla"), ValueError, "implementation='xla'"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        jax.eval_shape(call)
