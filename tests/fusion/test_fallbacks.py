"""What no thread can run is left to `jax.vmap`, and the reason names the user's line."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgpuops as jgo
from tests.support.fused import assert_rounded, check, normal, pulled_back
from tests.support.helpers import assert_same


def spectrum(x):
    y = x * 2
    return jnp.fft.fft(y).real  # Here.


def spectrum_in_a_loop(x):
    def step(_, y):
        return jnp.fft.fft(y).real  # Here.

    return lax.fori_loop(0, 2, step, x)


def many_values(x):
    y = jnp.resize(x, (70, 70))
    z = jnp.sin(y[:, :, None] * y[None])  # Here.
    return z.sum((0, 1))


def many_registers(x):
    y = jnp.sin(x.sum() * np.arange(900, dtype=np.float32) / 900)
    return lax.fori_loop(0, 99, lambda _, y: y * y[0] / 9, y) + y  # Here.


def many_instructions(x):
    for _ in range(40):
        x = jnp.sin(jnp.sin(jnp.sin(jnp.sin(x))))  # Here.
    return x


def many_products(x):
    y = jnp.resize(x, (64, 64))
    return (y @ y).sum(0)  # Here.


def printing(x):
    jax.debug.print("{}", x.argmax())  # Here.
    return x * 2


def calling_back(x):
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(np.sin, like, x, vmap_method="expand_dims")  # Here.


FUNCTIONS = {
    spectrum: "can't run `fft`",
    spectrum_in_a_loop: "can't run `fft`",
    many_values: r"computes \d+ values",
    many_products: r"computes \d+ values",
    many_registers: r"holds about \d+ words",
    many_instructions: r"takes about \d+ instructions",
    printing: "has a side effect",
    calling_back: "can't run `pure_callback`",
}


def marked_line(f):
    lines, first = inspect.getsourcelines(f)
    return first + next(i for i, line in enumerate(lines) if line.endswith("# Here.\n"))


def reason_for(f, *operands):
    (step,) = jgo.explain(f, *operands, device="H100")
    assert (step.operation, step.kernel) == ("fused_vmap", "reference")
    return step.reason


@pytest.mark.parametrize("f", FUNCTIONS, ids=lambda f: f.__name__)
def test_the_reason_names_the_function_and_the_line(f):
    (x,) = normal((5, 4))
    reason = reason_for(jgo.fused_vmap(f), x)
    assert re.match(rf"{f.__name__} {FUNCTIONS[f]}.*test_fallbacks\.py:{marked_line(f)}:", reason)
    for how in "pallas", "interpret":
        with pytest.raises(ValueError, match=re.escape(reason)):
            jgo.fused_vmap(f, implementation=how)(x)


@pytest.mark.quick("spectrum", "printing")
@pytest.mark.parametrize("f", FUNCTIONS, ids=lambda f: f.__name__)
def test_auto_gives_what_vmap_does(f):
    (x,) = normal((5, 4))
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.vmap(f))(x)
    assert_same(jax.jit(jgo.fused_vmap(f))(x), expected)
    assert_rounded(jgo.fused_vmap(f)(x), expected)


def test_a_fallback_is_differentiated_and_nested():
    def program(vmap, x, w):
        f = vmap(vmap(lambda x, w: (spectrum(x * w), w * 2), (0, None)), (1, None), (2, None))
        return f(x, w), pulled_back(f, x, w)

    _, steps = check(program, *normal((2, 3, 4), (4,)), implementation="auto")
    assert not steps


def test_two_functions_with_one_body_are_each_given_their_own_line():
    def first(x):
        return jnp.fft.fft(x)  # Here.

    def second(x):
        return jnp.fft.fft(x)  # Here.

    second.__name__ = "first"
    for f in first, second:
        assert f".py:{marked_line(f)}:" in reason_for(jgo.fused_vmap(f), *normal((5, 4)))


def test_a_print_happens_once_for_each_sample(capsys):
    for _ in range(2):
        jgo.fused_vmap(printing)(jnp.eye(3))
        jax.effects_barrier()
        assert sorted(capsys.readouterr().out.split()) == ["0", "1", "2"]


@pytest.mark.quick("keys", "a key in a closure")
@pytest.mark.parametrize("kind", ["keys", "raw keys", "a shared key", "a key in a closure"])
def test_random_keys(kind):
    key, (x,) = jax.random.key(0), normal((5, 2))

    def sampled(key, x):
        key = jax.random.fold_in(key, x.argmax())
        return jax.random.bits(key, (2,), np.uint32), key

    f, in_axes, keys = {
        "keys": (sampled, 0, jax.random.split(key, 5)),
        "raw keys": (sampled, 0, jax.random.key_data(jax.random.split(key, 5))),
        "a shared key": (sampled, (None, 0), key),
        "a key in a closure": (jax.jit(lambda _, x: sampled(key, x)), 0, x),
    }[kind]
    fused = jgo.fused_vmap(f, in_axes, implementation="interpret")
    for results in fused(keys, x), jax.jit(fused)(keys, x):
        for result, expected in zip(results, jax.vmap(f, in_axes)(keys, x), strict=True):
            assert result.dtype == expected.dtype and (result == expected).all()


def test_keys_that_are_only_taken_or_returned():
    seeds = np.arange(5, dtype=np.int32)
    keys = jax.vmap(jax.random.key)(seeds)
    for f, operands in (
        (lambda key, seed: seed + 1, (keys, seeds)),
        (lambda seed: (jax.random.key(seed), seed + 1), (seeds,)),
    ):
        fused = jgo.fused_vmap(f, implementation="interpret")
        assert_same(jax.tree.leaves(jax.jit(fused)(*operands))[-1], seeds + 1)


def test_keys_of_another_generator():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 5)
    assert "key<rbg>" in reason_for(jgo.fused_vmap(jax.random.uniform), keys)


@pytest.mark.parametrize(
    "collective",
    [functools.partial(lax.psum, axis_name="outer"), lambda x: x * lax.axis_index("outer")],
    ids=["psum", "axis_index"],
)
def test_a_collective_over_an_outer_axis(collective):
    def program(vmap, x):
        return jax.vmap(vmap(collective), axis_name="outer")(x)

    x = np.arange(15, dtype=np.int32).reshape(3, 5)
    check(program, x, implementation="auto")
    assert "collective" in reason_for(functools.partial(program, jgo.fused_vmap), x)


def test_a_function_may_read_a_shared_array_in_python():
    def f(x, count):
        return x[: int(count + 1)]

    (x,), count = normal((5, 4)), jnp.int32(1)
    assert_same(jgo.fused_vmap(f, (0, None))(x, count), x[:, :2])


def test_a_result_of_weak_type_still_has_its_reason():
    def signs(x):
        return jnp.where(spectrum(x) > 0, 1.0, -1.0)

    (x,) = normal((5, 4))
    assert "fft" in reason_for(jgo.fused_vmap(signs), x)
    assert jax.eval_shape(jgo.fused_vmap(signs), x).weak_type


def test_a_derivative_that_no_thread_can_run():
    @jax.custom_vjp
    def filtered(x):
        return x * 2

    filtered.defvjp(lambda x: (x * 2, None), lambda _, g: (spectrum(g),))

    def program(vmap, x):
        return pulled_back(vmap(filtered), x)

    (x,) = normal((5, 4))
    check(program, x, implementation="auto")
    reason = reason_for(functools.partial(program, jgo.fused_vmap), x)
    assert reason.startswith("the derivative of filtered can't run `fft`")
    with pytest.raises(ValueError, match=re.escape(reason)):
        program(functools.partial(jgo.fused_vmap, implementation="interpret"), x)


def test_an_unmapped_result_of_a_loop():
    def program(vmap, x):
        def f(x):
            return lax.while_loop(lambda c: c[1] < 3, lambda c: (c[0] * 2, c[1] + 1), (x, 0))

        return vmap(f, 0, (0, None))(x)

    (x,) = normal((3,))
    check(program, x, implementation="auto")
    steps = jgo.explain(functools.partial(program, jgo.fused_vmap), x, device="H100")
    # From JAX 0.12, the counter can be told from the rest of the loop.
    assert steps[0].kernel == "fused" or "out_axes=None" in steps[0].reason


def test_an_eager_function_may_compute_a_mask_or_a_shape():
    (x,) = normal((5, 3))
    for f in lambda x: x[jnp.arange(3) > 0], lambda x: x.reshape(jnp.prod(jnp.array(x.shape))):
        assert_same(jgo.fused_vmap(f)(x), jax.vmap(f)(x))
    with pytest.raises(TypeError, match="cannot reshape"):
        jgo.fused_vmap(lambda x: x.reshape(2))(x)


def test_the_reason_for_a_long_inner_map_is_in_the_users_terms():
    def pairwise(a, b):
        return jgo.fused_vmap(lambda x: jgo.fused_vmap(lambda y: jnp.exp(x @ y))(b).sum())(a)

    steps = jgo.explain(pairwise, *normal((8, 3), (5000, 3)), device="H100")
    (reason,) = (step.reason for step in steps if "may hold" in (step.reason or ""))
    assert "`fused_vmap`" in reason and "loop over its parts" in reason
