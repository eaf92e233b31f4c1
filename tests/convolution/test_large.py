"""Layers of sizes that only a GPU can take, and for which the planner picks other tilings."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.conv_checks import all_passes, check_exactly, depthwise, operands_of
from tests.support.conv_oracle import Layer, random_layer
from tests.support.helpers import assert_same, launches, much_memory, random, whole_numbers

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(32))
def test_random_geometry_over_many_tiles(seed):
    rng = np.random.default_rng([seed, 3])
    layer = random_layer(rng)
    longest = {1: 3000, 2: 60, 3: 14}[len(layer.sizes)]
    layer = dataclasses.replace(
        layer,
        batch=int(rng.integers(1, 10)),
        groups=int(rng.choice([1, 5, 16, 34, 48])),
        sizes=tuple(n + int(rng.integers(longest // 3, longest)) for n in layer.sizes),
    )
    check_exactly(layer, "pallas", ["float32", "complex64", "float32", "float16"][seed % 4])


@pytest.mark.parametrize(
    "layer",
    [
        depthwise(16, 96, (56, 56), (7, 7)),
        depthwise(15, 143, (55, 57), (3, 3)),
        depthwise(4, 64, (32, 32), (31, 31)),
        depthwise(8, 128, (64, 64), (3, 3), dilation=4),
        dataclasses.replace(depthwise(4, 512, (4096,), (4,)), padding=((3, 0),)),
        dataclasses.replace(depthwise(16, 32, (56, 56), (3, 3)), inputs=4, outputs=4),
        dataclasses.replace(depthwise(4, 1, (28, 28), (3, 3)), inputs=64, outputs=96),
    ],
    ids=["7x7", "odd", "31x31", "dilated", "causal", "groups", "dense"],
)
def test_real_layers_in_bfloat16(layer):
    check_exactly(layer, "pallas", jnp.bfloat16)


def test_a_footprint_past_shared_memory():
    layer = Layer(1, 2, 1, 1, (70_030,), (71,), (1,), (1000,), ((0, 0),), (1,))
    x, w = np.ones(layer.x_shape, np.float32), np.ones(layer.w_shape, np.float32)
    assert "exceeds" in jgo.explain(jgo.conv, x, w, **layer.options)[0].reason
    check_exactly(layer, "pallas")


@pytest.mark.parametrize("taps", [3, 13])
def test_the_same_bits_on_every_run(taps):
    layer = depthwise(32, 64, (40, 40), (taps, taps))
    operands = operands_of(layer, random, np.random.default_rng(0), np.float32)
    results = []
    for _ in range(2):  # Each is compiled afresh.
        f = jax.jit(lambda *arrays: all_passes(*arrays, **layer.options))
        results += [f(*operands) for _ in range(2)]
    for again in results[1:]:
        jax.tree.map(assert_same, again, results[0])


def test_a_hundred_thousand_layers_take_one_launch():
    rng = np.random.default_rng(0)
    x, w = whole_numbers(rng, (100_000, 1, 7, 3)), whole_numbers(rng, (100_000, 3, 2, 1))
    f = jax.jit(jax.vmap(jgo.conv))
    assert launches(f.lower(x, w)) == (1, False)
    first, second = w.transpose(2, 0, 3, 1)[:, :, None]
    assert_same(f(x, w), x[:, :, :-1] * first + x[:, :, 1:] * second)


@much_memory
@pytest.mark.parametrize("taps", [3, 13], ids=["rolling", "direct"])
def test_past_2_to_the_31_elements(taps):
    """With 64-bit types off. Only the last image is more than zeros."""
    layer = depthwise(1, 32, (32, 32), (taps, taps))
    x, w, _, y = operands_of(layer, whole_numbers, np.random.default_rng(0), np.float16)
    conv = functools.partial(jgo.conv, padding="SAME", implementation="pallas")

    def at_the_end(image):
        return jnp.pad(image, [(2**31 // image.size + 2, 0), (0, 0), (0, 0), (0, 0)])

    result = jax.jit(lambda x: conv(at_the_end(x), w)[-1:])(x)
    assert_same(result, layer.forward(x, w).astype(np.float16))
    gradient = jax.jit(lambda x, y: jax.vjp(lambda w: conv(at_the_end(x), w), w)[1](at_the_end(y)))
    assert_same(gradient(x, y)[0], layer.weight_gradient(x, y).astype(np.float16))
