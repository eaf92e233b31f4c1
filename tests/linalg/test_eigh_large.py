"""The eigensolver's stages for larger matrices: clusters, panels, and divide and conquer."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
import scipy.linalg

import jaxgpuops as jgo
from pallas_kernels import team
from pallas_kernels.linalg.eigen import plan, solver
from pallas_kernels.linalg.eigen.rows.plan import ClusterPlan
from tests.support.helpers import assert_same, random, run
from tests.support.matrices import (
    check_accuracy,
    clustered_matrices,
    hard_matrices,
    positive_definite,
)

TYPES = "float32", "float64", "complex64", "complex128"


def both(a, **how):
    return *jgo.eigh(a, **how), jgo.eigvalsh(a, **how)


def check_both(a, w, v, values):
    check_accuracy(a, w, v)
    bound = 100 * np.finfo(a.dtype).eps * abs(w).max(-1, keepdims=True)
    assert (abs(values - w) <= bound).all() and (np.diff(values) >= 0).all()


def hermitian(shape, dtype):
    noise = random(np.random.default_rng(0), shape, dtype)
    return noise + noise.conj().mT


@pytest.mark.quick("45-float32-interpret")
@pytest.mark.parametrize(
    ("n", "dtype", "how"),
    [
        (45, "float32", "interpret"),
        *(
            pytest.param(*case, "pallas", marks=pytest.mark.gpu)
            for case in itertools.product([256, 512, 1024], TYPES)
        ),
    ],
)
def test_tight_clusters(n, dtype, how, x64):
    a = clustered_matrices(n, dtype, np.random.default_rng(n))
    check_both(a, *run(both, a, implementation=how))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "dtype"),
    [
        (513, "float32"),
        (1001, "float32"),
        (650, "float64"),
        (643, "complex64"),
        (450, "complex128"),
    ],
)
def test_every_kind_of_matrix(n, dtype, x64):
    """Each kind comes at one of its three scales."""
    a = hard_matrices(n, dtype, np.random.default_rng(n))
    kinds = np.arange(len(a) // 3)
    a = a[kinds + kinds % 3 * len(kinds)]
    check_both(a, *run(both, a, implementation="pallas"))


def solve_with(reduction, target, a):
    n = a.shape[-1]
    chosen = plan.choose(target, len(a), n, a.dtype, range(n))
    chosen = dataclasses.replace(chosen, reduction=reduction or chosen.reduction)
    return jax.device_get(jax.jit(lambda a: solver.eigh(chosen, target, a, None, None))(a))


@pytest.mark.races
@pytest.mark.quick("interpret-27-complex64-3-17-5-8")
@pytest.mark.parametrize(
    ("n", "dtype", "size", "resident", "panel", "group"),
    [
        (27, "complex64", 3, 17, 5, 8),
        (43, "float32", 1, 11, 8, 16),
        (50, "float32", 8, 50, 0, 32),
        (29, "complex128", 4, 26, 1, 8),
        (30, "float64", 2, 30, 0, 16),
    ],
)
def test_clusters_and_panels_on_small_matrices(target, n, dtype, size, resident, panel, group):
    a = hard_matrices(n, dtype, np.random.default_rng(0))[3::10]
    size = min(size, target.largest_cluster)
    reduction = ClusterPlan(len(a), n, a.dtype, size, resident, panel, 128, group)
    check_accuracy(a, *solve_with(reduction, target, a))


@pytest.mark.gpu
@pytest.mark.races
@pytest.mark.parametrize(("n", "dtype"), [(250, "float32"), (130, "complex128")])
def test_a_short_batch_is_spread_over_the_gpu(n, dtype, x64):
    a = hermitian((2, n, n), dtype)
    a[1, 100:, :100] = a[1, :100, 100:] = 0
    check_both(a, *run(both, a, implementation="pallas"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "dtype", "name"),
    [(300, "float32", "A100"), (1024, "float32", "L4"), (1000, "complex128", "L4")],
)
def test_the_plans_of_gpus_that_have_no_clusters(n, dtype, name):
    target = team.Target(team.named_device(name))
    a = clustered_matrices(n, dtype, np.random.default_rng(0))[[0, 4, 5, 9]]
    assert plan.choose(target, len(a), n, a.dtype, None).reduction.is_blocked
    with team.kernel_settings():
        check_accuracy(a, *solve_with(None, target, a))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "dtype"), [(200, "float32"), (350, "float32"), (150, "complex128")])
def test_the_length_of_the_batch_changes_the_clusters_but_no_bit(n, dtype, x64):
    a = hermitian((300, n, n), dtype)
    a[0, 1, 2] = np.nan
    many, one = (run(both, x, implementation="pallas") for x in (a, a[-1]))
    for together, alone in zip(many, one, strict=True):
        assert np.isnan(together[0]).all()
        assert_same(together[-1], alone)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "dtype"), [(301, "float32"), (900, "float32"), (470, "complex128")])
def test_sizes_and_one_triangle(n, dtype, x64):
    a, sizes = hermitian((5, n, n), dtype), np.int32([0, 1, n // 3, n - 1, n])
    rows, columns = np.indices((n, n))
    given = np.where((rows <= columns) & (columns < sizes[:, None, None]), a, np.nan)

    def solve(a, sizes, **how):
        return both(a, UPLO="U", symmetrize_input=False, sizes=sizes, **how)

    w, v, values = run(solve, given, sizes, implementation="pallas")
    for i, k in enumerate(sizes):
        assert not (w[i, k:].any() or values[i, k:].any() or v[i, k:].any() or v[i, :, k:].any())
        if k:
            check_both(
                a[i : i + 1, :k, :k], *(x[None] for x in (w[i, :k], v[i, :k, :k], values[i, :k]))
            )


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "dtype"), [(128, "complex128"), (400, "float64")])
def test_the_generalised_problem(n, dtype, x64):
    a, b = hermitian((n, n), dtype), positive_definite(np.random.default_rng(1), (n, n), dtype)
    w, v = run(lambda a, b, **how: jgo.eigh(a, b=b, **how), a, b, implementation="pallas")
    np.testing.assert_allclose(w, scipy.linalg.eigvalsh(a, b), atol=1e-11)
    np.testing.assert_allclose(a @ v, b @ v * w, atol=1e-11)
    np.testing.assert_allclose(v.conj().T @ b @ v, np.eye(n), atol=1e-12)


@pytest.mark.gpu
def test_a_matrix_function_and_its_derivative(x64):
    rng = np.random.default_rng(0)
    a, direction = positive_definite(rng, (300, 300), "float64"), hermitian((300, 300), "float64")

    def f(a, direction, **how):
        return jax.jvp(functools.partial(jgo.expmh, **how), (a,), (direction,))

    results = run(f, a, direction, implementation="pallas")
    for result, expected in zip(results, scipy.linalg.expm_frechet(a, direction), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-12 * abs(expected).max())


def test_past_the_largest_size():
    a = jax.ShapeDtypeStruct((1025, 1025), np.float32)
    (step,) = jgo.explain(jgo.eigh, a, device="H100")
    assert step.kernel == "reference" and "1024 x 1024" in step.reason
