"""A sharded batch stays sharded, and a shared operand's gradient is one sum over the devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxgpuops as jgo
from tests.support.fused import assert_rounded, normal
from tests.support.helpers import mesh_of
from tests.support.meshes import AUTO, BATCH, EXPLICIT, STYLES, collectives, on_devices

HOWS = ["interpret", "auto", "reference"]


def layer(x, w):
    return jnp.sin(x * w[:3]) * jnp.square(w).mean()


def with_gradients(f):
    def both(*operands):
        y, pull_back = jax.vjp(f, *operands)
        return y, *pull_back(y)

    return both


def assert_as_vmap(results, program, *operands):
    with jax.enable_x64(True):
        wide = [x.astype(float) for x in operands]
        expected = jax.jit(with_gradients(functools.partial(program, jax.vmap)))(*wide)
    jax.tree.map(assert_rounded, jax.device_get(results), jax.device_get(expected))


def fused_as(how):
    return functools.partial(jgo.fused_vmap, implementation=how)


PROGRAMS = {
    "argument": lambda vmap, x, w: vmap(layer, (0, None))(x, w),
    "closure": lambda vmap, x, w: vmap(lambda x: layer(x, w))(x),
    "batch last": lambda vmap, x, w: vmap(layer, (1, None), 1)(x.T, w).T,
}


@pytest.mark.quick("argument-3-auto-interpret", "closure-99-explicit-interpret")
@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("name", "size"), [("argument", 3), ("closure", 3), ("closure", 99), ("batch last", 3)]
)
def test_a_shared_operands_gradient(name, size, style, how):
    """The longer `w` has a part that is computed before the kernel."""
    operands, f = normal((8, 3), (size,)), functools.partial(PROGRAMS[name], fused_as(how))
    results, found = on_devices(style, with_gradients, f, *operands)
    assert set(found) == {"all-reduce"}
    assert [x.sharding.shard_shape(x.shape) for x in results] == [(2, 3), (2, 3), (size,)]
    assert_as_vmap(results, PROGRAMS[name], *operands)


@pytest.mark.quick("explicit")
@pytest.mark.parametrize("style", STYLES)
def test_a_derivative_that_is_too_large_for_a_thread(style):
    def program(vmap, x, w):
        return vmap(lambda x: jnp.sin(w @ x / 8))(x)

    operands = normal((8, 30), (30, 30))
    f = functools.partial(program, jgo.fused_vmap)
    results, found = on_devices(style, with_gradients, f, *operands)
    assert set(found) == {"all-reduce"}
    assert results[1].sharding.shard_shape((8, 30)) == (2, 30)
    assert_as_vmap(results, program, *operands)


@pytest.mark.exhaustive
@pytest.mark.parametrize("style", STYLES)
def test_a_function_that_falls_back(style):
    def program(vmap, x):
        return vmap(lambda x: jnp.sin(jnp.tile(x, 3000)).reshape(-1, 3).max(0))(x)

    operands, f = normal((8, 3)), functools.partial(program, jgo.fused_vmap)
    results, found = on_devices(style, with_gradients, f, *operands)
    assert not found and results[0].sharding.shard_shape((8, 3)) == (2, 3)
    assert_as_vmap(results, program, *operands)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_two_sharded_axes_with_a_sum_over_each(axis_type, how):
    def program(vmap, x, y):
        return vmap(vmap(lambda x, y: jnp.sin(x * y), (None, 0)), (0, None))(x, y)

    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    operands = normal((4, 3), (6, 3))
    with jax.set_mesh(mesh):
        placed = list(map(jax.device_put, operands, map(PartitionSpec, "ab")))
        f = jax.jit(with_gradients(functools.partial(program, fused_as(how))))
        compiled = f.lower(*placed).compile()
        results = compiled(*placed)
    assert set(collectives(compiled)) == {"all-reduce"}
    assert [x.sharding.shard_shape(x.shape) for x in results] == [(2, 3, 3), (2, 3), (3, 3)]
    assert_as_vmap(results, program, *operands)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_an_eager_call_keeps_the_sharding(axis_type, how):
    mesh, (x, w) = mesh_of(axis_type), normal((8, 3), (3,))
    f = functools.partial(PROGRAMS["argument"], fused_as(how))
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, BATCH), jax.device_put(w, PartitionSpec())
        value, results = f(*placed), with_gradients(f)(*placed)
    for result in value, *results[:2]:
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, BATCH), 2)
    assert_as_vmap((value, *results[1:]), PROGRAMS["argument"], x, w)


@pytest.mark.quick("interpret")
@pytest.mark.parametrize("how", HOWS)
def test_under_shard_map_a_loop_may_read_what_varies(how):
    def program(vmap, x):
        shift = x[0]

        def f(y):
            return jax.lax.scan(
                lambda z, _: (jax.nn.softplus(z + jax.nn.relu(shift)), None), y, length=2
            )[0]

        return vmap(f)(x)

    def by_shards(vmap, x):
        return jnp.concatenate([program(vmap, shard) for shard in jnp.split(x, 4)])

    (x,), f = normal((8, 3)), functools.partial(program, fused_as(how))
    results, found = on_devices("shard_map", with_gradients, f, x)
    assert not found
    assert_as_vmap(results, by_shards, x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", HOWS)
def test_a_loop_may_read_a_sharded_table(how):
    def program(vmap, x, w):
        def f(y):
            return jax.lax.fori_loop(0, 2, lambda _, z: jax.nn.softplus(z * w.sum()), y)

        return vmap(f)(x)

    x, w = normal((8, 3), (4,))
    with jax.set_mesh(mesh_of(EXPLICIT)):
        f = jax.jit(with_gradients(functools.partial(program, fused_as(how))))
        results = f(jax.device_put(x, BATCH), jax.device_put(w, BATCH))
    assert [y.sharding.shard_shape(y.shape) for y in results] == [(2, 3), (2, 3), (1,)]
    assert_as_vmap(results, program, x, w)


@pytest.mark.quick("interpret")
@pytest.mark.parametrize("how", HOWS)
def test_under_shard_map_a_result_that_does_not_vary_stays_so(how):
    def on_shard(x, same):
        return fused_as(how)(lambda x, same: (x * same, same + 1))(x, same)

    specs, (x, same) = (BATCH, PartitionSpec()), normal((8,), (2,))
    f = jax.shard_map(on_shard, mesh=mesh_of(AUTO), in_specs=specs, out_specs=specs)
    jax.tree.map(assert_rounded, jax.jit(f)(x, same), (x * np.tile(same, 4), same + 1))
