"""A traced table that a body closes over stays in memory, and a lane loads what it indexes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxgpuops import team
from tests.support.helpers import whole_numbers
from tests.support.team_runs import run

pytestmark = pytest.mark.usefixtures("as_users_have_it")

COUNT = 16


def modes(table, i):
    pair = jnp.stack([i, i // 2])
    return (
        table[i, i],
        table[i, :3],
        table.at[pair, 2].get(mode="fill", fill_value=7),
        table.at[1, pair].get(mode="clip"),
        lax.dynamic_slice(table, (i, i), (2, 3)),
        jnp.take(table, pair),
    )


def views(table, i):
    return (
        table.T[i, 5],
        table[3:, ::-2][i, i // 2],
        table.T.reshape(-1, 2)[::3].T[1, i],
        table[5:7, 8:10].T,
        table[np.array([4, 200]), np.array([1, 2])],
        table[2, 3][None][i],
        jax.vmap(lambda row: row[i])(table[:3]),
        jnp.broadcast_to(table[1], (300, 70))[i, 2:4],
        table[:0].sum() + table[i, :0].sum(),
    )


def control(table, i):
    def turn(state):
        return state[0] + 1, state[1] + table[state[0], i]

    return (
        jax.jit(lambda t: t[i, 1])(table),
        lax.scan(lambda total, row: (total + row[i], None), table[0, 0], table)[0],
        lax.scan(lambda total, x: (total + x, total), table[0, 0], table[:3, 1], unroll=True),
        lax.while_loop(lambda state: state[0] < i % 5, turn, (i * 0, table[1, 1])),
        lax.cond(i > 3, lambda t: t[i, 0], lambda t: t.T[i, 0], table),
    )


@pytest.mark.quick("interpret-views-int32-float32")
@pytest.mark.parametrize(
    ("f", "index_type", "dtype"),
    [
        *((modes, t, "float32") for t in ("int8", "uint8", "int32", "uint32", "int64", "uint64")),
        (modes, "int32", "complex64"),
        (views, "int32", "float32"),
        (views, "uint64", "int8"),
        (control, "int32", "float32"),
    ],
)
def test_indexing_means_what_it_does_outside(f, index_type, dtype, kernel_implementation):
    table, limits = whole_numbers(np.random.default_rng(0), (90, 70), dtype), np.iinfo(index_type)
    indices = np.array([0, 1, 2, 3, 30, 68, 69, 70, 88, 89, 90, 127, -1, -70, 0, 0]).astype(
        index_type
    )
    indices[-2:] = limits.min, limits.max
    expected = jax.tree.leaves(jax.jit(jax.vmap(f, (None, 0)))(table, indices))

    def launch(table, indices, implementation):
        def body(member, *refs):
            results = jax.tree.leaves(f(table, indices[member.team_rank]))
            for ref, x in zip(refs, results, strict=True):
                member.store(ref, member.team_rank * x.size + np.arange(x.size), x.ravel())

        policy = team.TeamPolicy(1, COUNT)
        return team.parallel_for(body, policy, out_shape=expected, implementation=implementation)

    found = run(launch, table, indices, implementation=kernel_implementation)
    for place, (actual, values) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_array_equal(actual, values, str(place))
