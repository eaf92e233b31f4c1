"""What a sample may do that a batch in XLA does otherwise: index a table, loop and branch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels.fusion import plan, staging
from pallas_kernels.team.device import NAMED_DEVICES
from tests.support.fused import check, check_map, normal

INDICES = np.int32([0, 9999, 10_000, -1, -10_000, -10_001, 2**31 - 1, -(2**31), 17])


@pytest.mark.quick("interpret-float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int8", "bool"])
def test_a_shared_table_keeps_jaxs_modes(kernel_implementation, dtype):
    """No thread could hold it, so a kernel that runs reads it from memory."""

    def f(table, i):
        rows = [table.at[i].get(mode=mode) for mode in ("clip", "fill")]
        pair = table.at[jnp.stack([i, i // 2]), 1].get(mode="fill", fill_value=1)
        window = lax.dynamic_slice(table, (i, np.int32(1)), (2, 2))
        return table[i], *rows, pair, window, jnp.take(table, i), table[5], table[-3::2, 0]

    (table,) = normal((10_000, 3), dtype=dtype)
    check_map(f, table, INDICES, in_axes=(None, 0), implementation=kernel_implementation)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64"])
def test_indices_of_any_type(kernel_implementation, dtype, x64):
    def f(table, i):
        return table.at[i].get(mode="fill"), lax.dynamic_slice_in_dim(table, i, 2)

    limits, (table,) = np.iinfo(dtype), normal((100, 60))
    indices = np.array([0, 99, 100, max(limits.min, -(2**31)), min(limits.max, 2**31 - 1)], dtype)
    check_map(f, table, indices, in_axes=(None, 0), implementation=kernel_implementation)


@pytest.mark.quick("interpret-on device")
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["on host", "on device"])
def test_a_table_in_the_closure_of_a_jitted_function(kernel_implementation, place):
    table = place(*normal((10_000, 3)))
    row = jax.jit(lambda i: jnp.take(table, i, 0))
    check_map(jax.jit(lambda i: row(i) * 2), INDICES, implementation=kernel_implementation)


@pytest.mark.exhaustive
def test_a_table_that_is_computed_first(kernel_implementation):
    def f(table, i):
        return jnp.sin(table).T[1, i] + table.mean() + jnp.arange(10_000.0)[i]

    (table,) = normal((10_000, 3))
    check_map(f, table, INDICES, in_axes=(None, 0), implementation=kernel_implementation)


@pytest.mark.quick("interpret--1")
@pytest.mark.parametrize("axis", [0, -1])
def test_each_samples_own_table(kernel_implementation, axis):
    tables = np.moveaxis(normal((9, 5000, 2))[0], 0, axis)
    how = {"in_axes": (axis, 0), "implementation": kernel_implementation}
    check_map(lambda table, i: (table[i], table[3, 1]), tables, INDICES, **how)


@pytest.mark.exhaustive
def test_a_table_inside_loops_and_branches(kernel_implementation):
    def f(edges, x):
        place = jnp.searchsorted(edges, x).astype(np.int32)
        total = lax.fori_loop(0, place % 4, lambda k, total: total + edges[place - k - 1], x)
        return place, lax.cond(x > 0, lambda: edges[place // 2], lambda: total)

    edges, x = normal((5000,), (35,))
    check_map(f, np.sort(edges), x, in_axes=(None, 0), implementation=kernel_implementation)


def test_each_sample_loops_and_branches_by_its_own_data(implementation):
    def f(n, x):
        def step(state):
            n, count = state
            return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        # It would never stop at zero, which is what a thread past the batch's end might load.
        _, count = lax.while_loop(lambda state: state[0] != 1, step, (n, np.int32(0)))
        sums = lax.scan(lambda total, y: (total + y, total), x[0], x, reverse=True)[1]
        return count, lax.switch(n % 5 - 1, [jnp.sin, jnp.cos, jnp.negative], sums)

    check_map(f, np.arange(1, 36, dtype=np.int32), *normal((35, 3)), implementation=implementation)


def pair(a, b):
    return jnp.sin(a) * b.sum()


NESTS = {
    "in vmap": lambda vmap: jax.vmap(vmap(pair)),
    "in vmap, shared outside": lambda vmap: jax.vmap(vmap(pair, (0, 0), -1), (1, None), 1),
    "in itself": lambda vmap: vmap(vmap(pair)),
    "all pairs": lambda vmap: vmap(vmap(pair, (None, 0)), (0, None), 1),
    "three deep": lambda vmap: vmap(jax.vmap(vmap(pair, (0, None))), (1, 0)),
    "around vmap": lambda vmap: vmap(jax.vmap(pair)),
    "in itself, with more": lambda vmap: vmap(lambda a, b: vmap(pair)(a, b).sum(0) * a[0]),
    "in itself, by a closure": lambda vmap: vmap(lambda a, b: vmap(lambda c: pair(c, b))(a)),
    "in itself, through jit": lambda vmap: vmap(jax.jit(vmap(pair))),
}


@pytest.mark.quick("interpret-all pairs", "interpret-in itself, with more")
@pytest.mark.parametrize("name", NESTS)
def test_a_nest_is_one_launch(implementation, name):
    operands = normal((3, 3, 2), (3, 3, 2))
    check(lambda vmap, a, b: NESTS[name](vmap)(a, b), *operands, implementation=implementation)


@pytest.mark.exhaustive
def test_an_inner_batch_may_be_too_long_for_a_thread(kernel_implementation):
    def program(vmap, a, b):
        return vmap(vmap(pair))(a, b)

    check(program, *normal((2, 3000, 2), (2, 3000, 2)), implementation=kernel_implementation)


def test_an_outer_vmap_leaves_unmapped_the_results_that_it_does_not_reach(kernel_implementation):
    def program(vmap, a, b):
        return jax.vmap(vmap(lambda a, b: (a * b, b + 1)), (0, None), (0, None))(a, b)

    check(program, *normal((2, 5), (5,)), implementation=kernel_implementation, kernels=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_the_longest_staged_result(kernel_implementation, beyond):
    size = staging.MOST_BYTES // 4 + beyond
    check_map(lambda x: x[::-1] * 2, *normal((131, size)), implementation=kernel_implementation)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex128])
def test_every_stage_fits_on_every_gpu(dtype):
    dtype, room = np.dtype(dtype), min(x.max_shared_bytes for x in NAMED_DEVICES.values())
    for size in range(1, staging.MOST_BYTES // dtype.itemsize + 1):
        (stage,) = staging.scratch(plan.TEAM_SIZE, [(size, dtype)]).values()
        assert np.prod(stage.shape) * dtype.itemsize <= room
