"""What "auto" fuses, by its estimates of a thread's load and of both routes' times."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgpuops as jgo
from jaxgpuops.cli.bench.rows import fusion
from jaxgpuops.fusion import fit
from jaxgpuops.fusion.sample import Layout, SampleFunction

LONG = 2**20


def steps(f, batch, *shapes):
    operands = [jax.ShapeDtypeStruct((batch, *shape), "float32") for shape in shapes]
    return jgo.explain(f, *operands, device="H200")


def demand_of(f, *shapes):
    jaxpr = jax.make_jaxpr(f)(*(jnp.zeros(shape) for shape in shapes))
    function = SampleFunction("f", jaxpr, (Layout(),) * len(shapes), (Layout(),))
    return fit.compile_for_thread(function).demand


def relax(x):
    return lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x) + 1, x)


@pytest.mark.parametrize("batch", [1, 1000, LONG])
@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (fusion.stress, [(3, 3)]),
        (fusion.kalman_update, [(6,), (6, 6), (3, 6), (3,)]),
        (jgo.logmh, [(2, 2)]),
        (relax, [()]),
    ],
)
def test_linear_algebra_and_loops_are_fused_on_any_batch(f, shapes, batch):
    assert [step.kernel for step in steps(jgo.fused_vmap(f), batch, *shapes)] == ["fused"]


@pytest.mark.parametrize(
    ("f", "shapes"),
    [(jnp.tanh, [(3,)]), (jax.nn.softmax, [(32,)]), (jnp.matmul, [(20, 20), (20,)])],
)
def test_what_xla_fuses_itself_is_left_to_it_with_its_gradient(f, shapes):
    found = steps(jax.grad(lambda *xs: jnp.sin(jgo.fused_vmap(f)(*xs)).sum()), LONG, *shapes)
    assert found and {step.kernel for step in found} == {"reference"}


def test_a_product_is_fused_only_on_a_batch_that_fills_the_gpu():
    product = jgo.fused_vmap(jnp.matmul)
    (short,), (long,) = (steps(product, batch, (10, 10), (10, 10)) for batch in (64, LONG))
    assert (short.kernel, long.kernel) == ("reference", "fused")
    assert "faster on 64 samples of matmul" in short.reason


def test_the_estimate_counts_only_the_work_that_is_needed():
    whole = demand_of(lambda a: a @ a, (8, 8))
    assert 8**3 <= whole.instructions <= 3 * 8**3 and 64 <= whole.registers <= 3 * 64
    assert demand_of(lambda a: (a @ a)[0, 0], (8, 8)).instructions < 50
    assert demand_of(lambda a: a @ a + a @ a, (8, 8)).instructions == whole.instructions + 64


def test_the_estimate_keeps_what_a_loop_reads_in_registers():
    def repeat(a, x):
        return lax.while_loop(lambda x: x.sum() < 1, lambda x: a @ x, x)

    needs = demand_of(repeat, (12, 12), (12,))
    assert needs.registers >= 12 * 13 and needs.executed > 4 * needs.instructions


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x + 1)[x.astype("int32")],
        lambda x: x[:30].at[x[:300].astype("int32")].add(1),
        lambda x: x[:900].reshape(30, 30) @ x[100:].reshape(30, 30) @ x[:900].reshape(30, 30),
    ],
    ids=["gather", "scatter", "products"],
)
def test_a_hopeless_function_is_given_up_before_it_is_translated_whole(f):
    (step,) = steps(jgo.fused_vmap(f), LONG, (1000,))
    assert "more arithmetic than one thread can take" in step.reason and __file__ in step.reason
