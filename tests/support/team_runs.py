"""Runs a user's team kernel, and proves which code ran."""

import functools

import jax
import numpy as np

from jaxgpuops import team
from pallas_kernels.team import present_device
from tests.support import helpers
from tests.support.offline import CAN_COMPILE, compile_for_gpu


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
