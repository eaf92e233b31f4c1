"""The benchmark's rows for users' own kernels, written with the public `team` alone."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops import team
from jaxgpuops.cli.bench.rows.row import Row, normal, relative_error

THREADS = 256


def _policy(x: jax.Array, each: int) -> team.TeamPolicy:
    return team.TeamPolicy(-(-x.size // (THREADS * each)), THREADS)


def _places(member: team.Member, each: int) -> jax.Array:
    """Several for each thread, so that their loads overlap. A warp's are consecutive."""
    steps = member.league_rank * each + jnp.arange(each, dtype=member.league_rank.dtype)
    return steps * member.team_size + member.team_rank


def copy(x: jax.Array, each: int = 4) -> jax.Array:
    def body(member: team.Member, x: team.Ref, out: team.Ref) -> None:
        i = _places(member, each)
        member.store(out, i, member.load(x, i, i < x.size), i < x.size)

    return team.parallel_for(body, _policy(x, each), x, out_shape=x)


def total(x: jax.Array, each: int = 8) -> jax.Array:
    def body(member: team.Member, x: team.Ref) -> jax.Array:
        i = _places(member, each)
        return member.load(x, i, i < x.size).sum()

    return team.parallel_reduce(body, _policy(x, each), x, reducer=team.Sum)


def team_rows(size: int = 2**28) -> Iterator[Row]:
    x = normal((size,), "float32")
    yield Row(
        f"parallel_for copy {size} float32",
        copy,
        [x],
        lambda result: float((result != x).any()),
        bytes_moved=2 * x.nbytes,
        exact=True,
    )
    yield Row(
        f"parallel_reduce sum {size} float32",
        total,
        [x],
        lambda result: relative_error(result, x.sum(dtype=np.float64)),
        bytes_moved=x.nbytes,
    )
