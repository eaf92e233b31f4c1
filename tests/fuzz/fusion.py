"""`fused_vmap` of a random function, whose answer is `jax.vmap` of it in float64."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from tests.fuzz import expressions
from tests.fuzz.problem import Operand, Problem, epsilon

LENGTHS = 1, 2, 3, 5, 9, 31, 32, 33, 70, 129, 200
MOST_STEPS = {0: 10, 1: 6, 2: 3}  # By the derivative's order, so that each fits in a thread.
ROUNDINGS = 64  # Of a value, whose steps each add a few, and multiply the earlier by at most two.


def _draw_axis(context, rank):
    axis = context.pick(0, 0, rank, int(context.rng.integers(rank + 1)))
    return axis - (rank + 1) * context.chance(0.3)


def _batched(shape, axis, length):
    if axis is None:
        return shape
    axis %= len(shape) + 1
    return *shape[:axis], length, *shape[axis:]


def _numbers(context, name, shape, dtype):
    def draw():
        real, imaginary = context.rng.uniform(-0.7, 0.7, (2, *shape))
        return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real, dtype)

    return Operand(name, draw, draw if context.order else None)


def draw(context):
    rng, length = context.rng, context.pick(*LENGTHS)
    real = context.dtype("float32", "float64")
    kinds = real, real, np.result_type(real, np.complex64) if context.chance(0.4) else real
    shapes = [context.pick(*expressions.SHAPES) for _ in range(context.size(1, 3))]
    in_axes = [
        _draw_axis(context, len(shape)) if i == 0 or context.chance(0.5) else None
        for i, shape in enumerate(shapes)
    ]
    operands = [
        _numbers(context, f"x{i}", _batched(shape, axis, length), context.pick(*kinds))
        for i, (shape, axis) in enumerate(zip(shapes, in_axes, strict=True))
    ]
    steps = expressions.draw_steps(context, len(shapes), context.size(2, MOST_STEPS[context.order]))
    rows = context.pick(9, 40, 3000) if any("table" in step.name for step in steps) else 1
    in_axes += [context.pick(0, 0, None), None]
    count = _batched((), in_axes[-2], length)
    operands += [
        Operand("number", lambda: np.asarray(rng.integers(-2, 8, count), np.int32)),
        _numbers(context, "table", (rows, 2), real),
    ]
    others = rng.integers(len(shapes) + len(steps), size=context.pick(0, 1, 2)).tolist()

    def f(*arguments):
        *xs, number, table = arguments
        values = expressions.evaluate(steps, expressions.Given(xs[0], number, table), xs)
        # The first result needs a sample, or there might be nothing to launch.
        return values[-1] + jnp.sin(xs[0]).mean(), *(values[i] for i in others)

    samples = [operand.draw() for operand in operands]
    results = jax.eval_shape(jax.vmap(f, in_axes), *samples)
    out_axes = tuple(_draw_axis(context, y.ndim - 1) for y in results)
    described = [f"{step.name}{step.sources}" for step in steps]
    return Problem(
        "fused_vmap",
        {"steps": described, "also": others, "in_axes": in_axes, "out_axes": out_axes},
        operands,
        lambda *arrays, **how: jgo.fused_vmap(f, in_axes, out_axes, **how)(*arrays),
        jax.vmap(f, in_axes, out_axes),
        [y.dtype for y in results],
        tolerance=ROUNDINGS * epsilon(real) * 4**context.order,
        answer_is_jax=True,
    )
