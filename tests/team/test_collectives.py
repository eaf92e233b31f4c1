"""The member's collectives, ranges and scratch, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxgpuops import team
from tests.support.helpers import assert_same, random, whole_numbers
from tests.support.team_runs import in_each_lane, lane_index, like, run_for, thread_index

pytestmark = pytest.mark.races

TEAMS = 3
# One lane, part of a warp, whole warps, a last warp that is short, and the largest teams.
SHAPES = [(1, 1), (1, 32), (5, 1), (3, 4), (32, 1), (33, 1), (100, 2), (7, 32), (1023, 1), (64, 16)]
shapes = pytest.mark.parametrize(("threads", "lanes"), SHAPES)
some_shapes = pytest.mark.parametrize(("threads", "lanes"), [(1, 2), (37, 1), (24, 8)])


def check(f, expect, x, threads, lanes, implementation):
    """`expect` takes x as (team, thread, lane, ...), and its results broadcast to that."""
    grid = TEAMS, threads, lanes
    results = expect(x.reshape(*grid, *x.shape[1:]))
    expected = [np.broadcast_to(r, grid + r.shape[3:]).reshape(-1, *r.shape[3:]) for r in results]
    found = in_each_lane(
        f, team.TeamPolicy(*grid), x, results=expected, implementation=implementation
    )
    for actual, values in zip(found, expected, strict=True):
        assert_same(actual, values)


def numbers(threads, lanes, *shape, dtype=np.int32):
    rng = np.random.default_rng(threads)
    return rng.integers(-99, 100, (TEAMS * threads * lanes, *shape)).astype(dtype)


def total(x, axis):
    return x.sum(axis, x.dtype, keepdims=True)


@pytest.mark.quick("interpret-1-1", "interpret-1-32", "interpret-3-4", "interpret-100-2")
@shapes
def test_team_collectives_count_each_threads_first_lane(threads, lanes, kernel_implementation):
    def f(member, x):
        return (
            member.team_reduce(x, team.Sum),
            member.team_reduce(x, team.Min),
            member.team_scan(x),
            member.team_broadcast(x, threads - 1),
            member.team_broadcast(x, member.league_rank * 2 - 1),
            member.team_any(x > 90),
            member.team_all(x > -90),
        )

    def expect(x):
        first = x[:, :, :1]
        ranks = (np.arange(TEAMS) * 2 - 1).reshape(-1, 1, 1)
        chosen = np.take_along_axis(first, ranks % threads, 1)
        return (
            total(first, 1),
            first.min(1, keepdims=True),
            first.cumsum(1, x.dtype) - first,
            first[:, -1:],
            np.where((ranks >= 0) & (ranks < threads), chosen, np.int32(-(2**31))),
            (first > 90).any(1, keepdims=True),
            (first > -90).all(1, keepdims=True),
        )

    check(f, expect, numbers(threads, lanes), threads, lanes, kernel_implementation)


@pytest.mark.parametrize(("threads", "lanes"), [(5, 1), (3, 2), (9, 8), (5, 32)])
def test_vector_collectives(threads, lanes, kernel_implementation):
    def f(member, x):
        return (
            member.vector_reduce(x, team.Sum),
            member.vector_reduce(x, team.Max),
            member.shuffle(x, member.vector_rank - 1),
            member.shuffle(x, 0),
            member.vector_any(x > 70),
            member.vector_all(x > -70),
        )

    def expect(x):
        votes = (x > 70).any(2, keepdims=True), (x > -70).all(2, keepdims=True)
        return total(x, 2), x.max(2, keepdims=True), np.roll(x, 1, 2), x[:, :, :1], *votes

    check(f, expect, numbers(threads, lanes), threads, lanes, kernel_implementation)


@pytest.mark.parametrize(
    ("threads", "lanes", "size"), [(1, 1, 9), (2, 1, 9), (45, 1, 3), (45, 4, 20), (1000, 1, 24)]
)
def test_collectives_of_arrays(threads, lanes, size, kernel_implementation):
    """The last has more pairs of threads than the exchange has slots."""

    def f(member, x):
        joins = member.team_reduce(x, team.Sum), member.vector_reduce(x, team.Sum)
        return *joins, member.team_scan(x), member.team_broadcast(x, threads // 2)

    def expect(x):
        first = x[:, :, :1]
        scan = first.cumsum(1, x.dtype) - first
        return total(first, 1), total(x, 2), scan, first[:, [threads // 2]]

    check(f, expect, numbers(threads, lanes, size), threads, lanes, kernel_implementation)


@pytest.mark.quick("interpret-bool", "interpret-int8", "interpret-uint16")
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "bfloat16", "float16", "float64", "complex128"]
)
def test_collectives_of_every_type(dtype, kernel_implementation, x64):
    summed = {"bool": "int32", "int8": "int32", "uint16": "uint32"}.get(dtype, dtype)
    rng, threads, lanes = np.random.default_rng(0), 20, 2
    make = random if dtype in ("bool", "int8", "uint16", "int64") else whole_numbers
    x = make(rng, (TEAMS * threads * lanes,), dtype)
    if dtype == "complex128":
        x = x + 1j * x[::-1]

    def f(member, x):
        copies = member.team_broadcast(x, 17), member.shuffle(x, 1)
        return *copies, member.team_reduce(x, team.Sum), member.team_scan(x)

    def expect(x):
        first = x[:, :, :1].astype(summed)
        return x[:, 17:18, :1], x[:, :, 1:], total(first, 1), first.cumsum(1, summed) - first

    check(f, expect, x, threads, lanes, kernel_implementation)


@pytest.mark.quick("interpret-shuffled-1-2", "interpret-shuffled-24-8", "interpret-in memory-37-1")
@some_shapes
@pytest.mark.parametrize("padding", [0, 9], ids=["shuffled", "in memory"])
def test_all_lanes_agree_on_a_tie_and_it_goes_to_the_first(
    threads, lanes, padding, kernel_implementation
):
    def smaller(a, b):
        return {key: jnp.where(b["value"] < a["value"], b[key], a[key]) for key in a}

    def f(member, x):
        least = team.Reducer(2**31 - 1, smaller, final=lambda best: best["lane"])
        mine = {"value": x, "lane": lane_index(member), "padding": jnp.zeros(padding, np.int32)}
        return member.team_reduce(mine, least), member.vector_reduce(mine, least)

    def expect(x):
        lane = np.arange(x.size, dtype=np.int32).reshape(x.shape)
        in_team = np.take_along_axis(lane[:, :, :1], x[:, :, :1].argmin(1, keepdims=True), 1)
        return in_team, np.take_along_axis(lane, x.argmin(2, keepdims=True), 2)

    check(f, expect, numbers(threads, lanes) % 3, threads, lanes, kernel_implementation)


@pytest.mark.quick("interpret-1-2", "interpret-24-8")
@some_shapes
def test_nested_ranges_of_uneven_lengths(threads, lanes, kernel_implementation):
    """Threads of one warp take different numbers of turns, and join their lanes in each."""
    rng, rows, columns = np.random.default_rng(0), 50, 19
    x, lengths = (
        whole_numbers(rng, (TEAMS, rows, columns)),
        rng.integers(0, columns + 1, rows, np.int32),
    )

    def body(member, x, lengths, row_sums, largest, totals, copies):
        def element(i):
            return member.load(x, member.league_rank * rows * columns + i)

        def row(r):
            add = member.vector_range(
                member.load(lengths, r), lambda c: element(r * columns + c), team.Sum
            )
            member.store(row_sums, member.league_rank * rows + r, add, member.vector_rank == 0)
            return add

        def copy(i):
            member.store(copies, member.league_rank * rows * columns + i, element(i))

        is_first = (member.team_rank == 0) & (member.vector_rank == 0)
        member.store(largest, member.league_rank, member.team_range(rows, row, team.Max), is_first)
        everything = member.team_vector_range(rows * columns, element, team.Sum)
        member.store(totals, member.league_rank, everything, is_first)
        member.team_vector_range(rows * columns, copy)

    sums = np.where(np.arange(columns) < lengths[:, None], x, 0).sum(2)
    expected = sums, sums.max(1), x.sum((1, 2)), x
    policy = team.TeamPolicy(TEAMS, threads, lanes)
    found = run_for(
        body, policy, x, lengths, out_shape=expected, implementation=kernel_implementation
    )
    for actual, values in zip(found, expected, strict=True):
        assert_same(actual, values)


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize(("threads", "lanes"), [(70, 1), (10, 4)])
def test_scratch_for_teams_and_threads_in_a_league_larger_than_the_grid(
    threads, lanes, level, kernel_implementation
):
    scratch = {
        "shared": team.Scratch((threads, 6), np.float32, level),
        "own": team.Scratch((6,), np.float32, level, per="thread"),
    }
    policy = team.TeamPolicy(11, threads, lanes, scratch, teams_in_flight=3)
    x = random(np.random.default_rng(0), (11, threads, 6), np.float32)

    def body(member, x, out):
        shared, own, start = (
            member.scratch["shared"],
            member.scratch["own"],
            thread_index(member) * 6,
        )
        member.vector_range(6, lambda i: member.store(own, i, member.load(x, start + i)))
        member.vector_barrier()
        backwards = member.load(own, 5 - np.arange(6))
        member.store(
            shared, member.team_rank * 6 + jnp.arange(6), backwards, member.vector_rank == 0
        )
        member.barrier()
        theirs = (threads - 1 - member.team_rank) * 6
        member.vector_range(
            6, lambda i: member.store(out, start + i, member.load(shared, theirs + i))
        )

    found = run_for(body, policy, x, out_shape=x, implementation=kernel_implementation)
    assert_same(found, x[:, ::-1, ::-1])


def test_the_largest_team_with_all_the_shared_memory_still_has_collectives(kernel_implementation):
    scratch = {"own": team.Scratch((113,), np.float32, per="thread")}
    threads = team.TeamPolicy(2, scratch=scratch).team_size_max()

    def body(member, x, out):
        member.store(member.scratch["own"], 112, member.load(x, thread_index(member)))
        mine = member.load(member.scratch["own"], 112)
        member.store(out, thread_index(member), member.team_reduce(mine, team.Sum) - mine)

    x, policy = (
        whole_numbers(np.random.default_rng(0), (2, threads)),
        team.TeamPolicy(2, threads, 1, scratch),
    )
    found = run_for(
        body, policy, x, out_shape=like(x.shape, x.dtype), implementation=kernel_implementation
    )
    assert_same(found, total(x, 1) - x)
