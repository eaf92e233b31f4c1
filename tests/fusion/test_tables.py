"""The gradient of a large shared table that each sample indexes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgpuops as jgo
from jaxgpuops.fusion.table_sums import add_into_table
from tests.support.helpers import assert_same, mesh_of, random, run

RNG = np.random.default_rng(0)
TABLE, WEIGHTS = random(RNG, (700, 2), "float32"), random(RNG, (2,), "float32")
X = RNG.uniform(-750, 750, 200).astype("float32")  # Some are out of bounds.


def interpolate(x, table, weights):
    i = jnp.floor(x).astype(np.int32)
    dropped = jnp.take(table, i + 1, 0, mode="fill", fill_value=0)
    window = lax.dynamic_slice_in_dim(table, i, 3).sum(0)
    return jnp.sin(table[i] * (x - jnp.floor(x)) + dropped * weights) + window * table[5]


def loss(x, table, weights, implementation=None):
    fused = functools.partial(jgo.fused_vmap, implementation=implementation)
    mapped = (fused if implementation else jax.vmap)(interpolate, (0, None, None))
    return jnp.sin(mapped(x, table, weights)).sum()


gradient = jax.grad(loss, (0, 1, 2))


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * abs(b).max(), strict=True)


def test_the_gradient_is_fused_and_is_that_of_vmap(kernel_implementation):
    actual = run(gradient, X, TABLE, WEIGHTS, implementation=kernel_implementation)
    assert_close(actual, gradient(X, jnp.asarray(TABLE), WEIGHTS))
    steps = jgo.explain(gradient, X, TABLE, WEIGHTS, "pallas", device="H100")
    assert [step.kernel for step in steps] == ["fused", "fused"]


@pytest.mark.quick("interpret-None-1")
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("mode", [None, "clip", "fill"])
def test_an_index_out_of_bounds_adds_what_it_does_in_jax(mode, batch, kernel_implementation):
    def slope(places, table, **how):
        def read(i, table):
            return (table[i] if mode is None else table.at[i].get(mode=mode)).sum()

        mapped = (jgo.fused_vmap if how else jax.vmap)(read, (0, None), **how)
        return jax.grad(lambda table: mapped(places, table).sum())(table)

    operands = jnp.int32([[3, 5000, -6000, 3], [4, -1, 7000, 3]][:batch]), jnp.zeros(5000)
    assert_same(run(slope, *operands, implementation=kernel_implementation), slope(*operands))


def test_auto_pays_for_ordered_sums_only_where_the_kernel_gains_more():
    def kernels(f):
        def loss(table, x):
            return jgo.fused_vmap(lambda x: f(x * table[x[0].astype(np.int32)]))(x).sum()

        x = jax.ShapeDtypeStruct((2**20, 2), "float32")
        return [step.kernel for step in jgo.explain(jax.grad(loss), TABLE, x, device="H200")]

    assert kernels(jnp.sin) == ["reference"]
    assert kernels(lambda y: jnp.linalg.svdvals(jnp.outer(y, y) + 1)) == ["fused"]


def test_no_sample_gets_a_copy_of_the_table():
    x, table = jax.ShapeDtypeStruct((4096,), "float32"), jax.ShapeDtypeStruct((4096, 2), "float32")
    compiled = jax.jit(gradient, static_argnums=3).lower(x, table, WEIGHTS, "auto").compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**22


@pytest.mark.exhaustive
def test_second_derivatives_and_a_batch_of_tables(kernel_implementation):
    def curvature(x, tables, **how):
        def length(table):
            return jnp.square(gradient(x, table, WEIGHTS, **how)[1]).sum()

        return jax.vmap(jax.grad(length))(tables)

    tables = jnp.stack([TABLE, TABLE[::-1]])
    assert_close(
        run(curvature, X, tables, implementation=kernel_implementation), curvature(X, tables)
    )


def test_a_table_that_is_read_in_a_loop_is_left_to_xla():
    def walk(x, table):
        return lax.fori_loop(0, 40, lambda _, y: y + table[y.astype(np.int32) % 700, 0], x)

    def slope(mapped):
        return jax.grad(lambda table: mapped(walk, (0, None))(X, table).sum())

    table = jnp.asarray(np.round(8 * TABLE))
    assert_same(slope(jgo.fused_vmap)(table), slope(jax.vmap)(table))


@pytest.mark.quick("auto-AxisType.Explicit")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("how", ["auto", "interpret"])
def test_the_gradient_on_a_mesh(axis_type, how):
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("batch")))
        actual = jax.jit(gradient, static_argnums=3)(x, TABLE, WEIGHTS, how)
    assert_close(jax.device_get(actual), gradient(X, jnp.asarray(TABLE), WEIGHTS))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_sums_are_accurate_at_every_scale_and_in_any_order(dtype, device):
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    scales = np.geomspace(float(info.tiny) * 2.0**40, float(info.max) / 2**12, 50)
    places = rng.integers(-1, 50, 20_000, np.int32)
    terms = (random(rng, places.shape, dtype) * scales[places]).astype(dtype)
    expected = np.zeros(51, np.clongdouble)
    np.add.at(expected, places, terms)
    with jax.enable_x64(dtype == "float64"), jax.default_device(jax.devices(device)[0]):
        order = rng.permutation(len(places))
        sums, again = (
            add_into_table(*map(jnp.asarray, (places[i], terms[i])), 50) for i in (..., order)
        )
    assert_same(sums, again)
    assert (abs(np.asarray(sums) - expected[:50]) <= info.eps * abs(expected[:50])).all()


@pytest.mark.parametrize("size", [5, 500])
def test_a_term_that_is_not_finite_reaches_only_its_own_entry(size):
    places = jnp.int32([0, 0, 1, 1, 2, 2, 3, 3, -1])
    terms = jnp.float32([1, np.inf, np.inf, -np.inf, np.nan, 1, 2, 3, np.nan])
    expected = np.float32([np.inf, np.nan, np.nan, 5] + [0] * (size - 4))
    assert_same(add_into_table(places[::-1], terms[::-1], size), expected)
