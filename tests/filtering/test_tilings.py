"""Both filter kernels must be right under any tiling, not only those that the planner prefers."""

import dataclasses
import math

import jax
import numpy as np
import pytest

from pallas_kernels import team
from pallas_kernels.filtering.direct import global_memory, tiled
from pallas_kernels.filtering.direct.plan import plan
from pallas_kernels.filtering.direct.tiling import Tiling
from pallas_kernels.filtering.problem import VOID, Window, describe
from tests.support import filter_oracle
from tests.support.helpers import assert_same, whole_numbers


def random_tiling(rng, problem, in_pieces):
    rank = len(problem.axes)
    run_axis = int(rng.integers(rank))
    chunk = int(rng.integers(1, min(5, problem.axes[run_axis].taps) + 1))
    counts, spare = [1] * (2 * rank), 128
    for place in rng.permutation(2 * rank)[: rng.integers(1, 2 * rank + 1)]:
        counts[place] = int(rng.integers(1, min(spare, 6) + 1))
        spare //= counts[place]
    piece = [axis.taps for axis in problem.axes]
    if in_pieces:
        piece = [
            min(n, int(rng.integers(1, 4)) * (chunk if a == run_axis else 1))
            for a, n in enumerate(piece)
        ]
    threads = tuple(counts[:rank]), tuple(counts[rank:])
    run, padding, splits = (int(rng.integers(1, n)) for n in (7, 4, 4 if in_pieces else 2))
    return Tiling(problem, 128, run_axis, run, chunk, *threads, tuple(piece), padding - 1, splits)


@pytest.mark.quick("interpret-tiled-0", "interpret-global-7")
@pytest.mark.races
@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("kernel", [tiled, global_memory], ids=["tiled", "global"])
def test_random_tilings(kernel, seed, target, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(team, "index_type", lambda *_: np.dtype(np.int64))
    rng = np.random.default_rng(seed)
    rank, boundary = 1 + seed % 3, [VOID, "reflect", VOID, "constant"][seed % 4]
    x, taps = (
        whole_numbers(rng, rng.integers(3, 14, rank)),
        whole_numbers(rng, rng.integers(2, 12, rank)),
    )
    problem = describe(x, taps, [Window(n - 1, n - 1, boundary) for n in taps.shape], x.dtype)
    tiling = random_tiling(rng, problem, in_pieces=kernel is global_memory)
    result = jax.jit(lambda x, taps: kernel.correlate(tiling, target, x, taps, 0))(x, taps)
    assert_same(
        result,
        filter_oracle.correlate(x, taps, boundary="constant" if boundary == VOID else boundary),
    )


def test_split_sums_are_added_by_a_kernel_and_not_in_xlas_order(target):
    rng = np.random.default_rng(0)
    x, taps = whole_numbers(rng, 40), whole_numbers(rng, 30)
    problem = describe(x, taps, [Window(0, 0)], x.dtype)
    tiling = Tiling(problem, 128, 0, 3, 2, (4,), (1,), (4,), splits=3)
    f = jax.jit(lambda x, taps: global_memory.correlate(tiling, target, x, taps, 0))
    assert "add_up" in f.lower(x, taps).as_text(debug_info=True)
    assert_same(f(x, taps), np.correlate(x, taps))


@pytest.mark.parametrize("seed", range(25))
def test_every_plan_can_launch_and_keeps_its_partial_sums_small(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 6)
    taps, outputs = (
        np.exp(rng.uniform(0, 20 / rank, rank) * rng.integers(2, size=rank)).astype(int)
        for _ in range(2)
    )
    dtype = np.dtype(rng.choice(["int8", "float32", "float64", "complex128"]))
    data, filter = (
        jax.ShapeDtypeStruct(shape.tolist(), dtype) for shape in (taps + outputs - 1, taps)
    )
    problem = describe(data, filter, [Window(0, 0)] * rank, dtype)
    device = team.named_device(["H100", "L4"][seed % 2])
    tiling = plan(problem, device).tiling
    tiling.policy.resolved(device)
    assert tiling.working_threads <= tiling.team_size
    partial_bytes = tiling.splits * math.prod(problem.result_shape) * problem.sum_type.itemsize
    assert tiling.splits == 1 or partial_bytes < problem.total_bytes


def test_neighbouring_batch_axes_merge():
    data, filter = (
        jax.ShapeDtypeStruct(shape, np.float32) for shape in ((2, 1, 3, 9), (1, 1, 1, 4))
    )
    problem = describe(data, filter, [None, None, None, Window(0, 0)], np.float32)
    assert [dataclasses.astuple(axis)[:3] for axis in problem.axes] == [(6, 1, 6), (9, 4, 6)]
