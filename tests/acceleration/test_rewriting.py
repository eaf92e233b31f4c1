"""The rewriting reaches through JAX's transformations, and changes nothing else about a call."""

import functools
import gc
import inspect
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.sharding import NamedSharding, PartitionSpec

import jaxgpuops as jgo
from tests.support.accelerated import (
    assert_as_stock,
    assert_near,
    definite,
    left_alone,
    matrices,
    operations,
    types_of,
)
from tests.support.helpers import assert_same, compilations, mesh_of
from tests.support.meshes import AUTO, BATCH, EXPLICIT, STYLES, on_devices

A = definite(4, 3, 3)
root = jnp.linalg.cholesky


def squared_root(a):
    return root(a) * root(a).mT + 9 * jnp.eye(3)[None]


@jax.custom_jvp
def with_forward_rule(a):
    return root(a)


@with_forward_rule.defjvp
def _(primals, tangents):
    return with_forward_rule(*primals), tangents[0] * jnp.linalg.qr(primals[0]).R


@jax.custom_vjp
def with_backward_rule(a, count):
    return root(a)


with_backward_rule.defvjp(
    lambda a, count: (root(a), jnp.linalg.inv(a)),
    lambda inverse, cotangent: (cotangent * jnp.linalg.qr(inverse).R, None),
)


@jax.custom_batching.custom_vmap
def with_batch_rule(a):
    return root(a)


with_batch_rule.def_vmap(lambda size, mapped, a: (2 * root(a), True))


def in_shard_map(a):
    return jax.shard_map(root, mesh=mesh_of(AUTO), in_specs=BATCH, out_specs=BATCH)(a)


CONTAINERS = {
    "jit": jax.jit(root),
    "scan": lambda a: lax.scan(lambda a, _: (squared_root(a), None), a, length=2)[0],
    "cond": lambda a: lax.cond(a.sum() > 0, root, jnp.sin, a),
    "remat": lambda a: jax.checkpoint(root, policy=jax.checkpoint_policies.save_only_these_names())(
        a
    ),
    "shard_map": in_shard_map,
    "custom_jvp": with_forward_rule,
    "custom_vjp": lambda a: with_backward_rule(a, 3),
    "custom_vjp in scan": lambda a: lax.map(lambda a: with_backward_rule(a, 3), a),
    "custom_linear_solve": lambda a: lax.custom_linear_solve(
        lambda x: a * x, a, lambda _, b: root(a) * b, lambda _, b: root(2 * a) * b
    ),
    "twice": jgo.accelerate(root, implementation="reference"),
}


def gradient_of(f):
    return jax.grad(lambda a: jnp.sin(f(a)).sum())


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_primitive_is_found_in(name):
    def both(f):
        return lambda a: (f(a), gradient_of(f)(a))

    assert_as_stock(CONTAINERS[name], A, implementation="reference", outside=both)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CONTAINERS)
def test_eager_calls_and_gradients(name):
    f = CONTAINERS[name]
    assert_near(jgo.accelerate(f)(A), f(A))
    for g in gradient_of(jgo.accelerate(f)), jgo.accelerate(gradient_of(f)):
        assert_near(g(A), gradient_of(f)(A))
        assert not left_alone(g, A)


def test_a_while_loop_and_its_condition():
    def f(a):
        return lax.while_loop(lambda a: root(a).max() < 9, lambda a: 2 * a + squared_root(a), a)

    assert_as_stock(
        f, A, implementation="reference", outside=lambda f: lambda a: jax.jvp(f, [a], [a])
    )


def test_a_custom_batch_rule_is_kept():
    assert_near(jax.vmap(jgo.accelerate(with_batch_rule))(A), 2 * root(A))
    assert operations(jgo.accelerate(jax.vmap(with_batch_rule)), A) == ["lax_cholesky"]
    jgo.accelerate(with_batch_rule)(A)
    assert not compilations(lambda: jgo.accelerate(with_batch_rule)(A))


def test_a_named_axis_of_vmap():
    def f(a):
        return root(a + lax.pmean(a, "batch"))

    outside = functools.partial(jax.vmap, axis_name="batch")
    assert_as_stock(f, A, implementation="reference", outside=outside)


def test_our_own_operations_and_other_kernels_are_not_entered():
    def kernel(a, result):
        result[...] = root(a[...])

    def f(a):
        a = jgo.linalg.cholesky(a, implementation="reference")
        return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(a.shape, a.dtype), interpret=True)(a)

    assert operations(jgo.accelerate(f), A) == ["cholesky"]


def test_what_is_not_an_array_passes_as_it_is():
    given = {
        "name": "U",
        "flag": True,
        "count": 2,
        "f": jnp.sin,
        "axes": np.array([0]),
        "o": object(),
    }

    def f(a, **options):
        assert all(options[name] is value for name, value in given.items())
        return {"root": root(a) if options["flag"] else a, "number": 1.5, **options}

    results = jgo.accelerate(f)(A, **given)
    assert_near(results.pop("root"), root(A))
    assert type(results.pop("number")) is float
    assert all(results[name] is value for name, value in given.items())


@pytest.mark.parametrize("outside", [lambda f: f, lambda f: lambda a: jax.jvp(f, [a], [a])[0]])
def test_results_keep_their_types(outside):
    def f(a):
        return a, jnp.float32(2), jnp.asarray(2.0), jnp.add(1, 2), jnp.asarray(A), root(a) * 2

    a = jnp.asarray(A)
    results = outside(jgo.accelerate(f))(a)
    assert types_of(results) == types_of(f(a)) and all(isinstance(x, jax.Array) for x in results)
    assert_near(results, f(a))


def test_it_has_the_name_and_the_signature_of_the_function():
    g = jgo.accelerate(root)
    assert g.__name__ == "cholesky" and inspect.signature(g) == inspect.signature(root)
    assert not hasattr(g, "lower")


def test_closed_over_tracers():
    def outer(transform):
        return jax.vmap(
            jax.grad(lambda s: transform(lambda: jax.jit(lambda: root(s * A))().sum())())
        )

    scales = jnp.array([1.0, 2.0])
    assert_near(outer(jgo.accelerate)(scales), outer(lambda f: f)(scales))


@pytest.mark.parametrize("outside", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_effects_happen_at_each_call(outside, capsys):
    total, seen = jax.new_ref(jnp.zeros_like(A)), []

    def f(a, other):
        def step(i, _):
            total[...] += root(a)
            jax.debug.print("step {}", i, ordered=True)

        lax.fori_loop(0, 2, step, None)
        other[...] = total[...]

    other = jax.new_ref(jnp.zeros_like(A))
    for _ in range(2):
        outside(jgo.accelerate(f))(A, other)
        outside(jgo.accelerate(lambda a: jax.debug.callback(seen.append, root(a))))(A)
    jax.effects_barrier()
    assert capsys.readouterr().out == "step 0\nstep 1\n" * 2
    assert_near([total[...], other[...], *seen], [4 * root(A)] * 2 + [root(A)] * 2)


@pytest.mark.quick("scan", "remat", "custom_vjp")
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_repeated_eager_call_compiles_nothing(name):
    jgo.accelerate(CONTAINERS[name])(A)
    assert not compilations(lambda: jgo.accelerate(CONTAINERS[name])(2 * A))


def test_a_repeated_eager_gradient_compiles_nothing():
    def f(a):
        return lax.conv(jnp.linalg.solve(a, lax.linalg.cholesky(a)), a, (1,), "SAME")

    gradient = gradient_of(jgo.accelerate(f))
    gradient(A)
    assert not compilations(lambda: gradient(A))


def test_a_closed_over_value_that_changes_is_seen():
    state = {"number": 1.0, "host": np.ones((1, 1, 1), np.float32), "device": jnp.ones(())}
    state |= {"in a loop": 1.0, "in jit": jnp.ones(10_000), "function": root}

    def f(a):
        a = lax.map(lambda a: a * state["in a loop"], a * state["number"] * state["host"])
        return state["function"](jax.jit(lambda a: a * state["in jit"][0])(a * state["device"]))

    g = jgo.accelerate(f)
    g(A)
    for name in "number", "host", "device", "in a loop", "in jit":
        state[name] *= 2
        if name in ("number", "host", "device"):
            assert not compilations(lambda: g(A))
        assert_near(g(A), f(A))
    state["function"] = jnp.linalg.inv
    assert_near(g(A), f(A))


def test_an_eager_call_keeps_no_argument_alive():
    a = jnp.asarray(definite(5, 3, 3)) + 0
    jgo.accelerate(root)(a)
    watched = weakref.ref(a)
    del a
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize(
    "setting", [jax.disable_jit, jax.checking_leaks, lambda: jax.enable_checks(True)]
)
def test_settings(setting):
    f = CONTAINERS["custom_vjp"]
    with setting():
        result = jax.jit(gradient_of(jgo.accelerate(f)))(A)
    assert_near(result, gradient_of(f)(A))


def test_x64_turned_on_inside_the_function():
    def f(a):
        with jax.enable_x64(True):
            return lax.bitcast_convert_type(root(a.astype(np.float64)), np.uint32)

    g = jgo.accelerate(f, implementation="reference")
    assert_same(jax.jit(g)(A), jax.jit(f)(A))
    assert operations(g, A) == ["lax_cholesky"]


SHARED = np.linalg.cholesky(definite(3, 3))


def with_shared_triangle(x):
    triangle = jnp.eye(3) + SHARED  # JAX needs it to have the mesh.
    return jax.vmap(lambda b: lax.linalg.triangular_solve(triangle, b, left_side=True))(x[:, 0])


SHARDED = {
    "conv": lambda x: lax.conv(x, SHARED[..., None], (1,), "SAME"),
    "decompositions": lambda x: jnp.linalg.qr(x).Q + jnp.linalg.svdvals(x)[..., None],
    "solve": lambda x: lax.linalg.triangular_solve(x, x),
    "shared triangle": with_shared_triangle,
}


@pytest.mark.quick("shared triangle-auto", "solve-explicit", "conv-shard_map")
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", SHARDED)
def test_a_sharded_batch_stays_sharded(name, style, unchecked_interpreter):
    def both(f):
        return lambda x: (f(x), gradient_of(f)(x))

    x, f = definite(8, 3, 3), jgo.accelerate(SHARDED[name], implementation="interpret")
    results, collectives = on_devices(style, both, f, x)
    assert not collectives and all(y.sharding.shard_shape(y.shape)[0] == 2 for y in results)
    assert_near(results, both(SHARDED[name])(x))


def test_an_axis_that_a_kernel_would_gather_is_left_alone():
    def f(x, w):
        return lax.conv_general_dilated(
            x, w, (1,), "SAME", out_sharding=PartitionSpec(None, "batch")
        )

    mesh = mesh_of(EXPLICIT)
    with jax.set_mesh(mesh):
        x, w = matrices(2, 3, 5), jax.device_put(matrices(4, 3, 3), NamedSharding(mesh, BATCH))
        assert left_alone(jgo.accelerate(f), x, w) == ["conv_general_dilated"]


@pytest.mark.parametrize("shape", ["4, 3, 3", "batch, 3, 3", "4, n, n"])
def test_export(shape):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    exported = jax.export.export(jax.jit(gradient_of(jgo.accelerate(root))))(spec)
    assert_near(jax.export.deserialize(exported.serialize()).call(A), gradient_of(root)(A))


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_empty_arrays_under_vmap(shape, implementation):
    f = jax.vmap(jgo.accelerate(jnp.linalg.inv, implementation=implementation))
    a = jnp.ones(shape)
    assert f(a).shape == gradient_of(f)(a).shape == shape


def test_errors():
    with pytest.raises(TypeError, match=r"f must be a function, not ndarray; call accelerate"):
        jgo.accelerate(A)
    with pytest.raises(ValueError, match="implementation='fast'"):
        jgo.accelerate(root, implementation="fast")
