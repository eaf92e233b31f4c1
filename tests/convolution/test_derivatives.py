"""Derivatives of any order, and vmap, against loops in NumPy."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.conv_checks import all_passes, expected_passes, operands_of
from tests.support.conv_oracle import Layer, widen
from tests.support.helpers import assert_same, launches, run, whole_numbers

LAYER = Layer(2, 2, 2, 3, (7,), (3,), (2,), (2,), ((3, 1),), (1,))


def operands(seed, layer=LAYER):
    return operands_of(layer, whole_numbers, np.random.default_rng(seed), np.float32)


def assert_all_same(results, expected):
    for result, values in zip(results, expected, strict=True):
        assert_same(result, np.float32(values))


def test_jvp(implementation):
    (x, w, bias, _), (dx, dw, dbias, _) = operands(0), operands(1)

    def tangent(*arrays, **how):
        f = functools.partial(jgo.conv, **LAYER.options, **how)
        return jax.jvp(f, arrays[:3], arrays[3:])[1]

    result = run(tangent, x, w, bias, dx, dw, dbias, implementation=implementation)
    assert_same(result, np.float32(LAYER.forward(dx, w) + LAYER.forward(x, dw) + dbias))


@pytest.mark.quick("reference-reflect", "interpret-constant")
@pytest.mark.parametrize("boundary", ["constant", "reflect"])
def test_the_gradient_of_both_gradients(boundary, implementation):
    layer = dataclasses.replace(LAYER, boundary=boundary)
    (x, w, bias, y), (u, v, _, _) = operands(0), operands(1)

    def second(x, w, y, **how):
        def gradients(x, w, y):
            return all_passes(x, w, bias, y, **layer.options, **how)[1:3]

        return jax.vjp(gradients, x, w, y)[1]((u, v))

    expected = (
        layer.data_gradient(y, v),
        layer.weight_gradient(u, y),
        layer.forward(u, w) + layer.forward(x, v),
    )
    assert_all_same(run(second, x, w, y, implementation=implementation), expected)


def test_every_pass_of_a_third_derivative_has_a_kernel():
    x, w, _, _ = operands(0)

    def third(x, w):
        def loss(arrays):
            return jnp.sin(jgo.conv(*arrays, **LAYER.options, implementation="pallas")).sum()

        def squared_gradient(f):
            return lambda arrays: sum((g * g).sum() for g in jax.grad(f)(arrays))

        return jax.grad(squared_gradient(squared_gradient(loss)))((x, w))

    steps = jgo.explain(third, x, w, device="H100")
    assert {s.operation for s in steps} == {"conv", "conv_transpose", "conv_weight_gradient"}
    assert "reference" not in {step.kernel for step in steps}


def test_the_gradients_of_conv_transpose(implementation):
    x, w, _, y = operands(0)
    options = {**LAYER.options, "groups": LAYER.groups, "output_shape": LAYER.sizes}
    del options["boundary"]

    def gradients(y, w, bias, **how):
        return jax.vjp(functools.partial(jgo.conv_transpose, **options, **how), y, w, bias)[1](x)

    expected = LAYER.forward(x, w), LAYER.weight_gradient(x, y), x.sum((0, 1))
    assert_all_same(run(gradients, y, w, x[0, 0], implementation=implementation), expected)


@pytest.mark.quick(
    "reference-float32-complex64",
    "reference-complex64-float32",
    "reference-bfloat16-float32",
    "interpret-bfloat16-float32",
)
@pytest.mark.parametrize(
    "types",
    [("float32", "complex64"), ("complex64", "float32"), ("bfloat16", "float32")],
    ids="-".join,
)
def test_each_gradient_has_its_operands_type(types, implementation):
    def make(seed, place, dtype):
        real, imaginary = operands(seed)[place], operands(seed + 1)[place]
        return (real + 1j * imaginary if dtype == "complex64" else real).astype(dtype)

    wide = "complex64" if "complex64" in types else "float32"
    arrays = [make(0, place, dtype) for place, dtype in enumerate((*types, "float32", wide))]
    results = run(all_passes, *arrays, **LAYER.options, implementation=implementation)
    expected = expected_passes(LAYER, *arrays)
    for result, values, like in zip(results, expected, (arrays[3], *arrays[:3]), strict=True):
        assert_same(result, (values if like.dtype.kind == "c" else values.real).astype(like.dtype))


def test_float_weights_on_integer_data(implementation):
    x, w, _, y = operands(0)

    def gradient(x, w, **how):
        return jax.vjp(lambda w: jgo.conv(x, w, **LAYER.options, **how), w)[1](y)[0]

    result = run(gradient, x.astype(np.int8), w, implementation=implementation)
    assert_same(result, np.float32(LAYER.weight_gradient(x, y)))


MAPPED = [axes for axes in itertools.product([0, None], repeat=3) if 0 in axes]


def members(in_axes, count=3):
    """The operands of each member of a vmap, and of the whole. The cotangent is always mapped."""
    each = [
        [operands(seed if axis == 0 else 0)[i] for i, axis in enumerate((*in_axes, 0))]
        for seed in range(count)
    ]
    columns = zip(zip(*each, strict=True), (*in_axes, 0), strict=True)
    return each, [np.stack(column) if axis == 0 else column[0] for column, axis in columns]


@pytest.mark.quick(
    "reference-(0, None, 0)",
    "reference-(0, None, None)",
    "reference-(None, 0, 0)",
    "interpret-(None, None, 0)",
)
@pytest.mark.parametrize("in_axes", MAPPED, ids=str)
def test_the_gradient_of_a_vmap(in_axes, implementation):
    def passes(*arrays, **how):
        f = jax.vmap(functools.partial(jgo.conv, **LAYER.options, **how), in_axes)
        y, transpose = jax.vjp(f, *arrays[:3])
        return y, *transpose(arrays[3])

    each, whole = members(in_axes)
    stacked = map(np.stack, zip(*(expected_passes(LAYER, *one) for one in each), strict=True))
    expected = [
        a if axis == 0 else a.sum(0) for a, axis in zip(stacked, (0, *in_axes), strict=True)
    ]
    assert_all_same(run(passes, *whole, implementation=implementation), expected)


@pytest.mark.quick(
    "interpret-(None, 0, 0)", "reference-(0, None, None)", "reference-(None, None, None)"
)
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, 0), (None, None, None)], ids=str)
def test_a_vmap_of_gradients(in_axes, implementation):
    def passes(*arrays, **how):
        f = functools.partial(all_passes, **LAYER.options, **how)
        return jax.vmap(f, (*in_axes, 0))(*arrays)

    each, whole = members(in_axes)
    expected = zip(*(expected_passes(LAYER, *one) for one in each), strict=True)
    assert_all_same(run(passes, *whole, implementation=implementation), expected)


def test_nested_vmaps_of_data_and_weights_are_one_launch(implementation):
    def table(xs, ws, **how):
        f = functools.partial(jgo.conv, **LAYER.options, **how)
        return jax.vmap(jax.vmap(f, (None, 1)), (0, None))(xs, ws)

    xs, ws, _, _ = members((0, 0, 0))[1]
    expected = [[LAYER.forward(x, widen(w)) for w in ws] for x in xs]
    ws = ws.swapaxes(0, 1)
    assert_same(run(table, xs, ws, implementation=implementation), np.float32(expected))
    traced = jax.jit(functools.partial(table, implementation="pallas")).trace(xs, ws)
    assert launches(traced.lower(lowering_platforms=("cuda",))) == (1, False)
