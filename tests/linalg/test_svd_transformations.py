"""`svd` and what is built on it, with their gradients, under JAX's transformations and settings."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxgpuops as jgo
from jaxgpuops import linalg
from tests.support.helpers import launches, random, run
from tests.support.meshes import AUTO, EXPLICIT, STYLES, on_devices
from tests.support.operations import assert_close, gradient_of

pytestmark = pytest.mark.exhaustive

X = random(np.random.default_rng(0), (8, 4, 2), "float32")
SHARED = random(np.random.default_rng(1), (4, 2), "float32")
OPERATIONS = {
    "svd": lambda x, **how: linalg.svd(x, **how).U[..., :2],
    "hermitian": lambda x, **how: linalg.svd(x.mT @ x, hermitian=True, **how).U,
    "svdvals": linalg.svdvals,
    "polar": lambda x, **how: linalg.polar(x, **how)[0],
    "pinv": linalg.pinv,
    "shared b": lambda x, **how: linalg.lstsq(x, SHARED, **how)[0],
    "shared a": lambda x, **how: linalg.lstsq(SHARED, x, **how)[1],
}


def with_gradient(f):
    return lambda x: (f(x), gradient_of(f)(x))


@functools.cache
def expected(name):
    f = functools.partial(OPERATIONS[name], implementation="reference")
    return jax.device_get(jax.jit(with_gradient(f))(X))


def check(name, results):
    jax.tree.map(assert_close, jax.device_get(results), expected(name))


@pytest.fixture(params=OPERATIONS)
def name(request):
    return request.param


@pytest.mark.parametrize("how", ["reference", "interpret"])
@pytest.mark.parametrize("style", STYLES)
def test_a_sharded_batch_needs_no_collective(name, style, how):
    f = functools.partial(OPERATIONS[name], implementation=how)
    results, collectives = on_devices(style, with_gradient, f, X)
    assert not collectives
    assert all(x.sharding.shard_shape(x.shape)[0] == 2 for x in results)
    check(name, results)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "hermitian"])
def test_matrices_that_are_themselves_sharded(name, axis_type):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, PartitionSpec(None, "a", "b"))
        results = jax.jit(with_gradient(OPERATIONS[name]))(x)
    check(name, results)


def test_export_with_a_symbolic_batch(name):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 2"), np.float32)
    f = jax.jit(with_gradient(OPERATIONS[name]))
    check(name, jax.export.export(f, platforms=("cpu", "cuda"))(spec).call(X))


def test_vmap(name):
    check(name, jax.jit(jax.vmap(with_gradient(OPERATIONS[name])))(X))
    f = jax.vmap(jax.vmap(functools.partial(OPERATIONS[name], implementation="pallas")))
    assert launches(jax.jit(f).trace(X[None]).lower(lowering_platforms=("cuda",))) == (1, False)


def test_fused_vmap(name, kernel_implementation):
    def both(x, **how):
        return with_gradient(jgo.fused_vmap(OPERATIONS[name], **how))(x)

    check(name, run(both, X, implementation=kernel_implementation))


@pytest.mark.parametrize("x64", [False, True])
def test_no_step_of_a_clean_call_is_nan_or_infinite(name, x64):
    with jax.enable_x64(x64), jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
        results = with_gradient(OPERATIONS[name])(X)
    check(name, results)
