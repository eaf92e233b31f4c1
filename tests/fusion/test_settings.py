"""`fused_vmap` called eagerly, exported, and under JAX's settings for debugging."""

import contextlib
import gc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.fused import assert_rounded, check, normal, pulled_back
from tests.support.helpers import assert_same

pytestmark = pytest.mark.usefixtures("unchecked_interpreter")

X = np.arange(15, dtype=np.float32).reshape(5, 3)


@contextlib.contextmanager
def no_compilation():
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "backend_compile" in event]


def test_the_listener_hears_a_first_call():
    with pytest.raises(AssertionError), no_compilation():
        jgo.fused_vmap(lambda x: x * 77)(X)


@pytest.mark.quick("interpret-on device-on device", "interpret-on host-on host")
@pytest.mark.parametrize("closure", [jnp.asarray, np.asarray], ids=["on device", "on host"])
@pytest.mark.parametrize("operand", [jnp.asarray, np.asarray], ids=["on device", "on host"])
def test_new_functions_and_values_compile_nothing(kernel_implementation, operand, closure):
    def call(x, w, shift):
        def f(x, w):
            return x * w + shift

        return jgo.fused_vmap(f, (0, None), implementation=kernel_implementation)(x, w)

    first, second = ((operand(X + i), operand(X[i]), closure(X[i + 2])) for i in range(2))
    call(*first)
    with no_compilation():
        result = call(*second)
    assert_same(result, (X + 1) * X[1:2] + X[3:4])


@pytest.mark.exhaustive
def test_a_repeated_eager_gradient_compiles_nothing(kernel_implementation):
    def gradient(w):
        f = jgo.fused_vmap(lambda x: jax.nn.relu(x * w), implementation=kernel_implementation)
        return jax.vjp(f, X)[1](X)[0]

    first, second = map(jnp.asarray, X[1:3])
    gradient(first)
    with no_compilation():
        result = gradient(second)
    assert_same(result, (X > 0) * X * X[2:3])


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collection")  # What a cycle keeps alive, JAX takes as unchanged.
@pytest.mark.parametrize("holder", [dict, types.SimpleNamespace])
@pytest.mark.parametrize("how", ["auto", pytest.param("interpret", marks=pytest.mark.exhaustive)])
def test_a_changed_closure_is_never_stale(how, holder):
    order, weights, state = np.array([0, 1, 2]), np.ones(3), holder(factor=1.0)
    fields = state if holder is dict else vars(state)

    def f(x):
        return x[order] * weights * (state["factor"] if holder is dict else state.factor)

    fused, x = jgo.fused_vmap(f, implementation=how), jnp.asarray(X)
    for change in (
        lambda: None,
        lambda: order.fill(2),
        lambda: weights.fill(3),
        lambda: fields.update(factor=0.0),
        lambda: fields.update(factor=-0.0),
    ):
        change()
        expected = X[:, order] * np.float32(weights)[None] * np.float32(fields["factor"])
        assert np.asarray(fused(x)).tobytes() == expected.tobytes()


def test_eager_arguments_are_told_apart():
    fused, x = jgo.fused_vmap(lambda a, b=0: jax.tree.map(lambda y: y - b, a)), jnp.asarray(X)
    for _ in range(2):
        for a in x, [x], (x,), {"p": x}, {"q": x}, (x, None), [x, X]:
            assert jax.tree.structure(fused(a)) == jax.tree.structure(a)
        assert_same(fused(a=x, b=2 * x), -X)
        assert_same(fused(b=x, a=2 * x), X)


@pytest.mark.quick("interpret-custom_vjp-eager")
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
def test_a_changed_rule_is_never_stale(kernel_implementation, kind, wrap):
    def with_slope(slope):
        f = getattr(jax, kind)(lambda x: x + 1)
        if kind == "custom_jvp":
            f.defjvp(lambda xs, ts: (f(*xs), slope * ts[0]))
        else:
            f.defvjp(lambda x: (f(x), None), lambda _, g: (slope * g,))
        return wrap(jgo.fused_vmap(f, implementation=kernel_implementation))

    for slope in 2, 3:
        assert_same(jax.vjp(with_slope(slope), X)[1](X)[0], slope * X)


def loss_and_gradients(vmap, x, w):
    f = vmap(lambda x, w: jax.nn.relu(jnp.sin(x * w)) + X[1], (0, None))
    return jax.value_and_grad(lambda x, w: f(x, w).sum(), (0, 1))(x, w)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "setting", ["disable_jit", "debug_nans", "checking_leaks", "enable_checks"]
)
def test_settings_for_debugging(implementation, setting):
    operands = normal((5, 3), (3,))
    expected = jax.jit(loss_and_gradients, static_argnums=0)(jax.vmap, *operands)

    def vmap(*args):
        return jgo.fused_vmap(*args, implementation=implementation)

    with getattr(jax, setting)(*[True] * (setting != "checking_leaks")):
        results = loss_and_gradients(vmap, *operands)
    jax.tree.map(assert_rounded, results, expected)


def test_a_loop_is_traced_with_jit_disabled(kernel_implementation):
    def f(x):
        return jax.lax.while_loop(lambda y: y[0] < 20, lambda y: y + 7, x)

    with jax.disable_jit():
        result = jgo.fused_vmap(f, implementation=kernel_implementation)(X)
    assert_same(result, jax.vmap(f)(X))


def test_debug_nans_reports_a_nan(implementation):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jgo.fused_vmap(jnp.log, implementation=implementation)(-X)


@pytest.mark.exhaustive
def test_standard_promotion_holds_in_derivatives(kernel_implementation):
    def program(vmap, x, y):
        f = vmap(lambda x, y: x * y + jnp.arange(3) * (y > 0))
        return f(x, y), pulled_back(f, x, y)[1]

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        operands = *normal((5, 3), dtype="float16"), *normal((5, 2, 3))
        check(program, *operands, implementation=kernel_implementation, kernels=2)


@pytest.mark.parametrize("shape", ["batch, 3", "5, n", "batch, n"])
def test_export_with_symbolic_sizes(shape):
    def program(vmap, x):
        f = vmap(lambda x, w: jnp.sin(x * w), (0, None))
        return jax.value_and_grad(lambda x, w: f(x, w).sum(), (0, 1))(x, x[0])

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    exported = jax.export.export(jax.jit(lambda x: program(jgo.fused_vmap, x)))(spec)
    (x,) = normal((5, 3))
    results = jax.export.deserialize(exported.serialize()).call(x)
    jax.tree.map(assert_rounded, results, jax.jit(lambda x: program(jax.vmap, x))(x))
