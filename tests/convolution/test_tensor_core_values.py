"""Dense layers on the tensor cores, through the public functions, against float64 in NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.conv_checks import (
    DILATED,
    all_passes,
    check_output_padding,
    expected_passes,
    operands_of,
)
from tests.support.conv_oracle import widen
from tests.support.dense_cases import REAL_LAYERS, dense_layer, on_hopper, square
from tests.support.helpers import assert_same, much_memory, random, run, whole_numbers

pytestmark = [pytest.mark.gpu, on_hopper]

# Only a 16-bit result is rounded. TF32 rounds both factors to 11 bits.
TOLERANCES = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-11}


def on_tensor_cores(f, *operands, **options):
    steps = jgo.explain(f, *operands, **options, implementation="pallas")
    assert {step.kernel for step in steps} == {"implicit_gemm"}
    return run(f, *operands, **options, implementation="pallas")


def relative_error(result, expected):
    return np.linalg.norm(widen(result) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(60))
def test_random_geometry(seed):
    rng, dtype = np.random.default_rng([seed, 5]), [*TOLERANCES][seed % 3]
    layer = dense_layer(rng)
    longest = {1: 2000, 2: 50, 3: 12}[len(layer.sizes)]
    sizes = tuple(size + int(rng.integers(4, longest)) for size in layer.sizes)
    layer = dataclasses.replace(layer, sizes=sizes)
    operands = operands_of(layer, random, rng, dtype)
    results = on_tensor_cores(all_passes, *operands, **layer.options)
    for result, expected in zip(results, expected_passes(layer, *operands), strict=True):
        assert result.dtype == dtype
        assert relative_error(result, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("name", REAL_LAYERS)
def test_real_layers_are_exact_on_whole_numbers(name):
    layer, dtype = REAL_LAYERS[name]
    operands = operands_of(layer, whole_numbers, np.random.default_rng(0), dtype)
    results = on_tensor_cores(all_passes, *operands, **layer.options)
    for result, expected in zip(results, expected_passes(layer, *operands), strict=True):
        assert_same(result, expected.astype(dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sums_are_float32(dtype):
    layer = square(4, 20, 200, 72, 3)
    x, w, _, _ = operands_of(layer, random, np.random.default_rng(0), dtype)
    bias = random(np.random.default_rng(1), 72, "float32")
    result = on_tensor_cores(jgo.conv, x, w, bias, **layer.options)
    assert relative_error(result, layer.forward(x, w) + bias) < 2**-17


@pytest.mark.parametrize("implementation", ["auto", "pallas"])
def test_no_tf32_at_the_highest_precision(implementation):
    x = np.full((4, 16, 16, 64), 1 + 2**-12, np.float32)
    w = np.zeros((64, 3, 3, 64), np.float32)
    w[:, 1, 1] = np.eye(64)
    conv = functools.partial(jgo.conv, x, w, padding="SAME", implementation=implementation)
    assert_same(conv(precision="highest"), x)
    assert_same(conv(), np.ones_like(x))


@pytest.mark.parametrize("seed", range(8))
def test_conv_transpose_with_a_bias(seed):
    rng, dtype = np.random.default_rng([seed, 6]), [*TOLERANCES][seed % 3]
    layer = dense_layer(rng)
    layer = dataclasses.replace(layer, sizes=tuple(size + 9 for size in layer.sizes))
    _, w, _, y = operands_of(layer, whole_numbers, rng, dtype)
    bias = whole_numbers(rng, layer.inputs, dtype)
    options = {**layer.options, "output_shape": layer.sizes}
    del options["boundary"]
    result = on_tensor_cores(jgo.conv_transpose, y, w, bias, **options)
    assert_same(result, (layer.data_gradient(y, w) + widen(bias)).astype(dtype))


@pytest.mark.parametrize("layer", DILATED, ids=["1d", "2d", "3d"])
def test_output_padding_under_a_dilation(layer):
    check_output_padding(
        dataclasses.replace(layer, groups=1, inputs=24, outputs=40), on_tensor_cores
    )


def test_vmap_over_the_data():
    layer = square(6, 12, 24, 40, 3)
    operands = operands_of(layer, whole_numbers, np.random.default_rng(0), "bfloat16")

    def passes(x, w, bias, y, **options):
        conv = jax.vmap(functools.partial(jgo.conv, **options), (0, None, None))
        result, transpose = jax.vjp(conv, x.reshape(2, 3, *x.shape[1:]), w, bias)
        return result, *transpose(y.reshape(result.shape))

    results = on_tensor_cores(passes, *operands, **layer.options)
    for result, expected in zip(results, expected_passes(layer, *operands), strict=True):
        assert_same(result.reshape(expected.shape), expected.astype("bfloat16"))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "layer",
    [square(3, 20, 40, 72, 3), square(3, 21, 3, 64, 5, stride=2), square(3, 20, 72, 3, 3)],
    ids=["plain", "folded", "folded gradient"],
)
def test_a_nan_reaches_only_the_windows_that_hold_it(layer, bad):
    x, w, bias, y = operands_of(layer, whole_numbers, np.random.default_rng(0), "bfloat16")
    x[1, 3, 9, 0] = x[1, 9, 0, 0] = x[0, -1, -1, 0] = y[2, 2, 5, 0] = bad
    results = on_tensor_cores(all_passes, x, w, bias, y, **layer.options)
    with np.errstate(invalid="ignore"):
        expected = [a.astype("bfloat16") for a in expected_passes(layer, x, w, bias, y)]
    for result, values in zip(results[:2], expected, strict=False):
        assert_same(widen(result), widen(values))
    assert_same(results[2][1:, ..., 1:], expected[2][1:, ..., 1:])


def test_the_same_bits_on_every_run():
    layer = square(64, 28, 128, 128, 3)
    operands = operands_of(layer, random, np.random.default_rng(0), "bfloat16")
    assert "split" in str(jgo.explain(all_passes, *operands, **layer.options))
    first, *others = (on_tensor_cores(all_passes, *operands, **layer.options) for _ in range(3))
    for again in others:
        jax.tree.map(assert_same, again[:3], first[:3])


@much_memory
def test_past_2_to_the_31_elements():
    """With 64-bit types off. Only the last image is more than zeros."""
    layer = square(1, 32, 64, 64, 3)
    x, w, bias, y = operands_of(layer, whole_numbers, np.random.default_rng(0), np.float16)

    def passes(x, w, bias, y, **options):
        x, y = (jnp.pad(a, [(2**31 // a.size + 2, 0), *[(0, 0)] * 3]) for a in (x, y))
        result, dx, dw, _ = all_passes(x, w, bias, y, **options)
        return result[-1:], dx[-1:], dw

    results = on_tensor_cores(passes, x, w, bias, y, **layer.options)
    for result, expected in zip(results, expected_passes(layer, x, w, bias, y), strict=False):
        assert_same(result, expected.astype(np.float16))
