"""`BlockedLayout`, `to_blocked`, `from_blocked` and `zero_pad`."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.blocked_layouts import offsets, random_layout
from tests.support.helpers import assert_same, launches, random, run

DTYPES = [
    "int8",
    "float32",
    "bfloat16",
    "complex64",
    "float8_e5m2",
    "uint64",
    "bool",
    "float16",
    "complex128",
    "float64",
    "int16",
    "float8_e4m3fn",
]


def random_bits(rng, shape, dtype):
    """With a NaN of a random payload in a tenth of the floats."""
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.7
    bits = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    bits[rng.random(shape) < 0.1, -2:] |= 0x7D if dtype.itemsize == 1 else 0xF1
    bits[rng.random(shape) < 0.05] = [0] * (dtype.itemsize - 1) + [0x80]  # Negative zero.
    return bits.view(dtype)[..., 0]


def bytes_of(x):
    return np.ascontiguousarray(x).view(np.uint8)


def zero_padded(y, layout):
    expected, live = np.zeros(y.size, y.dtype), offsets(layout)
    expected[live] = y.ravel()[live]
    return expected.reshape(y.shape)


def check_zero_pad(layout, dtype, implementation):
    y = random_bits(np.random.default_rng(0), layout.physical_shape, dtype)
    result = run(jgo.zero_pad, y, layout=layout, implementation=implementation)
    assert result.dtype == y.dtype
    assert_same(bytes_of(result), bytes_of(zero_padded(y, layout)))


@pytest.mark.parametrize(
    ("tag", "generic", "shape", "padded", "physical"),
    [
        ("nChw16c", "aBcd16b", (2, 17, 5, 5), (2, 32, 5, 5), (2, 2, 5, 5, 16)),
        ("nhwc", "acdb", (2, 3, 4, 5), (2, 3, 4, 5), (2, 4, 5, 3)),
        ("OIhw4i16o4i", "ABcd4b16a4b", (17, 33, 3, 2), (32, 48, 3, 2), (2, 3, 3, 2, 4, 16, 4)),
        (
            "gOIhw16i16o",
            "aBCde16c16b",
            (2, 5, 20, 1, 3),
            (2, 16, 32, 1, 3),
            (2, 1, 2, 1, 3, 16, 16),
        ),
        ("IO4i8o8i4o", "BA4b8a8b4a", (33, 70), (64, 96), (3, 2, 4, 8, 8, 4)),
        ("dhwiO3o", "cdebA3a", (4, 2, 3, 1, 5), (6, 2, 3, 1, 5), (3, 1, 5, 2, 2, 3)),
    ],
)
def test_named_tags(tag, generic, shape, padded, physical):
    layout = jgo.BlockedLayout(tag, list(shape))
    assert (layout.shape, layout.padded_shape, layout.physical_shape) == (shape, padded, physical)
    assert {layout} == {jgo.BlockedLayout(tag, np.array(shape))}
    x = 1 + np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    y = np.asarray(jgo.to_blocked(x, layout))
    assert_same(y.ravel()[offsets(jgo.BlockedLayout(generic, shape))], x)
    assert np.count_nonzero(y) == x.size


# As oneDNN's dnnl_types.h defines them.
VECTOR_AND_RECURRENT = {
    "x": "a",
    "tn": "ab",
    "nt": "ba",
    "tnc": "abc",
    "ntc": "bac",
    "ldnc": "abcd",
    "ldigo": "abcde",
    "ldgoi": "abdec",
    "ldio": "abcd",
    "ldoi": "abdc",
    "ldgo": "abcd",
    "ldOi32o": "abDc32d",
    "ldOI32o4i": "abDC32d4c",
    "ldIo32i": "abCd32c",
    "ldgOi32o": "abdEc32e",
    "ldgOI64o2i": "abdEC64e2c",
    "ldgIo16i": "abdCe16c",
    "ldgIO32i2o": "abdCE32c2e",
}


@pytest.mark.parametrize(("tag", "generic"), VECTOR_AND_RECURRENT.items())
def test_the_tags_of_vectors_and_recurrent_networks(tag, generic):
    shape = (2, 3, 35, 4, 67)[: len(re.match(r"\D+", tag)[0])]
    x = 1 + np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    y = np.asarray(jgo.to_blocked(x, jgo.BlockedLayout(tag, shape)))
    assert_same(y.ravel()[offsets(jgo.BlockedLayout(generic, shape))], x)
    assert np.count_nonzero(y) == x.size


@pytest.mark.parametrize("seed", range(2 * len(DTYPES)))
def test_conversions_keep_every_bit(seed, x64):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    y = random_bits(rng, layout.physical_shape, DTYPES[seed % len(DTYPES)])
    x = jgo.from_blocked(y, layout)
    assert_same(bytes_of(x), bytes_of(y.ravel()[offsets(layout)]))
    assert_same(bytes_of(jgo.to_blocked(x, layout)), bytes_of(zero_padded(y, layout)))


@pytest.mark.quick("reference-1", "reference-6", "reference-17", "interpret-13")
@pytest.mark.races
@pytest.mark.parametrize("seed", range(2 * len(DTYPES)))
def test_zero_pad_on_random_layouts(seed, implementation, x64):
    layout = random_layout(np.random.default_rng([seed, 1]))
    check_zero_pad(layout, DTYPES[seed % len(DTYPES)], implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5 * len(DTYPES)))
def test_zero_pad_over_many_teams(seed, x64):
    layout = random_layout(np.random.default_rng([seed, 2]), largest=45)
    check_zero_pad(layout, DTYPES[seed % len(DTYPES)], "pallas")


def planned(layout, dtype):
    y = jax.ShapeDtypeStruct(layout.physical_shape, dtype)
    return jgo.explain(jgo.zero_pad, y, layout, implementation="pallas", device="H100")[0]


@pytest.mark.parametrize(
    ("tag", "shape", "dtype", "kernel"),
    [
        ("aBcd16b", (3, 24, 20, 21), "float32", "rows"),
        ("ABcd16b16a", (32, 19, 3, 3), "bfloat16", "rows"),
        ("aBcd32b", (3, 3, 20, 21), "int8", "dense"),
        ("aBcd16b", (3, 3, 20, 21), "float32", "dense"),
        ("aBcd16b", (3, 26, 20, 21), "float32", "general"),
        ("aBcd3b", (2, 4, 8, 8), "float8_e5m2", "dense"),
        ("aBcd3b", (2, 4, 21, 21), "int8", "general"),
    ],
)
def test_each_route(tag, shape, dtype, kernel, kernel_implementation):
    layout = jgo.BlockedLayout(tag, shape)
    assert planned(layout, dtype).kernel == kernel
    check_zero_pad(layout, dtype, kernel_implementation)


def test_the_launch_does_not_grow_with_blocks_that_hold_no_padding():
    layouts = [jgo.BlockedLayout("nChw16c", (8, c, 56, 56)) for c in (3, 16003)]
    few, many = (planned(layout, "float32").plan for layout in layouts)
    assert few == many


def test_no_padding_launches_nothing(kernel_implementation):
    layout = jgo.BlockedLayout("nChw8c", (2, 16, 3, 3))
    f = functools.partial(jgo.zero_pad, layout=layout, implementation=kernel_implementation)
    y = np.ones(layout.physical_shape, np.float32)
    assert launches(jax.jit(f).lower(y)) == (0, False)
    assert_same(f(y), y)


def test_an_elementwise_function_dirties_the_padding(any_implementation):
    layout = jgo.BlockedLayout("OIhw4i16o4i", (17, 5, 3, 3))
    x = random(np.random.default_rng(0), layout.shape, "float32")
    dirty = jnp.exp(jgo.to_blocked(x, layout))
    before = np.array(dirty)
    result = jgo.zero_pad(dirty, layout, implementation=any_implementation)
    np.testing.assert_allclose(result, jgo.to_blocked(jnp.exp(x), layout), rtol=1e-6)
    assert_same(dirty, before)  # The caller still holds it.


def test_vmap_over_an_inner_axis_equals_a_loop(implementation):
    layout = jgo.BlockedLayout("AB4b3a", (4, 5))
    ys = random(np.random.default_rng(0), (2, 2, 7, 4, 3), "int16")

    def mapped(ys, **how):
        return jax.vmap(lambda y: jgo.zero_pad(y, layout, **how), 2)(ys)

    expected = np.stack([zero_padded(ys[:, :, i], layout) for i in range(7)])
    assert_same(run(mapped, ys, implementation=implementation), expected)


def test_derivatives_select(implementation):
    layout = jgo.BlockedLayout("A4a", (6,))
    y = np.float32([[1, 2, 3, 4], [5, 6, np.nan, np.inf]])

    def derivatives(y, **how):
        f = functools.partial(jgo.zero_pad, layout=layout, **how)
        slope = jax.grad(lambda y: (f(y) ** 3).sum())
        return jax.jvp(f, (y,), (y,))[1], jax.vjp(f, y)[1](y)[0], jax.jvp(slope, (y,), (y,))[1]

    clean = zero_padded(y, layout)
    results = run(derivatives, y, implementation=implementation)
    assert_same(results, [clean, clean, 6 * clean**2])


@pytest.mark.parametrize("dtype", ["float32", "float8_e5m2"])
def test_each_conversion_is_the_others_transpose(dtype):
    layout = jgo.BlockedLayout("Ba2b", (2, 3))
    y = np.arange(8).reshape(layout.physical_shape).astype(dtype)
    x, pull = jax.vjp(lambda y: jgo.from_blocked(y, layout), y)
    assert_same(pull(x)[0], zero_padded(y, layout))
    assert_same(jax.vjp(lambda x: jgo.to_blocked(x, layout), x)[1](y)[0], x)


def test_a_symbolic_batch():
    def f(x):
        layout = jgo.BlockedLayout("nCw4c", x.shape)
        y = jgo.zero_pad(jgo.to_blocked(x, layout) + 1, layout)
        return y.sum(), jgo.from_blocked(y, layout)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 2"), np.float32)
    total, x = jax.export.export(jax.jit(f))(spec).call(np.ones((3, 5, 2), np.float32))
    assert total == x.sum() == 60


def test_empty_and_narrower_than_a_byte(any_implementation):
    layout = jgo.BlockedLayout("nCw4c", (0, 5, 2))
    y = jgo.to_blocked(np.ones(layout.shape), layout, implementation=any_implementation)
    assert jgo.zero_pad(y, layout, implementation=any_implementation).shape == (0, 2, 2, 4)
    nibbles = jgo.zero_pad(np.ones((1, 4), jnp.int4), jgo.BlockedLayout("A4a", [3]))
    assert nibbles.astype(np.int32).tolist() == [[1, 1, 1, 0]]
