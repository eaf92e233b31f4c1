"""The steps that the compiler leaves out, and those that it must not."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels.team.compiler import folding
from pallas_kernels.team.compiler.translate import Translator


def work(f, shape=(4,)):
    """How many scalar operations of each kind f has, and how many loops and branches."""
    closed = jax.make_jaxpr(f)(jax.ShapeDtypeStruct(shape, np.float32))
    counts = collections.Counter()
    for step in Translator("f", {}).body(closed.jaxpr, closed.consts).walk():
        if step.kind == "compute":
            counts[step.detail] += step.outputs[0].size
        elif step.blocks:
            counts[step.kind] += 1
    return counts


def with_idle_state(x):
    return lax.while_loop(lambda s: s[0] < 9, lambda s: (s[0] * 2, jnp.sin(s[1])), (x[0], x))[0]


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: jnp.tril(jnp.diag(x * 1)) / 1 - 0.0, {}),
        (lambda x: x[np.array([3, 0])].at[1].set(x[2]), {}),
        (lambda x: jnp.sin(x) + jnp.sin(x[::-1])[::-1] * 1, {"sin": 8, "add": 4}),
        (lambda x: jnp.sin(x) + jnp.sin(x), {"sin": 4, "add": 4}),
        (lambda x: jnp.exp(jnp.full(9, x[0])), {"exp": 1}),
        (lambda x: (x * 0, x + 0.0), {"mul": 4, "add": 4}),  # NaN, and a negative zero, change.
        (lambda x: (lax.lgamma(x), x)[1], {}),
        (lambda x: lax.cond(jnp.arange(3).sum() > 0, jnp.negative, lax.lgamma, x), {"neg": 4}),
        (with_idle_state, {"loop": 1, "lt": 1, "mul": 1}),
        (lambda x: lax.fori_loop(1, 4, lambda i, x: x.at[i].add(x[i - 1]), x), {"add": 3}),
        (lambda x: lax.scan(lambda c, v: (c * v, c), x[0], x), {"mul": 4}),
        (lambda x: lax.fori_loop(0, 70, lambda _, v: v * v, x, unroll=True), {"mul": 280}),
    ],
)
def test_the_work_that_remains(f, expected):
    assert work(f) == expected


def test_a_loop_that_indexes_nothing_stays_a_loop():
    assert work(lambda x: lax.fori_loop(0, 8, lambda _, v: jnp.sin(v), x))["sin"] == 4


@pytest.mark.parametrize("dtype", ["int8", "uint32"])
@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "min",
        "shift_left",
        "shift_right_logical",
        "shift_right_arithmetic",
    ],
)
def test_folded_integers_are_laxs(name, dtype):
    a, b = np.array([[-128, -7, 0, 7, 127], [3, 2, 1, 7, 5]]).astype(dtype)
    np.testing.assert_array_equal(folding.evaluate(name, a.dtype, a, b), getattr(lax, name)(a, b))
