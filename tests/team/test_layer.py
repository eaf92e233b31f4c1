"""The team layer as our own kernels use it, with small kernels of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import team
from tests.support.helpers import assert_same, random

THREADS = 256
INTERPRETED = team.Target(team.ASSUMED_DEVICE, interpret=True)


def launch(body, target, x, teams=1, **scratch):
    policy, outputs = (
        team.TeamPolicy(teams, THREADS, scratch=scratch),
        {"out": jax.ShapeDtypeStruct(x.shape, x.dtype)},
    )
    with team.kernel_settings():
        call = jax.jit(
            lambda x: team.launch(
                body, policy, target, name="test", inputs={"x": x}, outputs=outputs
            )
        )
        return np.asarray(call(x)[0])


@pytest.mark.races
@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "int64", "complex64"])
def test_wide_accesses_and_a_barrier_reverse_each_teams_vectors(target, dtype):
    width = team.ACCESS_BYTES // np.dtype(dtype).itemsize
    x, wide = (
        random(np.random.default_rng(0), (3, THREADS, width), dtype),
        {"offsets": range(width), "width": width},
    )

    def body(member, x, out):
        index = (member.league_rank * THREADS + member.team_rank) * width
        member.store(
            member.scratch["tile"], member.team_rank * width, member.load(x, index, **wide), **wide
        )
        member.barrier()
        member.store(
            out,
            index,
            member.load(member.scratch["tile"], (THREADS - 1 - member.team_rank) * width, **wide),
            **wide,
        )

    assert_same(launch(body, target, x, 3, tile=team.Scratch((THREADS, width), dtype)), x[:, ::-1])


def test_each_thread_leaves_a_loop_and_takes_a_branch_by_itself(target):
    def body(member, x, out):
        n = member.load(x, member.team_rank)
        total = member.loop(0, n, 1, lambda i, total: total + i, jnp.int32(0))
        member.store(out, member.team_rank, member.when(n > 100, jnp.negative, total))

    n = np.arange(THREADS, dtype=np.int32)
    assert_same(
        launch(body, target, n), np.where(n > 100, -1, 1).astype(np.int32) * (n * (n - 1) // 2)
    )


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_halves_widen_on_loading_and_round_on_storing(target, dtype, width):
    def body(member, x, out):
        index, how = 4 * member.team_rank, {"offsets": range(4), "width": width}
        wide = member.load_as(np.dtype(np.float32), x, index, **how)
        member.store_converted(out, index, wide * np.float32(1.1), **how)

    x = random(np.random.default_rng(0), (THREADS, 4), dtype)
    x[0] = np.inf, -np.inf, 0, 60_000
    with np.errstate(over="ignore"):
        assert_same(launch(body, target, x), (x.astype(np.float32) * np.float32(1.1)).astype(dtype))


def test_a_loop_may_start_from_a_constant_vector(target):
    def body(member, x, out):
        index, pair = 2 * member.team_rank, {"offsets": range(2)}
        mine = member.load(x, index, **pair)
        factors = member.concatenate(mine, member.constants([3], np.dtype(np.int32)))

        def add(_, sums):
            return member.add_products(sums, factors, mine, np.array([[0, 2, 1], [1, 0, 1]]))

        sums = member.loop(0, member.team_rank, 1, add, jnp.zeros_like(mine))
        member.store(out, index, sums, **pair)

    x = np.arange(2 * THREADS, dtype=np.int32).reshape(THREADS, 2)
    products = np.stack([3 * x[:, 1], x[:, 0] * x[:, 1]], 1)
    assert_same(launch(body, target, x), np.arange(THREADS, dtype=np.int32)[:, None] * products)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_shuffle_and_a_vote(target, dtype):
    def body(member, x, out):
        index = member.league_rank * THREADS + member.team_rank
        mine = member.load(x, index)
        theirs = member.shuffle_xor(mine, 4)
        member.store(out, index, jnp.where(member.team_any(mine > 10), -theirs, theirs))

    x = random(np.random.default_rng(0), (2, THREADS), dtype)
    x[1, 200] = 11
    swapped = x[:, np.arange(THREADS) ^ 4]
    assert_same(launch(body, target, x, 2), np.stack([swapped[0], -swapped[1]]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "power", "ulps"), [("rsqrt", -0.5, 2), ("reciprocal", -1, 1)])
def test_roots_and_reciprocals_over_the_whole_range(target, dtype, name, power, ulps):
    def body(member, x, out):
        member.store(out, member.team_rank, getattr(member, name)(member.load(x, member.team_rank)))

    tiny = np.finfo(dtype).tiny
    x = np.geomspace(tiny, 1 / tiny, THREADS).astype(dtype)
    exact = (x.astype(np.longdouble) ** power).astype(dtype)
    np.testing.assert_array_max_ulp(launch(body, target, x), exact, ulps)


def test_a_masked_load_is_zero_and_may_be_out_of_bounds(target):
    def body(member, x, out):
        member.store(
            out, member.team_rank, member.load(x, member.team_rank - 5, member.team_rank >= 5)
        )

    x = np.arange(1, THREADS + 1, dtype=np.float32)
    assert_same(launch(body, target, x), np.pad(x, (5, 0))[:THREADS])


def test_the_interpreter_poisons_outputs_and_every_teams_scratch():
    def body(member, x, out):
        tile, rank = member.scratch["tile"], member.team_rank
        member.store(tile, rank, member.load(x, rank), member.league_rank == 0)
        member.store(out, member.league_rank * THREADS + rank, member.load(tile, rank))

    out = launch(
        body,
        INTERPRETED,
        np.ones((3, THREADS), np.float32),
        2,
        tile=team.Scratch((THREADS,), np.float32),
    )
    assert (out[0] == 1).all() and np.isnan(out[1:]).all()


def shifted_copy(shift):
    return lambda member, x, out: member.store(
        out, member.team_rank, member.load(x, member.team_rank + shift)
    )


def misaligned(member, x, out):
    member.load(x, 2, offsets=range(4), width=4)


@pytest.mark.parametrize(
    ("body", "index", "fault"),
    [
        (shifted_copy(1), THREADS, "out of bounds"),
        (shifted_copy(-1), -1, "out of bounds"),
        (misaligned, 5, "misaligned"),
    ],
)
def test_the_interpreter_reports_a_bad_access(body, index, fault):
    with pytest.raises(Exception, match=rf"x\[{index}\] is {fault}"):
        launch(body, INTERPRETED, np.ones(THREADS, np.float32))


def test_an_unreported_fault_poisons_the_result(unchecked_interpreter):
    assert np.isnan(launch(shifted_copy(1), INTERPRETED, np.ones(THREADS, np.float32))).all()


@pytest.mark.gpu
def test_a_team_can_have_all_the_shared_memory_that_the_device_claims():
    device = team.present_device()
    count = device.max_shared_bytes // 4

    def body(member, x, out):
        index = count - 1 - member.team_rank
        member.store(member.scratch["all"], index, member.load(x, member.team_rank))
        member.store(out, member.team_rank, member.load(member.scratch["all"], index))

    x = np.arange(THREADS, dtype=np.float32)
    assert_same(launch(body, team.Target(device), x, all=team.Scratch((count,), np.float32)), x)
