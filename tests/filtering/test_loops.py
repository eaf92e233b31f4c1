"""A loop transforms its fixed filter once, and gives the same values as without that."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgpuops as jgo
from tests.support import filter_oracle
from tests.support.helpers import assert_accurate, mesh_of, random, run
from tests.support.offline import CAN_COMPILE, compile_for_gpu

STEPS = 3
RNG = np.random.default_rng(0)
X, KERNEL = random(RNG, (4, 1000), "float32"), random(RNG, 31, "float32") / 5
BANK = random(RNG, (4, 31), "float32") / 5


def step(x, kernel, boundary="wrap", method="fft", **how):
    return jgo.convolve(x, kernel, "same", boundary=boundary, method=method, **how)


def scanned(x, kernel, **how):
    return lax.scan(lambda x, _: (step(x, kernel, **how), None), x, length=STEPS)[0]


def stepped(x, kernel):
    for _ in range(STEPS):
        x = filter_oracle.correlate(x.astype(float), kernel[::-1], "same", boundary="wrap")
    return x


def hoisted(f, *operands):
    """For each step, whether its filter is transformed before the loop."""
    return ["before the loop" in step.reason for step in jgo.explain(f, *operands, device="H100")]


def repeat(f, x):
    return lax.fori_loop(0, STEPS, lambda _, x: f(x), x)


def until(f, x):
    return lax.while_loop(lambda s: s[0] < STEPS, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]


# Functions of X, KERNEL and BANK, and whether each sample has its own filter.
LOOPS = {
    "scan": (lambda x, k, bank, **how: scanned(x, k, **how), False),
    "while": (lambda x, k, bank, **how: until(lambda x: step(x, k, **how), x), False),
    "a constant": (lambda x, k, bank, **how: repeat(lambda x: step(x, KERNEL, **how), x), False),
    "jit inside": (
        lambda x, k, bank, **how: repeat(jax.jit(lambda x: step(x, k, **how)), x),
        False,
    ),
    "vmap inside": (
        lambda x, k, bank, **how: repeat(
            lambda x: jax.vmap(functools.partial(step, **how))(x, bank), x
        ),
        True,
    ),
    "vmap outside": (lambda x, k, bank, **how: jax.vmap(lambda x: scanned(x, k, **how))(x), False),
    "vmap of both": (
        lambda x, k, bank, **how: jax.vmap(functools.partial(scanned, **how))(x, bank),
        True,
    ),
}


@pytest.mark.quick(*(f"reference-{name}" for name in LOOPS), "interpret-vmap of both")
@pytest.mark.parametrize("name", LOOPS)
def test_loops(name, implementation):
    f, has_bank = LOOPS[name]
    assert hoisted(functools.partial(f, implementation=implementation), X, KERNEL, BANK) == [True]
    expected = np.stack(list(map(stepped, X, BANK))) if has_bank else stepped(X, KERNEL)
    assert_accurate(run(f, X, KERNEL, BANK, implementation=implementation), expected)


@pytest.mark.quick("reference-reflect-complex64", "interpret-wrap-float32")
@pytest.mark.parametrize(("boundary", "dtype"), [("wrap", "float32"), ("reflect", "complex64")])
def test_gradients(boundary, dtype, implementation):
    x, kernel = random(RNG, X.shape, dtype), random(RNG, 30, dtype) / 5

    def gradients(x, kernel, **how):
        return jax.grad(lambda *a: (abs(scanned(*a, boundary=boundary, **how)) ** 2).sum(), (0, 1))(
            x, kernel
        )

    assert sum(hoisted(functools.partial(gradients, implementation=implementation), x, kernel)) >= 2
    with jax.enable_x64(True):
        wide = (a.astype(np.promote_types(dtype, float)) for a in (x, kernel))
        expected = gradients(*wide, method="direct", implementation="reference")
    for result, answer in zip(
        run(gradients, x, kernel, implementation=implementation), expected, strict=True
    ):
        assert_accurate(result, np.asarray(answer))


def test_a_filter_that_changes_is_transformed_in_the_loop():
    def f(x, bank):
        return lax.scan(lambda x, k: (step(x, k), None), x, bank)[0]

    assert hoisted(f, X, BANK) == [False]
    np.testing.assert_allclose(f(X, np.stack([KERNEL] * STEPS)), stepped(X, KERNEL), atol=1e-5)


def test_a_traced_body_may_be_used_again_elsewhere():
    """JAX keeps the body's jaxpr, which must hold nothing of the first program."""
    kernel = jnp.asarray(KERNEL)

    def body(x, _):
        return step(x, kernel), None

    for scale in 1, 2:
        with jax.checking_leaks():
            result = jax.jit(lambda x, s=scale: lax.scan(body, s * x, length=STEPS)[0])(X)
        assert_accurate(result, scale * stepped(X, KERNEL))


def test_the_transpose_in_the_filter():
    def f(kernel):
        return lax.map(lambda x: step(x, kernel), X)

    (result,) = jax.linear_transpose(f, KERNEL)(jnp.asarray(X))
    expected = [
        np.vdot(X, filter_oracle.correlate(X.astype(float), tap[::-1], "same", None, "wrap"))
        for tap in np.eye(31)
    ]
    assert_accurate(result, np.array(expected))


def test_filters_of_no_axes_and_from_a_python_bool():
    assert lax.map(lambda x: jgo.signal.fftconvolve(x, 2.0), jnp.arange(2.0)).tolist() == [0, 2]
    x = jnp.ones((1, 2), np.int32)
    result = lax.map(lambda x: jgo.signal.fftconvolve(x, lax.broadcast(True, (2,))), x)
    np.testing.assert_allclose(result, [[1, 2, 1]], atol=1e-6)


def test_sums_in_64_bits_keep_them():
    x = 2**29 + np.arange(2 * 50, dtype=np.int32).reshape(2, 50)
    f = jax.jit(lambda x, k: lax.map(lambda x: jgo.convolve(x, k, "valid", method="fft"), x))
    np.testing.assert_allclose(f(x, np.float32([1, -1])), 1, atol=1e-4)


@pytest.mark.quick("reference")
def test_a_sharded_batch_and_sharded_filters(implementation):
    if implementation == "pallas":
        pytest.skip("the mesh is of CPUs")
    sharding = NamedSharding(mesh_of(AxisType.Auto), PartitionSpec("batch"))
    f = jax.jit(functools.partial(LOOPS["vmap inside"][0], implementation=implementation))
    result = f(jax.device_put(X, sharding), KERNEL, jax.device_put(BANK, sharding))
    assert_accurate(result, np.stack(list(map(stepped, X, BANK))))


@pytest.mark.skipif(not CAN_COMPILE, reason="needs JAX's CUDA plugin")
def test_the_compiled_loop_has_one_launch():
    f = functools.partial(scanned, implementation="pallas")
    text = compile_for_gpu(f, ((16, 256, 256), "float32"), ((27, 27), "float32")).as_text()
    loop, entry = text.split("\nENTRY ")
    assert (loop.count('"mosaic_gpu'), loop.count(" fft("), entry.count(" fft(")) == (1, 0, 1)
