"""Derivatives of `svd`, `polar`, `pinv` and `lstsq` where they exist."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops import linalg
from tests.support.helpers import launches, random, run
from tests.support.singular import (
    assert_derivatives_match_differences,
    errors,
    gradient,
    slope,
    slope_of_pinv,
    slope_of_rotation,
    with_values,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fitted(a, **how):
    x, residuals, _, s = linalg.lstsq(a, a[..., :1] ** 2, 0.2, **how)
    return x, residuals, s


def is_real_square(a):
    return a.shape[-2] == a.shape[-1] and not jnp.iscomplexobj(a)


# The cutoffs drop a value that is far from zero.
FUNCTIONS = {
    "svd": lambda a, **how: linalg.svd(a, False, proper=is_real_square(a), **how),
    "svdvals": linalg.svdvals,
    "polar": lambda a, **how: linalg.polar(a, proper=is_real_square(a), **how),
    "left": lambda a, **how: linalg.polar(a, "left", **how),
    "pinv": lambda a, **how: linalg.pinv(a, 0.2, **how),
    "lstsq": fitted,
}
KINDS = {
    "square": ((3, 3), "float64", [2, 1, -0.3]),
    "tall": ((3, 2), "complex128", [2, 0.3]),
    "wide": ((2, 4), "float64", [2, 1]),
    "complex": ((2, 2), "complex128", [2, 1]),
}


@pytest.mark.quick("reference-svd-tall", "reference-lstsq-tall")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_derivatives(implementation, name, kind, rng, x64):
    (shape, dtype, values), f = KINDS[kind], FUNCTIONS[name]
    f = functools.partial(f, implementation=implementation)
    assert_derivatives_match_differences(f, with_values(rng, values, (2, *shape), dtype)[0], rng, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["square", "tall"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(implementation, name, kind, rng, x64):
    (shape, dtype, values), f = KINDS[kind], FUNCTIONS[name]
    f = functools.partial(f, implementation=implementation)
    assert_derivatives_match_differences(f, with_values(rng, values, (2, *shape), dtype)[0], rng, 2)


@pytest.mark.quick("polar-values0-shape0-2")
@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize(
    ("name", "values", "shape"),
    [
        ("polar", [1, 1, 1], (3, 3)),
        ("polar", [1, 1, 0], (3, 3)),
        ("left", [1, 1], (3, 2)),
        ("pinv", [1, 1, 0, 0], (4, 5)),
        ("svd", [2, 1, 0], (3, 3)),
    ],
)
def test_higher_derivatives_at_repeated_and_zero_values(name, values, shape, order, rng, x64):
    a = with_values(rng, values, shape, "float64")[0]
    assert_derivatives_match_differences(FUNCTIONS[name], a, rng, order)


@pytest.mark.quick("reference-svdvals")
@pytest.mark.parametrize("name", ["svd", "svdvals", "polar", "pinv", "lstsq", "eigh"])
def test_second_derivatives_through_a_scan(implementation, name, rng, x64):
    f = functools.partial(FUNCTIONS.get(name, jgo.eigh), implementation=implementation)

    def scanned(a):
        return jax.lax.scan(lambda a, _: (a * 1.1, f(a)), a, length=2)

    assert_derivatives_match_differences(scanned, random(rng, (2, 2), "float64"), rng, 2)


@pytest.mark.exhaustive
def test_derivatives_of_a_hermitian_decomposition(rng, x64):
    f = functools.partial(linalg.svd, hermitian=True)
    assert_derivatives_match_differences(f, random(rng, (2, 3, 3), "complex128"), rng, 2)


@pytest.mark.quick("reference", "interpret")
def test_a_solid_at_rest_and_other_rotations(any_implementation, rng):
    spectra = [1, 1, 1], [2, 1, 0], [1, 1, -0.5], [1, 0.5, 1e-4]
    cases = [with_values(rng, values, (20, 3, 3)) for values in spectra]
    a = np.concatenate([np.eye(3, dtype=np.float32)[None], *(case[0] for case in cases)])
    e = random(rng, (3, 3), "float32")

    def along_e(a, **how):
        return jax.grad(lambda a: (linalg.polar(a, proper=True, **how)[0] * e[None]).sum())(a)

    results = run(along_e, a, implementation=any_implementation)
    np.testing.assert_allclose(results[0], (e - e.T) / 2, atol=1e-6)
    expected = [slope_of_rotation(s, *case[1:], e) for s, case in zip(spectra, cases, strict=True)]
    np.testing.assert_allclose(results[1:], np.concatenate(expected), atol=2e-5)


@pytest.mark.quick("reference-values1-shape1")
@pytest.mark.parametrize(
    ("values", "shape"),
    [([1, 0.5, 1e-4], (3, 3)), ([1, 1, 1e-3], (5, 4)), ([1, 1e-3], (2, 4)), ([1] * 5, (30, 9))],
)
def test_pinv_and_lstsq_at_constant_rank_and_ill_conditioned(implementation, values, shape, rng):
    a, u, v = with_values(rng, values, (20, *shape))
    da, b = random(rng, a.shape, "float32"), random(rng, (20, shape[0], 1), "float32")

    def slopes(a, da, **how):
        def solution(a):
            return linalg.lstsq(a, b, 1e-5, **how)[0]

        return slope(functools.partial(linalg.pinv, **how), a, da), slope(solution, a, da)

    dp, dx = run(slopes, a, da, implementation=implementation)
    expected, unit = slope_of_pinv(values, u, v, da), np.finfo(np.float32).eps / values[-1]
    assert errors(dp, expected).max() < 50 * unit
    assert np.median(errors(dx, expected @ b)) < 20 * unit


@pytest.mark.quick("reference")
def test_gradients_in_shared_operands_are_sums(implementation, rng):
    a, b = random(rng, (3, 1, 3, 2), "float32"), random(rng, (2, 3, 1), "float32")

    def gradients(a, b, **how):
        return jax.grad(lambda *xs: jnp.sin(linalg.lstsq(*xs, [0, -1], **how)[0]).sum(), (0, 1))(
            a, b
        )

    expected = jax.jit(jax.grad(lambda a, b: jnp.sin(jnp.linalg.pinv(a) @ b[None]).sum(), (0, 1)))
    results = run(gradients, a, b, implementation=implementation)
    for result, wanted in zip(results, expected(a, b), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_derivatives_at_any_scale(implementation, scale, rng):
    a, u, v = with_values(rng, [2, 1, 0.5], (5, 3, 3))
    weights = random(rng, a.shape, "float32")

    def gradients(a, **how):
        def by_svd(a):
            u, _, vh = linalg.svd(a, **how)
            return jnp.matmul(u, vh, precision="highest")

        return [gradient(f, a, weights) for f in (by_svd, lambda a: linalg.polar(a, **how)[0])]

    for result in run(gradients, a * np.float32(scale), implementation=implementation):
        assert errors(result * scale, slope_of_rotation([2, 1, 0.5], u, v, weights)).max() < 1e-4


def by_polar(f):
    return f - linalg.polar(f, proper=True)[0]


def by_svd(f):
    u, _, vh = linalg.svd(f, proper=True)
    return f - jnp.matmul(u, vh, precision="highest")


@pytest.mark.exhaustive
@pytest.mark.parametrize("strain", [by_polar, by_svd])
def test_a_fused_gradient_is_one_kernel_and_true_at_rest(kernel_implementation, strain, rng):
    a = np.concatenate([with_values(rng, s, (9, 3, 3))[0] for s in ([1, 1, 1], [3, 2, -1])])
    weights = random(rng, a.shape, "float32")

    def fused_gradient(a, **how):
        return gradient(jgo.fused_vmap(strain, **how), a, weights)

    result = run(fused_gradient, a, implementation=kernel_implementation)
    np.testing.assert_allclose(result, gradient(by_polar, a, weights), atol=2e-5)
    on_gpu = jax.jit(functools.partial(fused_gradient, implementation="pallas")).trace(a)
    assert launches(on_gpu.lower(lowering_platforms=("cuda",))) == (1, False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_tiny_gradient_is_two_kernels(name):
    def loss(a):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(FUNCTIONS[name](a)))

    steps = jgo.explain(jax.grad(loss), np.ones((1000, 3, 3), np.float32), device="H100")
    assert [step.kernel for step in steps] == ["fused", "fused"]
