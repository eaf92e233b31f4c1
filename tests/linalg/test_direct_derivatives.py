"""The derivatives of Cholesky, QR, the solves and the determinants."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxgpuops as jgo
from jaxgpuops import linalg
from tests.support import factorisations
from tests.support.helpers import random, run
from tests.support.matrices import positive_definite
from tests.support.meshes import STYLES, on_devices

# Each takes positive definite matrices, and one matrix that the batch shares.
FUNCTIONS = {
    "cholesky": lambda a, s, **how: linalg.cholesky(a + s[None] / 99, **how),
    "upper cholesky": lambda a, s, **how: linalg.cholesky(
        a, upper=True, symmetrize_input=False, **how
    ),
    "shared b": lambda a, s, **how: linalg.solve(a, s[0], **how),
    "shared a": lambda a, s, **how: linalg.solve(s, a[..., :2], **how),
    "positive": lambda a, s, **how: linalg.solve(a, s, assume_a="pos", **how),
    "inv": lambda a, s, **how: linalg.inv(a, **how),
    "triangular": lambda a, s, **how: linalg.solve_triangular(a, s, "C", True, **how),
    "unit": lambda a, s, **how: linalg.solve_triangular(a, s, unit_diagonal=True, **how),
    "cho_solve": lambda a, s, **how: linalg.cho_solve((a, False), s, **how),
    "det": lambda a, s, **how: linalg.det(a - s[None] / 2, **how),
    "slogdet": lambda a, s, **how: linalg.slogdet(a - s[None] / 2, **how),
    "square qr": lambda a, s, **how: linalg.qr(a, **how),
    "tall qr": lambda a, s, **how: linalg.qr(a[..., :2], **how),
    "wide qr": lambda a, s, **how: linalg.qr(a[..., :2, :], **how),
    "r": lambda a, s, **how: linalg.qr(a[..., :2], "r", **how),
    "eigh": lambda a, s, **how: linalg.eigh(s, b=a, **how),
}


def operands(n, dtype, batch=2):
    rng = np.random.default_rng(0)
    shared = random(rng, (n, n), dtype) / n + np.eye(n, dtype=dtype)[::-1] * 2
    return positive_definite(rng, (batch, n, n), dtype), shared


def with_gradients(f):
    def both(*operands, **how):
        results, pull_back = jax.vjp(functools.partial(f, **how), *operands)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    return both


def assert_all_close(actual, expected, tolerance=2e-4):
    for found, truth in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.isfinite(truth).all()
        np.testing.assert_allclose(found, truth, atol=tolerance * abs(truth).max(), rtol=0)


@pytest.mark.quick(*(f"{name}-1" for name in FUNCTIONS if name not in ("square qr", "eigh", "r")))
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_differences(name, order, x64):
    f, given = functools.partial(FUNCTIONS[name], implementation="reference"), operands(4, complex)
    if order > 1:
        check_grads(jax.jit(f), given, order, eps=1e-6)
        return
    rng = np.random.default_rng(1)
    moves = tuple(random(rng, x.shape, x.dtype) for x in given)

    @jax.jit
    def slopes(step):
        at = [x + step * dx for x, dx in zip(given, moves, strict=True)]
        return jax.jvp(f, tuple(at), moves)

    (ahead, _), (behind, _), (_, slope) = (jax.device_get(slopes(t + 0j)) for t in (1e-6, -1e-6, 0))
    assert_all_close(slope, jax.tree.map(lambda p, q: (p - q) / 2e-6, ahead, behind), 1e-7)


@pytest.mark.quick("interpret-shared a-3-float32", "interpret-cholesky-3-float32")
@pytest.mark.parametrize(("n", "dtype"), [(3, "float32"), (4, "complex64"), (12, "float32")])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_kernels_gradients(name, n, dtype, kernel_implementation):
    f, given = with_gradients(FUNCTIONS[name]), operands(n, dtype)
    found = run(f, *given, implementation=kernel_implementation)
    assert_all_close(found, run(f, *given, implementation="reference"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["cholesky", "shared a", "det", "tall qr", "eigh"])
def test_the_kernels_second_derivatives(name, kernel_implementation):
    given, rng = operands(4, "float32"), np.random.default_rng(1)
    moves = tuple(random(rng, x.shape, x.dtype) for x in given)

    def f(*given, **how):
        return jax.jvp(functools.partial(with_gradients(FUNCTIONS[name]), **how), given, moves)

    found = run(f, *given, implementation=kernel_implementation)
    assert_all_close(found, run(f, *given, implementation="reference"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["cholesky", "det", "square qr", "eigh"])
def test_second_derivatives_through_scan(name):
    a, s = operands(4, "float32")

    def step(total, weight, a):
        return total + jnp.sin(weight * jax.tree.leaves(FUNCTIONS[name](a, s))[-1]).sum(), None

    def scanned(a):
        return jax.lax.scan(functools.partial(step, a=a), 0.0, np.float32([1, 2]))[0]

    def unrolled(a):
        return step(step(0.0, 1, a)[0], 2, a)[0]

    def curvature(f):
        return jax.jit(jax.grad(lambda a: jnp.square(jax.grad(f)(a)).sum()))(a)

    assert_all_close(curvature(scanned), curvature(unrolled))


@pytest.mark.quick("inv", "det", "tall qr")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_tiny_gradient_is_one_more_kernel(name):
    f = functools.partial(with_gradients(FUNCTIONS[name]), implementation="pallas")
    steps = jgo.explain(f, *operands(3, "float32"), device="H100")
    assert [step.kernel for step in steps] == ["fused"] * 2


@pytest.mark.quick("interpret-cho_solve")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_inside_fused_vmap(name, kernel_implementation):
    def of_one(a, s, **how):
        return FUNCTIONS[name](a[None], s, **how)

    def by_vmap(*given, **how):
        return jax.vmap(functools.partial(of_one, **how), (0, None))(*given)

    def f(*given, **how):
        return with_gradients(jgo.fused_vmap(of_one, (0, None), **how))(*given)

    given = operands(4 if name == "det" else 3, "float32")
    found = run(f, *given, implementation=kernel_implementation)
    assert_all_close(found, run(with_gradients(by_vmap), *given, implementation="reference"))


@pytest.mark.quick("shared a-auto-reference", "shared b-explicit-reference")
@pytest.mark.parametrize("how", ["reference", "interpret"])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["shared a", "shared b", "det", "eigh"])
def test_a_shared_operands_gradient_gathers_nothing(name, style, how):
    def gradient(f):
        return jax.grad(lambda a, s: jnp.sin(f(a, s)).sum(), 1)

    def f(a, s):
        return jax.tree.leaves(FUNCTIONS[name](a, s, implementation=how))[-1]

    given = operands(4, "float32", batch=8)
    found, collectives = on_devices(style, gradient, f, *given)
    assert set(collectives) == {"all-reduce"}
    assert_all_close(found, jax.jit(gradient(f))(*given))


def test_a_solve_can_be_transposed():
    a, s = operands(3, "complex64")
    transpose = jax.linear_transpose(lambda b: linalg.solve(a, b), s)
    assert_all_close(jax.jit(transpose)(a), np.linalg.solve(a.mT, a).sum(0))


def test_the_triangle_that_is_not_read_has_no_gradient():
    a, s = operands(3, "float32")
    a[:, 0, 1] = np.nan
    f = jax.jit(jax.grad(lambda a: linalg.cho_solve((a, True), s).sum()))
    assert np.isfinite(f(a)).all() and not np.triu(f(a), 1).any()


def det_gradient(a, **how):
    return jax.grad(lambda a: linalg.det(a, **how).sum())(a)


def cofactors(a):
    u, s, vh = np.linalg.svd(np.float64(a))
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return np.linalg.det(u @ vh)[..., None, None] * (u * others[..., None, :]) @ vh


def test_the_gradient_of_a_singular_determinant(any_implementation):
    found = run(det_gradient, np.float32([[1, 2], [2, 4]]), implementation=any_implementation)
    np.testing.assert_array_equal(found, [[4, -2], [-2, 1]])


@pytest.mark.quick("reference-3", "reference-8")
@pytest.mark.parametrize("n", [1, 3, 4, 8, 20])
def test_cofactors_of_any_rank_and_scale(n, implementation):
    """To within what a rounding of the matrix changes them by."""
    a = factorisations.hard_rectangles(n, n, "float32", np.random.default_rng(0))
    a = np.concatenate([a[: len(a) // 3] * 2.0 ** (e // n) for e in (0, -90, 90)])
    bad = np.where(np.eye(n, dtype=bool)[::-1], np.inf, a[:1])
    found = run(det_gradient, np.concatenate([a, bad]), implementation=implementation)
    s = np.linalg.svdvals(np.float64(a))
    rounding = s[:, :1] * n * float(np.finfo("float32").eps)
    errors = abs(found[:-1] - cofactors(a)).max((1, 2))
    assert (errors <= 20 * rounding[:, 0] * (s + rounding)[:, :-2].prod(-1) + 1e-36).all()
    assert np.isnan(found[-1]).all()


@pytest.mark.quick("3")
@pytest.mark.parametrize("n", [3, 5])
def test_second_derivatives_of_singular_determinants_are_true_or_nan(n):
    rng = np.random.default_rng(0)
    ranks = np.arange(60) % 3 + n - 2
    left, right, da = random(rng, (3, 60, n, n), "float32")
    a = left * (np.arange(n) < ranks[:, None, None]) @ right
    found = jax.device_get(jax.jit(lambda a: jax.jvp(det_gradient, (a,), (da,))[1])(a))
    step = 1e-5 * np.float64(da)
    expected = (cofactors(a + step) - cofactors(a - step)) / 2e-5
    finite = np.isfinite(found)
    assert finite[ranks == n].all() and (n > 3 or finite.all())
    is_true = abs(found - expected) < 1e-3 * abs(expected).max((1, 2), keepdims=True)
    assert is_true[finite].all()


@pytest.mark.quick("reference")
def test_columns_that_complete_q_have_nan_derivatives_and_spoil_no_others(implementation):
    a, da = random(np.random.default_rng(0), (2, 4, 2), "float32")

    def derivatives(a, da, mode, **how):
        f = functools.partial(linalg.qr, mode=mode, **how)
        of_first, of_last = (jax.grad(lambda a, j=j: f(a).Q[0, j])(a) for j in (0, -1))
        return *jax.jvp(f, (a,), (da,))[1], of_first, of_last

    dq, dr, first, last = run(derivatives, a, da, mode="complete", implementation=implementation)
    expected = run(derivatives, a, da, mode="reduced", implementation="reference")
    assert_all_close((dq[:, :2], dr[:2], first), expected[:3])
    assert np.isnan(dq[:, 2:]).all() and np.isnan(last).all() and not dr[2:].any()


@pytest.mark.exhaustive
def test_one_real_column_that_completes_q_has_derivatives(x64):
    a = random(np.random.default_rng(0), (2, 4, 3), "float64")
    check_grads(jax.jit(functools.partial(linalg.qr, mode="complete")), (a,), 2, eps=1e-6)


@pytest.mark.exhaustive
def test_ties_in_the_kernels_generalised_solutions_are_found(kernel_implementation):
    basis, db = np.random.default_rng(0).standard_normal((2, 500, 3, 3))
    given = np.float32([(basis.mT * [1, 1, 4]) @ basis, basis.mT @ basis, db])

    def slope(a, b, db, **how):
        return jax.jvp(lambda b: jgo.eigh(a, b=b, **how).eigenvectors, (b,), (db,))[1]

    dv = run(slope, *given, implementation=kernel_implementation)
    assert np.isnan(dv[:, 0, :2]).all(-1).mean() > 0.98 and np.isfinite(dv[:, 0, 2]).mean() > 0.98


@pytest.mark.exhaustive
def test_the_gradient_of_a_generalised_problem_too_large_for_its_kernel():
    a, b = positive_definite(np.random.default_rng(0), (2, 129, 129), "float32")
    found = jax.jit(jax.grad(lambda a, b: jgo.eigvalsh(a, b=b).sum(), (0, 1)))(a, b)
    inverse = np.linalg.inv(b)
    assert_all_close(found, (inverse, -inverse @ a @ inverse))
