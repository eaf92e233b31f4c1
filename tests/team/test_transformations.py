"""Users' kernels under jit, vmap, scan, meshes and export."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgpuops as jgo
from jaxgpuops import team
from jaxgpuops.cli.bench.rows import team as teams
from tests.support.helpers import assert_same, launches, much_memory, whole_numbers
from tests.support.meshes import STYLES, on_devices
from tests.support.team_runs import like, run, run_for, thread_index

X = whole_numbers(np.random.default_rng(0), (8, 3, 10))


def scaled_sums(x, scale=1, **how):
    """Each row's running sums, times a value that the body closes over."""

    def body(member, x, out):
        mine = member.load(x, thread_index(member))
        member.store(out, thread_index(member), (member.team_scan(mine) + mine) * scale)

    return team.parallel_for(body, team.TeamPolicy(*x.shape), x, out_shape=x, **how)


def dot(x, y, **how):
    def body(member, x, y):
        return member.load(x, thread_index(member)) * member.load(y, thread_index(member))

    return team.parallel_reduce(body, team.TeamPolicy(*x.shape), x, y, **how)


def test_eager_and_with_jit_disabled(any_implementation):
    assert_same(scaled_sums(X[0], implementation=any_implementation), X[0].cumsum(1))
    with jax.disable_jit():
        assert dot(X[0], X[1], implementation=any_implementation) == (X[0] * X[1]).sum()


def test_an_eager_call_compiles_once_and_sees_a_changed_closure(caplog):
    scaled_sums(X[0], 3)
    with jax.log_compiles():
        scaled_sums(X[1], 3)
    assert "Compiling" not in caplog.text
    assert_same(scaled_sums(X[0], 4), 4 * X[0].cumsum(1))


@pytest.mark.races
def test_vmap_over_inputs_and_over_values_in_the_closure(kernel_implementation):
    def f(x, scales, **how):
        sums = jax.vmap(jax.vmap(functools.partial(scaled_sums, **how), (0, None)), (None, 0))(
            x, scales
        )
        return sums, jax.vmap(functools.partial(dot, **how), (1, None))(x.swapaxes(0, 1), x[0])

    scales = np.float32([2, -1])
    sums, dots = run(f, X, scales, implementation=kernel_implementation)
    assert_same(sums, scales[:, None, None, None] * X.cumsum(2))
    assert_same(dots, (X * X[0]).sum((1, 2)))


def test_nested_vmap_is_one_launch():
    f = jax.vmap(jax.vmap(functools.partial(scaled_sums, implementation="pallas"), 1))
    lowered = (
        jax.jit(f)
        .trace(np.ones((300, 400, 500, 10), np.float32))
        .lower(lowering_platforms=("cuda",))
    )
    assert launches(lowered) == (1, False)


def test_scan_and_a_derivative_of_the_users_own(kernel_implementation):
    sums = jax.custom_vjp(functools.partial(scaled_sums, implementation=kernel_implementation))
    sums.defvjp(lambda x: (sums(x), None), lambda _, dy: (sums(dy[:, ::-1])[:, ::-1],))

    def loss(f, x):
        return lax.scan(lambda x, _: (f(x), None), x, length=2)[0].sum()

    expected = jax.grad(loss, 1)(functools.partial(jnp.cumsum, axis=1), X[0])
    assert_same(jax.jit(jax.grad(functools.partial(loss, sums)))(X[0]), expected)


def test_no_inputs_several_outputs_and_empty_arrays(any_implementation):
    def body(member, ranks, nothing):
        member.store(ranks, member.league_rank, member.league_rank)
        member.store(nothing, member.league_rank, 1, mask=False)

    shapes = {"a": like((np.int64(3),), np.int8), "b": like((2, 0), np.float32)}
    how = {"implementation": any_implementation}
    found = team.parallel_for(body, team.TeamPolicy(3, 1), out_shape=shapes, **how)
    assert_same(found["a"], np.int8([0, 1, 2]))
    assert found["b"].shape == (2, 0)
    assert scaled_sums(X[0, :0], **how).shape == (0, 10)
    assert jax.vmap(functools.partial(scaled_sums, **how))(X[:0]).shape == (0, 3, 10)


def test_the_interpreter_shows_what_nothing_wrote():
    def body(member, x, out):
        member.store(out, 0, member.load(member.scratch["tile"], 0))

    policy = team.TeamPolicy(1, 1, scratch={"tile": team.Scratch((1,), np.float32)})
    assert np.isnan(run_for(body, policy, X, out_shape=X[0], implementation="interpret")).all()


@pytest.mark.quick("interpret-auto", "interpret-explicit", "reference-shard_map")
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("how", ["interpret", "reference"])
def test_a_sharded_vmap_needs_no_collective(style, how):
    def each(x, shared):
        return scaled_sums(x, dot(x, shared, implementation=how), implementation=how)

    result, found = on_devices(style, lambda f: f, jax.vmap(each, (0, None)), X, X[0])
    assert not found
    assert_same(result, (X * X[0]).sum((1, 2), keepdims=True) * X.cumsum(2))


@pytest.mark.parametrize("style", STYLES[:2])
def test_a_sharded_input_is_gathered(style):
    f = functools.partial(scaled_sums, implementation="interpret")
    result, found = on_devices(style, lambda f: f, f, X[:, 0])
    assert found == ["all-gather"]
    assert_same(result, X[:, 0].cumsum(1))


def test_a_shard_map_still_names_an_access_out_of_bounds():
    def f(x):
        return dot(x, x[:, :9], implementation="interpret")[None]

    with pytest.raises(Exception, match=r"y\[19\] is out of bounds"):
        jax.block_until_ready(on_devices("shard_map", lambda f: f, f, X[:, 0]))


@pytest.mark.quick("batch")
@pytest.mark.parametrize("batch", ["8", "batch"])
def test_export_round_trips(batch):
    f = jax.jit(jax.vmap(lambda x, y: scaled_sums(x, dot(x, y)), (0, None)))
    spec = like(jax.export.symbolic_shape(f"{batch}, 3, 10"), np.float32)
    stored = jax.export.export(f, platforms=("cpu", "cuda"))(spec, X[0]).serialize()
    expected = (X * X[0]).sum((1, 2), keepdims=True) * X.cumsum(2)
    assert_same(jax.export.deserialize(stored).call(X, X[0]), expected)


def test_explain():
    steps = jgo.explain(dot, X[0], X[1], device="H100")
    assert [(step.operation, step.kernel) for step in steps] == [("team", "team")] * 2
    assert steps[0].plan == "3 x 10 threads" and "interpreted" not in steps[0].reason
    assert "interpreted" in jgo.explain(dot, X[0], X[1], implementation="reference")[0].reason


def test_the_benchmarks_kernels(x64):
    for row in teams.team_rows(10_007):
        assert row.error(row.ours(*row.operands)) < 1e-5


@pytest.mark.gpu
@much_memory
def test_more_than_2_to_the_31_elements(x64):
    def body(member, x, out):
        i = thread_index(member)
        member.store(out, i, member.load(x, x.size - 1 - i) + 1)

    x = jnp.zeros(2**31 + 1024, np.int8).at[3].set(5)
    out = team.parallel_for(body, team.TeamPolicy(x.size // 1024, 1024), x, out_shape=x)
    assert out[-4] == 6 and out.sum(dtype=np.int64) == x.size + 5
    rows = jax.vmap(teams.copy)(out.reshape(2, -1))
    assert rows[1, -4] == 6 and rows.sum(dtype=np.int64) == x.size + 5
