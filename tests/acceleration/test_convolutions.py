"""Other libraries' convolutions reach the kernels with no edit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from jax import lax

import jaxgpuops as jgo
from tests.support.accelerated import (
    accelerated,
    assert_as_stock,
    assert_near,
    left_alone,
    matrices,
    operations,
)
from tests.support.helpers import assert_same, whole_numbers

SAME = functools.partial(lax.conv_general_dilated, window_strides=(1,), padding="SAME")


@pytest.fixture(autouse=True)
def _as_the_libraries_need():
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def with_gradients(f):
    def both(*operands):
        y, transpose = jax.vjp(f, *operands)
        return y, transpose(jnp.cos(y))

    return both


ORDERS = {
    "outside": lambda f: (f, with_gradients),
    "inside": lambda f: (with_gradients(f), lambda g: g),
}


@pytest.mark.quick("interpret-outside-Conv2d", "reference-inside-ConvTranspose2d")
@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
@pytest.mark.parametrize("order", ORDERS)
def test_equinox_under_vmap_and_grad(name, order, any_implementation):
    # Equinox imports JAX's internals, so it can lag behind the newest JAX.
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    layer = getattr(eqx.nn, name)(4, 6, 3, stride=2, padding=1, groups=2, key=jax.random.key(0))

    def f(weight, x):
        return jax.vmap(eqx.tree_at(lambda m: m.weight, layer, weight))(x)

    f, outside = ORDERS[order](f)
    x = matrices(2, 4, 7, 6)
    assert_as_stock(f, layer.weight, x, implementation=any_implementation, outside=outside)


def test_an_equinox_module_as_the_function_and_as_an_argument():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    layer = eqx.nn.ConvTranspose1d(2, 3, 3, stride=2, key=jax.random.key(0))
    model, x = eqx.nn.Sequential([layer, eqx.nn.Lambda(jax.nn.relu)]), matrices(3, 2, 5)
    assert_near(jax.vmap(jgo.accelerate(model))(x), jax.vmap(model)(x))
    assert not left_alone(jax.vmap(jgo.accelerate(model)), x)

    def loss(model, x):
        return jnp.sin(jax.vmap(model)(x)).sum()

    expected = eqx.filter_grad(loss)(model, x)
    assert_near(eqx.filter_grad(jgo.accelerate(loss))(model, x), expected)
    assert_near(jgo.accelerate(eqx.filter_jit(eqx.filter_grad(loss)))(model, x), expected)


@pytest.mark.quick("reference-outside")
@pytest.mark.parametrize("order", ORDERS)
def test_flax_conv_transpose(order, any_implementation):
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)
    layer, x = linen.ConvTranspose(3, (3, 4), strides=(2, 2)), matrices(2, 5, 4, 2)
    f, outside = ORDERS[order](
        lambda w, x: layer.apply({"params": {"kernel": w, "bias": x[0, 0, :3, 0]}}, x)
    )
    assert_as_stock(f, matrices(3, 4, 2, 3), x, implementation=any_implementation, outside=outside)


@pytest.mark.quick("interpret-convolve2d-same", "reference-correlate-full")
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("name", ["convolve", "correlate", "convolve2d", "correlate2d"])
def test_scipy_signal(name, mode, any_implementation):
    x, taps = matrices(9, 11), matrices(3, 5)
    f = functools.partial(getattr(jax.scipy.signal, name), mode=mode)
    expected = getattr(scipy.signal, name)(x.astype(float), taps, mode)
    assert_near(accelerated(f, x, taps, implementation=any_implementation), expected)


@pytest.mark.quick("reference-int8-int32", "reference-bfloat16-None")
@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [("int8", "int32"), ("bfloat16", None), ("bfloat16", "float32"), ("complex64", None)],
)
def test_the_result_keeps_its_type(dtype, preferred, implementation):
    rng = np.random.default_rng(0)
    x, w = (jnp.asarray(whole_numbers(rng, shape), dtype) for shape in [(2, 3, 8), (4, 3, 3)])
    f = functools.partial(SAME, preferred_element_type=preferred)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = f(np.asarray(x), np.asarray(w))
    assert_same(accelerated(f, x, w, implementation=implementation), expected)


@pytest.mark.parametrize(("inner", "outer"), [(None, "highest"), ("highest", None)])
def test_the_precision_is_that_of_the_equation(inner, outer):
    def f(x):
        with jax.default_matmul_precision(inner):
            return SAME(x, x)

    with jax.default_matmul_precision(outer):
        lowered = jax.jit(jgo.accelerate(f, implementation="reference")).lower(matrices(2, 3, 8))
    assert ("HIGHEST" in lowered.as_text()) == (inner == "highest")


@pytest.mark.parametrize("how", ["pallas", "interpret"])
def test_a_type_that_no_kernel_takes_is_left_alone(how):
    x, f = jnp.ones((1, 2, 4), jnp.float8_e4m3fn), jgo.accelerate(SAME, implementation=how)
    assert left_alone(f, x, x) == ["conv_general_dilated"] and not operations(f, x, x)


@pytest.mark.parametrize("shape", [(0, 2, 4), (1, 2, 0)])
def test_empty_arrays(shape, implementation):
    x, w = np.ones(shape, np.float32), np.ones((3, 2, 1), np.float32)
    assert_same(jgo.accelerate(SAME, implementation=implementation)(x, w), SAME(x, w))


def test_nnx_modules_are_differentiated_and_updated():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def train(model, rate, x):
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 3).mean())(model)
        for parameter, gradient in zip(
            *map(nnx.to_flat_state, (nnx.state(model, nnx.Param), gradients)), strict=True
        ):
            parameter[1][...] -= rate * gradient[1][...]
        return loss

    def after_two_steps(transform):
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Conv(2, 3, 3, rngs=rngs),
            nnx.BatchNorm(3, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        model, x = nnx.Sequential(*layers), matrices(2, 5, 2)
        losses = [transform(train)(model, 0.1, x) for _ in range(2)]
        return jax.tree.leaves(
            (losses, nnx.state(model, nnx.Param, nnx.BatchStat), transform(model)(x))
        )

    expected = after_two_steps(lambda f: f)
    for transform in jgo.accelerate, lambda f: jgo.accelerate(nnx.jit(f) if f is train else f):
        for result, values in zip(after_two_steps(transform), expected, strict=True):
            np.testing.assert_allclose(result, values, 1e-3, 1e-4)
