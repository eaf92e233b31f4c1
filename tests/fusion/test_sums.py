"""A shared operand's gradient, which is summed over the batch, in each way that the plan has."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from pallas_kernels.fusion import plan
from tests.support.fused import check, normal, pulled_back
from tests.support.helpers import assert_same


@pytest.fixture
def plans(monkeypatch):
    """Those chosen from now on."""
    chosen, choose = [], plan.choose
    monkeypatch.setattr(plan, "choose", lambda x: chosen.append(choose(x)) or chosen[-1])
    return chosen


def layer(x, w):
    return jnp.sin(x * w) * w[0]


def gradients(axes, vmap, x, w):
    """`axes` says for each batch axis, outermost first, whether `w` has it."""
    f = vmap(layer, (0, 0 if axes[-1] else None))
    for has in reversed(axes[:-1]):
        f = jax.vmap(f, (0, 0 if has else None))
    return pulled_back(f, x, w)


# The batch, which of its axes `w` has, SUMMING_THREADS, and (lanes, rows, turns, whether staged).
SUMS = {
    "one term": ((1,), [0], None, (1, 1, 1, True)),
    "one thread": ((5,), [0], None, (1, 1, 5, False)),
    "rows of threads": ((31,), [0], None, (1, 4, 8, False)),
    "one warp": ((32,), [0], None, (32, 1, 1, True)),
    "rows of warps": ((161,), [0], None, (32, 6, 1, True)),
    "turns of warps": ((161,), [0], 64, (32, 2, 3, True)),
    "turns of one warp": ((70,), [0], 32, (32, 1, 3, True)),
    "inner sum": ((3, 45), [1, 0], None, (32, 2, 1, True)),
    "inner sum in turns": ((5, 70), [1, 0], 32, (32, 1, 3, True)),
    "short inner sum": ((37, 3), [1, 0], None, (1, 1, 3, False)),
    "outer sum": ((35, 33), [0, 1], None, (1, 5, 7, False)),
    "outer sum of few": ((45, 3), [0, 1], None, (32, 2, 1, False)),
    "both axes": ((7, 9), [0, 0], None, (32, 2, 1, True)),
    "around a kept axis": ((5, 3, 9), [0, 1, 0], None, (32, 2, 1, False)),
    "between kept axes": ((3, 9, 12), [1, 0, 1], None, (1, 2, 5, False)),
    "axes of one": ((1, 40, 1), [0, 0, 1], None, (32, 2, 1, True)),
}


@pytest.mark.quick("interpret-turns of warps", "interpret-outer sum")
@pytest.mark.parametrize("name", SUMS)
def test_each_plan(kernel_implementation, name, plans, monkeypatch):
    batch, axes, threads, expected = SUMS[name]
    monkeypatch.setattr(plan, "SUMMING_THREADS", threads or plan.SUMMING_THREADS)
    operands = normal((*batch, 3), (*np.compress(axes, batch), 3))
    check(functools.partial(gradients, axes), *operands, implementation=kernel_implementation)
    chosen = plans[-1]
    is_staged = any(map(chosen.is_staged, chosen.problem.results))
    assert (chosen.lanes, chosen.rows, chosen.turns, is_staged) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64", "complex128"])
def test_sums_of_each_type(kernel_implementation, dtype, size, x64):
    def program(vmap, x, w):
        return pulled_back(vmap(jnp.multiply, (0, None)), x, w)

    operands = normal((70, size), (size,), dtype=dtype)
    check(program, *operands, implementation=kernel_implementation)


@pytest.mark.exhaustive
def test_16_bit_sums_are_rounded_once(kernel_implementation):
    def program(vmap, x, w):
        return jax.vjp(lambda w: vmap(jnp.multiply, (0, None))(x, w), w)[1](x)

    x = np.ones(3001, jnp.bfloat16)
    (gradient,), _ = check(program, x, np.asarray(x[0]), implementation=kernel_implementation)
    assert_same(gradient, np.asarray(3001, jnp.bfloat16))


@pytest.mark.exhaustive
@pytest.mark.parametrize("shared", [(0, None), (None, 0)], ids=["inner", "outer"])
def test_sums_with_the_batch_last(kernel_implementation, shared):
    def program(vmap, x, w):
        inner = vmap(layer, (-1, None if shared[1] is None else -1), -1)
        return pulled_back(jax.vmap(inner, (0, shared[0])), x, w)

    operands = normal((35, 3, 35), (35, 3) if shared[1] is None else (3, 35))
    check(program, *operands, implementation=kernel_implementation)


@pytest.mark.exhaustive
def test_sums_over_different_axes_take_a_launch_each(implementation):
    def program(vmap, x, y, w):
        f = vmap(lambda x, y, w: jnp.sin(x * y * w), (None, 0, None))
        return pulled_back(vmap(f, (0, None, None)), x, y, w)

    check(program, *normal((5, 2), (7, 2), (2,)), implementation=implementation, kernels=3)


def test_a_sum_that_reads_no_sample(kernel_implementation):
    def program(vmap, x, w):
        return jax.grad(lambda w: vmap(jnp.add, (0, None))(x, w).sum())(w)

    gradient, _ = check(program, *normal((37, 2), (2,)), implementation=kernel_implementation)
    assert_same(gradient, np.float32([37, 37]))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: jax.hessian(lambda w: f(w).sum()), id="hessian"),
        pytest.param(jax.jacrev, id="jacrev"),
        pytest.param(
            lambda f: functools.partial(pulled_back, jax.grad(lambda w: f(w).sum())),
            id="grad of grad",
        ),
    ],
)
def test_derivatives_of_a_sum(implementation, transform):
    def program(vmap, x, w):
        return transform(functools.partial(vmap(layer, (0, None)), x))(w)

    check(program, *normal((33, 2), (2,)), implementation=implementation)


@pytest.mark.exhaustive
def test_a_nan_stays_in_its_own_sum_and_sample(kernel_implementation):
    x, w = normal((3, 45, 3), (3, 3))
    x[1, 44, 2] = np.nan
    program = functools.partial(gradients, [1, 0])
    (of_x, of_w), _ = check(program, x, w, implementation=kernel_implementation)
    assert np.argwhere(np.isnan(of_x).any(2)).tolist() == [[1, 44]]
    assert np.isnan(of_w).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("how", ["auto", "reference"])
def test_the_fallback_makes_no_copy_for_each_sample(how):
    def loss(w, x):
        return jgo.fused_vmap(lambda x: jnp.sin(w @ x), implementation=how)(x).sum()

    for n in 5, 30, 100:  # The second fits a thread until it is differentiated.
        text = jax.jit(jax.grad(loss)).lower(*normal((n, n), (77, n))).as_text()
        assert "dot_general" in text and not re.search(rf"77x{n}x{n}|{n}x{n}x77", text)


@pytest.mark.gpu
def test_a_long_sum_is_accurate_and_has_the_same_bits_on_every_run():
    operands = normal((3_000_001, 3), (3,))

    def program(vmap, x, w):
        return jax.grad(lambda w: jnp.square(vmap(layer, (0, None))(x, w)).sum())(w)

    first, *others = (check(program, *operands, implementation="pallas", kernels=2) for _ in "abc")
    for other in others:
        assert_same(other[0], first[0])
