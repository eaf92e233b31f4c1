"""A user's own rules mean what they do under `jax.vmap`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgpuops as jgo
from tests.support.fused import check, normal, pulled_back

SHARED = 0, None


@jax.custom_vjp
def clip(x):
    return x


clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


def scaled(a, b):
    return clip(a) * b


def looped(a, b):
    return lax.fori_loop(0, 2, lambda _, c: c + scaled(a, b), 0 * a * b)


def check_fallback(program, words, *operands):
    check(program, *operands, implementation="auto")
    steps = jgo.explain(functools.partial(program, jgo.fused_vmap), *operands, device="H100")
    (reason,) = {step.reason for step in steps if words in (step.reason or "")}
    with pytest.raises(ValueError, match=re.escape(reason)):
        program(functools.partial(jgo.fused_vmap, implementation="interpret"), *operands)


MAPS = {
    "checkpoint": lambda vmap: vmap(jax.checkpoint(scaled), (None, 0)),
    "loop": lambda vmap: vmap(looped, (None, 0)),
    "nested": lambda vmap: vmap(vmap(scaled, SHARED), (None, 0)),
    "in vmap": lambda vmap: jax.vmap(vmap(scaled, SHARED), (None, 0)),
    "inner call": lambda vmap: vmap(lambda a, b: vmap(clip)(a) * b, (None, 0)),
}


@pytest.mark.parametrize("kind", MAPS)
def test_the_rule_of_a_shared_value_gets_the_sum(kind):
    def program(vmap, a, b):
        return jax.grad(lambda a: MAPS[kind](vmap)(a, b).sum())(a)

    check_fallback(program, "custom_vjp of a shared value", *normal((3,)), np.ones(5, "float32"))


def test_the_rule_of_a_shared_value_gets_the_sum_over_devices():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")

    def gradient(vmap):
        specs = {"in_specs": (jax.P(), jax.P("i")), "out_specs": jax.P("i")}
        f = jax.shard_map(MAPS["checkpoint"](vmap), mesh=mesh, **specs)
        return jax.jit(jax.grad(lambda a, b: f(a, b).sum()))(1.0, jnp.ones(4))

    assert gradient(jgo.fused_vmap) == gradient(jax.vmap)


def test_the_rule_of_a_sample_is_summed_afterwards(any_implementation):
    def program(vmap, x, w):
        return pulled_back(vmap(lambda x, w: clip(x * w), SHARED), x, w)

    check(program, *normal((5,), ()), implementation=any_implementation)


def spike(x, b):
    step = jax.custom_jvp(lambda x: (x > 0).astype(x.dtype))
    step.defjvp(lambda p, t: (step(p[0]), t[0] / (1 + b * b * abs(p[0])) ** 2))
    return step(x)


def damped(x, b):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (g * b,))
    return same(x)


@pytest.mark.parametrize("f", [spike, damped])
def test_a_rule_closes_over_a_shared_tracer(f):
    def program(vmap, x, b):
        return pulled_back(lambda x: vmap(f, SHARED)(x, b), x)

    check(program, *normal((4,), ()), implementation="interpret")


@pytest.mark.parametrize("f", [spike, damped])
def test_a_rule_closes_over_a_value_of_an_outer_vmap(f):
    def program(vmap, x, b):
        return jax.vmap(lambda b: pulled_back(lambda x: vmap(f, SHARED)(x, b), x))(b)

    check(program, *normal((4,), (3,)), implementation="auto")


def test_a_rule_closes_over_its_sample():
    def program(vmap, x, b):
        return jax.jvp(lambda x: vmap(spike)(x, b), (x,), (x,))

    check_fallback(program, "pass that value as an argument", *normal((4,), (4,)))


def test_a_constant_residual_is_a_jax_array():
    times = jax.custom_vjp(lambda x, w: x * w)
    times.defvjp(lambda x, w: (x * w, w), lambda w, g: (g * w.at[0].set(5), None))

    def program(vmap, x):
        return pulled_back(vmap(lambda x: times(x, jnp.array([2, 3], x.dtype))), x)

    check(program, *normal((4, 2)), implementation="interpret")


def test_a_custom_vmap_rule():
    f = jax.custom_batching.custom_vmap(lambda x: x)
    f.def_vmap(lambda size, mapped, x: (x - x.mean(), True))
    check_fallback(lambda vmap, x: vmap(lambda x: f(x) * 2)(x), "custom_vmap", *normal((4,)))
