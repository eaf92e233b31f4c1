"""JAX's own functions reach the kernels, and keep their values and their derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg as scipy_linalg

import jaxgpuops as jgo
from tests.support.accelerated import (
    accelerated,
    assert_as_stock,
    assert_near,
    definite,
    matrices,
    operations,
    well_conditioned,
)
from tests.support.helpers import assert_same


def rebuilt(left, values, right):
    return left * jnp.sin(values).astype(left.dtype)[..., None, :] @ right


def by_eigh(a):
    w, v = jnp.linalg.eigh(a)
    return rebuilt(v, w, v.mT.conj())


def lstsq(a):
    return jax.vmap(lambda a: jnp.linalg.lstsq(a[:, 1:], a[:, :1])[0])(a)


def polar(a, **how):
    """Not of a Hermitian matrix, whose factor would be the identity."""
    return jax.vmap(lambda a: scipy_linalg.polar(a + jnp.triu(a), **how)[0])(a)


# Each has a stand-in that it must reach. No result depends on a vector's phase.
FUNCTIONS = {
    "eigh": (by_eigh, "eigh"),
    "eigvalsh": (jnp.linalg.eigvalsh, "eigh"),
    "svd": (lambda a: rebuilt(*jnp.linalg.svd(a)), "svd"),
    "svdvals": (jnp.linalg.svdvals, "svd"),
    "pinv": (jnp.linalg.pinv, "svd"),
    "lstsq": (lstsq, "svd"),
    "polar": (polar, "cholesky"),
    "polar by svd": (functools.partial(polar, method="svd"), "svd"),
    "cholesky": (jnp.linalg.cholesky, "cholesky"),
    "qr": (lambda a: jnp.concatenate(jnp.linalg.qr(a[..., 1:]), 1), "qr"),
    "solve": (lambda a: jnp.linalg.solve(a, jnp.cos(a[..., :2])), "lu"),
    "positive solve": (lambda a: scipy_linalg.solve(a, jnp.cos(a), assume_a="pos"), "cholesky"),
    "inv": (jnp.linalg.inv, "lu"),
    "det": (lambda a: jnp.linalg.det(a / 4), "lu"),
    "slogdet": (lambda a: jnp.linalg.slogdet(a)[1], "lu"),
    "slogdet by qr": (lambda a: jnp.linalg.slogdet(a.real, method="qr")[1], "geqrf"),
    "lu_factor": (lambda a: scipy_linalg.lu_factor(a)[0], "lu"),
    "solve_triangular": (
        lambda a: scipy_linalg.solve_triangular(a, jnp.cos(a)),
        "triangular_solve",
    ),
    "cho_solve": (lambda a: scipy_linalg.cho_solve((a, True), jnp.cos(a)), "triangular_solve"),
}


def gradient_of(f):
    return jax.grad(lambda a: jnp.sin(f(a).real).sum())


def with_gradient(f):
    return lambda a: (f(a), gradient_of(f)(a))


@pytest.fixture(autouse=True)
def _as_jax_needs():
    """Its own linear algebra promotes types and ranks, and multiplies at the default precision."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@pytest.mark.parametrize("name", FUNCTIONS)
def test_explain_shows_the_kernels(name):
    f, stand_in = FUNCTIONS[name]
    steps = jgo.explain(jgo.accelerate(f), jnp.ones((1000, 20, 20)), device="H100")
    assert f"lax_{stand_in}" in [step.operation for step in steps if step.plan]


@pytest.mark.quick("interpret-4-complex128-cholesky")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("n", "dtype"), [(4, "complex128"), (13, "float64")])
def test_values_and_gradients(name, n, dtype, kernel_implementation, x64):
    a, (f, _) = definite(2, n, n, dtype=dtype), FUNCTIONS[name]
    if name == "polar":  # JAX has no derivative of its loop.
        assert_as_stock(f, a, implementation=kernel_implementation)
    else:
        assert_as_stock(
            f, a, implementation=kernel_implementation, outside=with_gradient, units=1e4
        )


@pytest.mark.quick("solve_triangular")
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "polar"])
def test_second_derivatives_inside_and_outside(name, x64):
    a, (f, _) = definite(2, 4, 4, dtype="float64"), FUNCTIONS[name]

    def along_a(g):
        return lambda a: jax.jvp(g, [a], [jnp.cos(a)])[1]

    how = {"implementation": "reference", "units": 1e4}
    assert_as_stock(f, a, outside=lambda f: gradient_of(gradient_of(f)), **how)
    assert_as_stock(gradient_of(f), a, outside=along_a, **how)


@pytest.mark.quick("interpret-eigh")
@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_the_tangents_belong_to_the_vectors_that_are_returned(name, kernel_implementation, x64):
    a, da = definite(2, 3, 3, dtype="complex128"), matrices(2, 3, 3, dtype="complex128", seed=1)
    da += da.mT.conj()

    def multiplied_back(f):
        def product(a):
            factors = f(a)
            return (
                rebuilt(*factors)
                if name == "svd"
                else rebuilt(*factors[::-1], factors[1].mT.conj())
            )

        return lambda a: jax.jvp(product, [a], [jnp.asarray(da)])

    f = getattr(jnp.linalg, name)
    assert_as_stock(f, a, implementation=kernel_implementation, outside=multiplied_back, units=1e3)


@pytest.mark.quick("reference-3-shared matrix")
@pytest.mark.parametrize("shared", ["shared matrix", "shared sides"])
@pytest.mark.parametrize("n", [3, 16])
def test_vmap_outside_with_a_shared_operand(n, shared, implementation):
    operands, axes = [well_conditioned(5, n, n), matrices(5, n, 2)], [0, 0]
    place = int(shared == "shared sides")
    operands[place], axes[place] = operands[place][0], None

    def mapped(f):
        return jax.grad(lambda *xs: jnp.sin(jax.vmap(f, axes)(*xs)).sum(), (0, 1))

    assert_as_stock(jnp.linalg.solve, *operands, implementation=implementation, outside=mapped)


@pytest.mark.quick("reference")
def test_inside_scan_and_cond(any_implementation):
    def f(a):
        def step(carry, matrix):
            branches = jnp.linalg.inv, jnp.linalg.cholesky
            carry = carry / 2 + lax.cond(carry[0, 0] > 0, *branches, matrix)
            return carry, jnp.linalg.eigvalsh(matrix)

        return jnp.concatenate(lax.scan(step, -jnp.eye(3), a))

    a = definite(3, 3, 3)
    assert_near(accelerated(f, a, implementation=any_implementation), f(a))
    found = set(operations(jgo.accelerate(f), a))
    assert found == {"lax_cholesky", "lax_lu", "lax_triangular_solve", "lax_eigh"}


@pytest.mark.quick("svd")
@pytest.mark.parametrize("name", ["eigh", "svd", "qr", "solve", "cholesky"])
def test_the_reference_is_jaxs_own_primitive(name):
    a, (f, _) = definite(2, 5, 5), FUNCTIONS[name]
    assert_same(jax.jit(jgo.accelerate(f, implementation="reference"))(a), jax.jit(f)(a))


@pytest.mark.exhaustive
def test_inside_fused_vmap(kernel_implementation):
    def f(a):
        return jnp.linalg.solve(a, jnp.linalg.cholesky(a)) + by_eigh(a)

    a, fused = (
        definite(5, 3, 3),
        functools.partial(jgo.fused_vmap, implementation=kernel_implementation),
    )
    for g in fused(jgo.accelerate(f)), jgo.accelerate(fused(f)):
        assert_near(g(a), jax.vmap(f)(a))
        assert operations(g, a) == ["fused_vmap"]


def test_a_weak_type_stays_weak():
    def f(x):
        a = jnp.broadcast_to(x, (1, 1))
        return lax.linalg.cholesky_p.bind(a), lax.linalg.lu(a), lax.linalg.svd(a)

    assert jax.typeof(f(4.0)[0]).weak_type
    results = jgo.accelerate(f)(4.0)
    assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, f(4.0))
    assert_same(results[0], np.float32([[2]]))
