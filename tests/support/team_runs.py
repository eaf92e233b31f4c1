"""Runs a user's team kernel, and proves which code ran."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops import team
from pallas_kernels.team import present_device
from tests.support import helpers
from tests.support.offline import CAN_COMPILE, compile_for_gpu

LANES = 48  # Of `in_kernel`.


def like(shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype)


def run(f, *inputs, implementation):
    """With no GPU to run it on, what is interpreted is also compiled for one."""
    if implementation == "interpret" and CAN_COMPILE and not present_device():
        on_gpu = functools.partial(f, implementation="pallas")
        compiled = compile_for_gpu(on_gpu, *((x.shape, x.dtype) for x in inputs), keep_unused=True)
        assert "mosaic_gpu" in compiled.as_text()
    return helpers.run(f, *inputs, implementation=implementation)


def run_for(body, policy, *inputs, out_shape, implementation):
    f = functools.partial(team.parallel_for, body, policy, out_shape=out_shape)
    return run(f, *inputs, implementation=implementation)


def run_reduce(body, policy, *inputs, reducer=team.Sum, implementation):
    f = functools.partial(team.parallel_reduce, body, policy, reducer=reducer)
    return run(f, *inputs, implementation=implementation)


def thread_index(member):
    return member.league_rank * member.team_size + member.team_rank


def lane_index(member):
    return thread_index(member) * member.vector_length + member.vector_rank


def row_places(ref, row):
    """Of a whole row of a ref, in the row's own shape."""
    size = ref.size // ref.shape[0]
    return row * size + np.arange(size, dtype=np.int32).reshape(ref.shape[1:])


def in_each_lane(f, policy, *inputs, results, implementation):
    """f(member, *a row of each input) in each lane. It returns a row of each of the `results`."""

    def body(member, *refs):
        index = lane_index(member)
        rows = [member.load(ref, row_places(ref, index)) for ref in refs[: len(inputs)]]
        for ref, value in zip(refs[len(inputs) :], jax.tree.leaves(f(member, *rows)), strict=True):
            member.store(ref, row_places(ref, index), value)

    return run_for(body, policy, *inputs, out_shape=results, implementation=implementation)


def in_kernel(f, *inputs, implementation):
    """f of each row, in a lane of its own."""
    results, policy = jax.eval_shape(jax.vmap(f), *inputs), team.TeamPolicy(2, LANES // 2)
    return in_each_lane(
        lambda _, *rows: f(*rows), policy, *inputs, results=results, implementation=implementation
    )


def assert_as_outside(f, *inputs, implementation):
    found = in_kernel(f, *inputs, implementation=implementation)
    expected = jax.jit(jax.vmap(f))(*jax.device_put(inputs, jax.devices("cpu")[0]))
    for (path, actual), values in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert actual.dtype == values.dtype
        exact = np.float64 if actual.dtype == jnp.bfloat16 else actual.dtype
        np.testing.assert_array_equal(
            actual.astype(exact), np.asarray(values).astype(exact), str(path)
        )
