"""What is particular to the crews' kernels: options, shared matrices, bad input and barriers."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops import linalg
from tests.support import factorisations as hard
from tests.support.helpers import assert_same, launches, much_memory, random, run
from tests.support.matrices import positive_definite
from tests.support.offline import CAN_COMPILE, compile_for_gpu

pytestmark = pytest.mark.usefixtures("x64")


def with_sides(f, **options):
    return lambda a, **how: f(a, jnp.ones((a.shape[-2], 3), a.dtype), **options, **how)


CALLS = {
    "cholesky": linalg.cholesky,
    "solve": with_sides(linalg.solve),
    "positive solve": with_sides(linalg.solve, assume_a="pos"),
    "cho_solve": with_sides(lambda a, b, **how: linalg.cho_solve((a, True), b, **how)),
    "inv": linalg.inv,
    "det": linalg.det,
    "slogdet": linalg.slogdet,
    "eigh": lambda a, **how: linalg.eigh(jnp.triu(a), b=a, **how),
    "qr": functools.partial(linalg.qr, mode="complete"),
    "svd": linalg.svd,
    "svdvals": linalg.svdvals,
    "polar": linalg.polar,
    "pinv": linalg.pinv,
    "lstsq": with_sides(linalg.lstsq),
}
OF_ANY_SHAPE = list(CALLS)[-6:]
# Several crews to a warp, several warps to a crew, one thread that reads through
# shared memory, and several threads to a column.
PROBLEMS = [
    *itertools.product(CALLS, [(18, 18, "float32"), (67, 67, "float32"), (11, 11, "complex128")]),
    *itertools.product(["solve", "qr"], [(8, 8, "float32")]),
    *itertools.product(
        OF_ANY_SHAPE, [(170, 12, "float32"), (400, 6, "float32"), (11, 70, "complex64")]
    ),
]
problems = pytest.mark.parametrize(
    ("name", "shape"), PROBLEMS, ids=[f"{name}-{m}x{n}" for name, (m, n, _) in PROBLEMS]
)


def matrices(count, m, n, dtype):
    rng = np.random.default_rng(0)
    return (
        positive_definite(rng, (count, n, n), dtype)
        if m == n
        else random(rng, (count, m, n), dtype)
    )


@pytest.mark.quick("interpret-solve-18x18")
@pytest.mark.races
@problems
def test_a_bad_matrix_gets_nan_and_changes_no_bit_of_another(name, shape, kernel_implementation):
    a = matrices(3, *shape)[[0, 1, 1, 2, 1, 0]]
    a[1, -1, 2], a[3, 3, 0] = np.nan, np.inf
    for result in jax.tree.leaves(run(CALLS[name], a, implementation=kernel_implementation)):
        assert np.isfinite(result[[0, 2]]).all()
        assert_same(result[[0, 2]], result[[5, 4]])
        if result.dtype.kind != "i":
            bad = result[[1, 3]].reshape(2, -1)
            assert np.isnan(bad).any(-1).all() and (np.isnan(bad) | (bad == 0)).all()


@pytest.mark.gpu
@problems
def test_a_long_batch_takes_one_launch_and_gets_the_bits_of_a_short_one(name, shape):
    a, f = matrices(7, *shape), jax.jit(functools.partial(CALLS[name], implementation="pallas"))
    order = np.arange(3001) % 7
    around_eigh = 2 + (4 if shape[0] > 41 else 1)
    assert launches(f.lower(a)) == (around_eigh if name == "eigh" else 1, False)
    jax.tree.map(lambda long, short: assert_same(long, short[order]), f(a[order]), f(a))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("n", [7, 18, 67])
def test_no_bits_hang_a_kernel(name, n):
    rng = np.random.default_rng(0)
    a = rng.integers(0, 2**32, (2000, n, n), np.uint32).view(np.float32)
    a[500:] = np.where(np.isfinite(a[500:]) & (rng.random((1500, n, n)) < 4 / n), a[500:], 0)
    a[-1] = np.eye(n)
    for result in jax.tree.leaves(run(CALLS[name], a, implementation="pallas")):
        assert np.isfinite(result[-1]).all()
        if name.startswith("svd") and result.ndim == 2:  # The values, which may only overflow.
            assert not np.isnan(result[500:]).any()


@pytest.mark.quick("interpret-lower-C")
@pytest.mark.parametrize("trans", "NTC")
@pytest.mark.parametrize("triangle", ["lower", "upper"])
def test_a_triangular_solve_reads_only_its_triangle(triangle, trans, kernel_implementation):
    rng, n = np.random.default_rng(0), 13
    kept = np.tri(n, dtype=bool) if triangle == "lower" else np.tri(n, dtype=bool).T
    a, b = positive_definite(rng, (2, n, n), "complex64"), random(rng, (2, n, 2), "complex64")
    how = {"lower": triangle == "lower", "trans": trans, "implementation": kernel_implementation}
    x = run(linalg.solve_triangular, np.where(kept, a, np.nan), b, **how)
    system = {"N": a * kept, "T": (a * kept).mT, "C": (a * kept).mT.conj()}[trans]
    assert hard.solver_residual(system, x, b) < hard.BOUND


@pytest.mark.quick("interpret-solve-between")
@pytest.mark.parametrize(
    ("of_a", "of_b", "sides"),
    [((1, 3, 1), (5, 1, 4), 3), ((1,), (71,), 1), ((2,), (1,), 70)],
    ids=["between", "one matrix", "one block"],
)
@pytest.mark.parametrize("name", ["solve", "lstsq"])
def test_a_shared_matrix_is_factorised_once_for_many_samples(
    name, of_a, of_b, sides, kernel_implementation
):
    rng, n = np.random.default_rng(0), 15
    a, b = (
        positive_definite(rng, (*of_a, n, n), "float32"),
        random(rng, (*of_b, n, sides), "float32"),
    )
    x, *rest = jax.tree.leaves(
        run(getattr(linalg, name), a, b, implementation=kernel_implementation)
    )
    np.testing.assert_allclose(x, np.linalg.solve(hard.widened(a), b), atol=2e-5)
    if rest:
        residuals, rank, s = rest
        assert (residuals < 1e-9).all() and (rank == n).all() and rank.shape == x.shape[:-2]
        np.testing.assert_allclose(s, np.broadcast_to(np.linalg.svdvals(a), s.shape), rtol=1e-5)
    (step,) = jgo.explain(getattr(linalg, name), a, b, implementation="pallas", device="H100")
    assert int(step.plan.split()[0]) <= np.prod(of_a) * 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("n", [11, 14, 66])
def test_proper_factors_are_rotations(n, kernel_implementation):
    a = random(np.random.default_rng(0), (8, n, n), "float32")
    a[0], a[1] = np.eye(n)[::-1], np.diag(-np.arange(1, n + 1))
    call = functools.partial(run, proper=True, implementation=kernel_implementation)
    (u, s, vh), (rotation, stretch) = call(linalg.svd, a), call(linalg.polar, a)
    np.testing.assert_allclose(np.linalg.det(np.stack([u, vh, rotation])), 1, rtol=1e-4)
    for values in s, call(linalg.svd, a, compute_uv=False):
        assert (values[:, :-1] > 0).all()
        assert_same(np.sign(values[:, -1]), np.linalg.slogdet(a).sign)
    assert hard.residual(a, u, s[..., None] * vh) < hard.BOUND
    assert hard.residual(a, rotation, stretch) < hard.BOUND


@pytest.mark.exhaustive
def test_a_determinant_leaves_the_range_only_if_it_must(kernel_implementation):
    up, down = [2.0**100] * 10, [2.0**-100] * 10
    a = np.float32([np.diag(d) for d in (up + down, down + up, up + up, down + down, up + up)])
    a[0, :2], a[4, 5] = a[0, 1::-1].copy(), a[4, 4]
    call = functools.partial(run, implementation=kernel_implementation)
    assert_same(call(linalg.det, a), np.float32([-1, 1, np.inf, 0, 0]))
    sign, logarithm = call(linalg.slogdet, a)
    assert_same(sign, np.float32([-1, 1, 1, 1, 0]))
    np.testing.assert_allclose(logarithm, np.log(2) * np.array([0, 0, 2e3, -2e3, -np.inf]), 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("n", [4, 16])
def test_a_determinant_and_its_gradient_with_rows_whose_ratio_underflows(n, implementation):
    a = positive_definite(np.random.default_rng(0), (n, n), "float32")
    scales = np.array([2.0**80, 2.0**-80, *[1] * (n - 2)])[:, None]

    def f(a, **how):
        return jax.value_and_grad(functools.partial(linalg.det, **how))(a)

    value, gradient = run(f, np.float32(a * scales), implementation=implementation)
    exact = np.linalg.det(hard.widened(a))
    np.testing.assert_allclose(value, exact, rtol=1e-5)
    np.testing.assert_allclose(gradient * scales / exact, np.linalg.inv(a).T, atol=1e-5)


def test_the_reference_makes_no_copy_of_a_shared_matrix_for_each_sample():
    a, b = (jax.ShapeDtypeStruct(x, np.float32) for x in [(2, 1, 200, 200), (2, 500, 200, 1)])
    compiled = jax.jit(linalg.solve).lower(a, b).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 4 * b.size


@pytest.mark.gpu
@much_memory
@pytest.mark.parametrize("name", ["solve", "positive solve", "slogdet", "eigh", "svd"])
def test_the_reference_takes_two_million_matrices(name):
    a = matrices(1, 2, 2, "float32")
    f = jax.jit(functools.partial(CALLS[name], implementation="reference"))
    for long, short in zip(*map(jax.tree.leaves, (f(a.repeat(2_100_000, 0)), f(a))), strict=True):
        np.testing.assert_allclose(long[-1:], short, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("f", [linalg.svdvals, lambda a, **how: linalg.svd(a, **how).S])
def test_the_values_of_large_matrices_have_no_bias(f):
    a = random(np.random.default_rng(0), (32, 128, 128), "float32")
    ratios = run(f, a, implementation="pallas")[:, :32] / np.linalg.svdvals(hard.widened(a))[:, :32]
    assert abs(ratios.mean() - 1) < 3 * np.finfo(a.dtype).eps


@pytest.mark.gpu
@much_memory
@pytest.mark.parametrize("n", [8, 24])
def test_past_2_to_the_31_elements(n):
    @jax.jit
    def last_solutions(factors, a):
        b = jnp.ones(n, a.dtype)
        return linalg.solve(factors[:, None, None] * a[None], b, implementation="pallas")[-9:]

    factors = np.float32(1 + np.arange(2**31 // n**2 + 5) % 7)
    with jax.enable_x64(False):
        x = last_solutions(factors, np.eye(n, dtype=np.float32)[::-1])
    np.testing.assert_allclose(x, np.outer(1 / factors[-9:], np.ones(n)), rtol=1e-6)


@pytest.mark.skipif(not CAN_COMPILE, reason="needs JAX's CUDA plugin, which is for Linux")
@pytest.mark.quick(*(f"{name}-float32" for name in ("inv", "eigh", "qr", "svd", "svdvals")))
@pytest.mark.parametrize(
    ("dtype", "n"), [("float32", 20), ("complex128", 128)], ids=["float32", "complex128"]
)
@pytest.mark.parametrize("name", CALLS)
def test_every_kernel_compiles_and_needs_little_memory(name, dtype, n):
    f, shape = functools.partial(CALLS[name], implementation="pallas"), (2**25 // n**2, n, n)
    compiled = compile_for_gpu(f, (shape, dtype))
    memory = compiled.memory_analysis()
    assert "mosaic_gpu" in compiled.as_text()
    allowed = (
        memory.argument_size_in_bytes * (1 + 2 * (name == "eigh")) + memory.output_size_in_bytes
    )
    assert memory.temp_size_in_bytes < allowed


def test_past_the_kernels_sizes_auto_takes_the_reference():
    for f, shape, words in [
        (linalg.inv, (129, 129), "a is 129 x 129"),
        (linalg.svdvals, (7000, 9), "a is 7000 x 9"),
        (linalg.svd, (2000, 9), "a factor is 2000 x 2000"),
    ]:
        a = jax.ShapeDtypeStruct((1000, *shape), np.float32)
        (step,) = jgo.explain(f, a, device="H100")
        assert step.kernel == "reference" and words in step.reason
        with pytest.raises(ValueError, match=words):
            jax.eval_shape(functools.partial(f, implementation="pallas"), a)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "kernel"),
    [
        ("inv", (1, 128, 128), "float32", "panel_lu"),
        ("inv", (256, 128, 128), "complex128", "reference"),
        ("cholesky", (1, 64, 64), "complex128", "reference"),
        ("cholesky", (99, 64, 64), "complex128", "panel_cholesky"),
        ("cho_solve", (1, 128, 128), "float64", "reference"),
        ("cho_solve", (99, 128, 128), "float32", "substitution"),
        ("qr", (1, 128, 128), "complex128", "reference"),
        ("qr", (8, 128, 128), "complex128", "panel_householder"),
        ("svd", (1, 1000, 40), "float32", "reference"),
        ("svd", (1, 128, 128), "complex128", "bidiagonal_qr"),
        ("eigh", (4, 64, 64), "float64", "householder_divide"),
        ("eigh", (999, 100, 100), "complex128", "cluster_divide"),
    ],
)
def test_auto_takes_what_measured_faster(name, shape, dtype, kernel):
    (step,) = jgo.explain(CALLS[name], jax.ShapeDtypeStruct(shape, dtype), device="H200")
    assert step.kernel == kernel


@pytest.mark.exhaustive
def test_results_that_are_in_range_where_the_largest_value_is_not(implementation):
    unit = np.eye(16) + 0.5
    a, call = np.float32(unit * 1e38), functools.partial(run, implementation=implementation)
    x, _, rank, s = call(linalg.lstsq, a, a[0])
    assert rank == 16 and s[0] == np.inf
    np.testing.assert_allclose(x, np.eye(16)[0], atol=1e-5)
    np.testing.assert_allclose(call(linalg.polar, a)[1] / 1e38, unit, atol=1e-5)


@pytest.mark.exhaustive
def test_a_polar_factor_whose_small_values_the_solver_loses_has_no_false_gradient(implementation):
    rng = np.random.default_rng(1)
    grades = np.geomspace(np.repeat([1e-8, 1e-3], 10), 1, 16, axis=1)[:, None]
    a, weights = (
        np.float32(rng.normal(size=(20, 16, 16)) * grades),
        random(rng, (1, 16, 16), "float32"),
    )

    def gradient(a, **how):
        return jax.grad(lambda a: (linalg.polar(a, **how)[0] * weights.astype(a.dtype)).sum())(a)

    exact = run(gradient, hard.widened(a), implementation="reference")
    errors = abs(run(gradient, a, implementation=implementation) - exact).max((1, 2))
    errors /= abs(exact).max((1, 2))
    assert not (errors > 0.3).any() and (errors[10:] < 0.01).all()


def test_lstsq_promotes_types_as_jax_does():
    a, b = np.ones((3, 2), np.float32), np.ones(3, np.int64)
    assert jax.eval_shape(linalg.lstsq, a, b)[0].dtype == np.float32
