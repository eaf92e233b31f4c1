"""Every derivative of `fused_vmap` is a fused kernel too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgpuops as jgo
from tests.support.fused import check, normal, pulled_back


def energy(a, v):
    return jnp.sin(a @ v).sum() * v


def total(f):
    return lambda *xs: f(*xs).sum()


# Each is of the mapped function and its operands, with its count of kernels.
TRANSFORMS = {
    "jvp": (lambda f, a, v: jax.jvp(f, (a, v), (a * a, v + 1)), 2),
    "vjp": (pulled_back, 1),
    "grad of one operand": (lambda f, a, v: jax.grad(total(f), 1)(a, v), 1),
    "value_and_grad": (lambda f, a, v: jax.value_and_grad(total(f))(a, v), 2),
    "linearize": (lambda f, a, v: jax.linearize(f, a, v)[1](a * a, v + 1), 1),
    "jacfwd": (lambda f, a, v: jax.jacfwd(f, 1)(a, v), 1),
    "jacrev": (lambda f, a, v: jax.jacrev(f, 1)(a, v), 1),
    "hessian": (lambda f, a, v: jax.hessian(total(f), 1)(a, v), 1),
    "grad of grad": (lambda f, a, v: pulled_back(jax.grad(total(f)), a, v), 1),
    "third order": (lambda f, a, v: pulled_back(jax.hessian(total(f), 1), a, v), 1),
    "linear_transpose": (
        lambda f, a, v: jax.linear_transpose(jax.linearize(f, a, v)[1], a, v)(v),
        1,
    ),
    "remat": (lambda f, a, v: pulled_back(jax.checkpoint(f), a, v), 1),
    "jit": (lambda f, a, v: pulled_back(jax.jit(f), a, v), 1),
    "cond": (
        lambda f, a, v: pulled_back(lambda v: lax.cond(v[0, 0] < 9, f, lambda a, v: v, a, v), v),
        1,
    ),
    "scan": (
        lambda f, a, v: pulled_back(
            lambda a, v: lax.scan(lambda v, _: (f(a, v), None), v, length=2)[0], a, v
        ),
        2,
    ),
}


@pytest.mark.quick("interpret-hessian", "interpret-remat", "reference-vjp")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(implementation, name):
    transform, kernels = TRANSFORMS[name]

    def program(vmap, a, v):
        return transform(vmap(energy), a, v)

    check(program, *normal((3, 2, 2), (3, 2)), implementation=implementation, kernels=kernels)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["complex64", "float64", "bfloat16"])
def test_other_types_and_layouts(kernel_implementation, dtype, x64):
    def program(vmap, x, y, counts):
        f = vmap(lambda x, y, n: (x * y.conj(), (x * x).real[n]), (-1, 0, 0), (-1, 0))
        return pulled_back(lambda x, y: f(x, y, counts), x, y)

    operands = *normal((3, 5), (5, 3), dtype=dtype), np.int32([0, 2, 1, 1, 0])
    check(program, *operands, implementation=kernel_implementation)


@jax.custom_jvp
def steep(x, y):
    return x * y


steep.defjvp(lambda xs, ts: (steep(*xs), 3 * ts[0] * xs[1] ** 2 + ts[1]))


@jax.custom_vjp
def clipped(x):
    return jnp.sin(x)


clipped.defvjp(lambda x: (clipped(x), x), lambda x, g: (jnp.clip(g * x, -0.25, 0.25),))


def looping(x):
    return lax.scan(lambda c, y: (jnp.sin(c * y), c), x[0], x)[1]


INSIDE = {
    "custom_jvp": lambda x: steep(x, x[0]) + jax.nn.relu(x) + jax.nn.softplus(x),
    "custom_vjp": lambda x: clipped(x * x) * x,
    "custom_vjp in jit and scan": lambda x: lax.map(jax.jit(clipped), x),
    "remat": lambda x: jax.checkpoint(lambda x: jnp.sin(x * x))(x) * x,
    "scan": looping,
    "cond": lambda x: lax.cond(x[0] > 0, lambda: jnp.sin(x), lambda: x * x[1]),
    "grad": jax.grad(lambda x: looping(x).sum()),
    "stop_gradient": lambda x: jnp.sin(x) * lax.stop_gradient(x),
    "fused_vmap": lambda x: jgo.fused_vmap(lambda y: jnp.sin(y * x).sum())(x) * x,
}


@pytest.mark.quick("interpret-custom_vjp-1", "interpret-cond-1")
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", INSIDE)
def test_rules_inside_the_function(kernel_implementation, name, order):
    def program(vmap, x):
        f = vmap(INSIDE[name])
        return pulled_back(f if order == 1 else jax.grad(total(f)), x)

    check(program, *normal((5, 3)), implementation=kernel_implementation)


@pytest.mark.exhaustive
def test_a_while_loop_has_a_forward_derivative(kernel_implementation):
    def f(x):
        return lax.while_loop(lambda y: y < 9, lambda y: y * (1.5 + x * x), x * x + 1)

    def program(vmap, x):
        return jax.jvp(vmap(f), (x,), (x + 1,))[1]

    check(program, *normal((5,)), implementation=kernel_implementation)
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(total(jgo.fused_vmap(f, implementation=kernel_implementation)))(np.ones(5))


def test_an_unused_result_with_an_infinite_slope_gives_no_nan(implementation):
    def program(vmap, x):
        f = vmap(lambda x: (jnp.sin(x), jnp.sqrt(x), x.argmax()))
        return pulled_back(lambda x: f(x)[0], x)

    (gradient,), _ = check(program, np.zeros((5, 2), np.float32), implementation=implementation)
    assert np.isfinite(gradient).all()


def test_an_unmoved_operand_with_an_infinite_slope_gives_no_nan(implementation):
    def program(vmap, x, zeros):
        f = vmap(lambda x, y: x + jnp.sqrt(y))
        return jax.jvp(lambda x: f(x, zeros), (x,), (x,))[1]

    tangent, _ = check(program, *normal((5,)), np.zeros(5, "f"), implementation=implementation)
    assert np.isfinite(tangent).all()


def test_results_with_no_derivative_launch_nothing(kernel_implementation):
    def program(vmap, x, unused):
        f = vmap(lambda x, unused: (x > 0).astype(x.dtype) + lax.stop_gradient(x))
        return pulled_back(f, x, unused)

    check(program, *normal((5, 2), (5,)), implementation=kernel_implementation, kernels=0)


def test_nothing_but_the_operands_is_saved(kernel_implementation):
    a, v = normal((7, 2, 3), (3,))
    f = jgo.fused_vmap(energy, (0, None), implementation=kernel_implementation)
    saved = jax.eval_shape(lambda a, v: jax.tree.leaves(jax.vjp(f, a, v)[1]), a, v)
    assert sorted(x.size for x in saved) == [v.size, a.size]


@pytest.mark.exhaustive
def test_a_gradient_in_a_closure(implementation):
    def program(vmap, x, w):
        return pulled_back(lambda w: vmap(lambda x: steep(x, w) * jnp.sin(w))(x), w)

    check(program, *normal((5, 3), (3,)), implementation=implementation)


@pytest.mark.exhaustive
def test_a_custom_rule_that_closes_over_arrays(implementation):
    slopes = jnp.arange(3, dtype=np.float32)

    @jax.custom_jvp
    def f(x):
        return jnp.sin(x)

    f.defjvp(lambda xs, ts: (f(*xs), ts[0] * slopes))
    check(lambda vmap, x: pulled_back(vmap(f), x), *normal((5, 3)), implementation=implementation)


def test_a_custom_vjp_of_a_shared_operand_gets_the_sum_as_under_vmap(implementation):
    """Its rule isn't linear, so it matters whether the sum over the batch comes first."""

    @jax.jit
    def f(x, w):
        return clipped(w * w) * x + clipped(w * x)

    def program(vmap, x, w):
        return pulled_back(vmap(f, (0, None)), x, w)

    check(program, *normal((5, 3), (3,)), implementation=implementation)
