"""Small convolutions with known answers: each is a kind of fault that other libraries have had."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgpuops as jgo
from tests.support.conv_oracle import Layer
from tests.support.helpers import assert_same, mesh_of, run, whole_numbers


def line(values):
    """One sample of one channel."""
    return np.float32(values)[None, :, None]


def test_narrow_integers_in_groups(any_implementation):
    x, w = np.int8([[[1, 2, 3, 4]]]), np.arange(1, 9, dtype=np.int8).reshape(4, 1, 2)
    result = run(jgo.conv, x, w, preferred_element_type=np.int32, implementation=any_implementation)
    assert_same(result, np.int32([[[5, 11, 39, 53]]]))


@pytest.mark.parametrize(
    ("x", "w", "options", "expected"),
    [
        ([1, 2, 3, 4, 5, 6], [1, 1], {"dilation": 4}, [6, 8]),
        ([1, 2, 3], [1, 1, 1], {"padding": "CAUSAL"}, [1, 3, 6]),
        (
            [1, 2, 3, 4, 5],
            [1, 10, 100],
            {"padding": "SAME", "boundary": "wrap"},
            [215, 321, 432, 543, 154],
        ),
        ([1 + 2**-12], [1], {}, [1 + 2**-12]),
    ],
    ids=["dilated", "causal", "periodic", "no TF32"],
)
def test_one_channel(x, w, options, expected, any_implementation):
    result = run(jgo.conv, line(x), line(w), **options, implementation=any_implementation)
    assert_same(result, line(expected))


def test_transposed_at_the_larger_size(any_implementation):
    how = {"stride": 2, "output_shape": (6,), "implementation": any_implementation}
    result = run(jgo.conv_transpose, line([1, 2]), line([1, 10, 100]), **how)
    assert_same(result, line([1, 10, 102, 20, 200, 0]))


def test_output_padding_under_a_dilation(any_implementation):
    how = {"dilation": 2, "padding": 1, "output_shape": (4,), "implementation": any_implementation}
    result = run(jgo.conv_transpose, line([1, 2, 3]), line([1, 10]), **how)
    assert_same(result, line([2, 13, 20, 30]))


@pytest.mark.parametrize(
    "options",
    [
        {"dilation": 3, "output_shape": (9,)},
        {"dilation": 3, "output_shape": (5,)},
        {"dilation": 2, "stride": 3, "output_shape": (12,)},
        {"dilation": 3, "padding": "SAME", "output_shape": (4,)},
    ],
    ids=str,
)
def test_output_padding_stays_under_the_stride_or_the_dilation(options):
    with pytest.raises(ValueError, match=r"output_shape=\(\d+,\).*; use \(\d+,\), or"):
        jgo.conv_transpose(line([1, 2, 3]), line([1, 10]), **options)


def test_weight_gradient(any_implementation):
    def gradient(x, w, **how):
        return jax.grad(lambda w: jgo.conv(x, w, **how).sum())(w)

    result = run(gradient, line([1, 2, 3, 4]), line([0, 0]), implementation=any_implementation)
    assert_same(result, line([6, 9]))


@pytest.mark.parametrize(
    ("x", "w", "y"),
    [
        ((0, 5, 2), (2, 2, 1), (0, 4, 2)),
        ((3, 1, 2), (2, 2, 1), (3, 0, 2)),
        ((3, 5, 2), (0, 2, 2), (3, 4, 0)),
        ((3, 5, 0), (2, 2, 0), (3, 4, 2)),
    ],
    ids=["batch", "long filter", "outputs", "inputs"],
)
def test_empty_arrays(x, w, y, any_implementation):
    f = functools.partial(jgo.conv, implementation=any_implementation)
    result, transpose = jax.vjp(f, jnp.ones(x), jnp.ones(w), jnp.full(w[0], 7.0))
    assert_same(result, np.full(y, 7, np.float32))
    expected = np.zeros(x), np.zeros(w), np.ones(y).sum((0, 1))
    for gradient, values in zip(transpose(jnp.ones(y)), expected, strict=True):
        assert_same(gradient, values.astype(np.float32))


def test_wide_integers_keep_their_low_bits_in_float32(any_implementation):
    x = np.int32(2**29 + np.arange(6) ** 2).reshape(1, -1, 1)

    def passes(x, w, y, **how):
        result, transpose = jax.vjp(lambda w: jgo.conv(x, w, **how), w)
        return result, *transpose(y), jgo.conv_transpose(x, w, padding=2, **how)

    y = line([1, 0, 0, -1])
    results = run(passes, x, line([-1, 0, 1]), y, implementation=any_implementation)
    expected = [4, 8, 12, 16], [-9, -15, -21], [-4, -8, -12, -16]
    for result, values in zip(results, expected, strict=True):
        assert_same(result, line(values))


@pytest.mark.parametrize(
    "f",
    [
        jgo.conv,
        jgo.conv_transpose,
        functools.partial(jgo.conv_general_dilated, window_strides=[1], padding="VALID"),
    ],
    ids=["conv", "transpose", "general"],
)
def test_a_sum_of_int64_does_not_wrap_around_in_32_bits(f):
    x = np.full((1, 1, 1), 50_000, np.int64)
    with pytest.raises(ValueError, match=r"2500000000.*jax_enable_x64"):
        f(x, x)
    assert_same(f(x, x // 2), np.int32([[[1_250_000_000]]]))
    assert_same(f(np.int32(x), np.int32(x)), np.int32(x * x))


def test_nested_lists():
    assert_same(jgo.conv([[[1], [2]]], [[[3]]], [1]), np.int32([[[4], [7]]]))


@pytest.mark.quick("1-interpret", "8-reference")
@pytest.mark.parametrize("how", ["auto", "reference", "interpret"])
@pytest.mark.parametrize("inputs", [1, 8])
def test_groups_keep_a_sharded_batch_sharded(inputs, how, unchecked_interpreter):
    layer = Layer(8, 2, inputs, 3, (6, 5), (3, 3), (1, 1), (1, 1), ((1, 1),) * 2, (1, 1))
    rng = np.random.default_rng(0)
    x, w, y = (whole_numbers(rng, s) for s in (layer.x_shape, layer.w_shape, layer.y_shape))
    mesh = mesh_of(AxisType.Auto)
    f, spec = (
        functools.partial(jgo.conv, padding="SAME", implementation=how),
        PartitionSpec("batch"),
    )
    if how == "interpret":
        f = jax.shard_map(f, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec)

    @jax.jit
    def passes(x, y):
        result, transpose = jax.vjp(f, x, w)
        return result, *transpose(y)

    sharded = jax.device_put((x, y), NamedSharding(mesh, spec))
    assert "all-gather" not in passes.lower(*sharded).compile().as_text()
    expected = layer.forward(x, w), layer.data_gradient(y, w), layer.weight_gradient(x, y)
    for result, values in zip(passes(*sharded), expected, strict=True):
        assert_same(result, values.astype(np.float32))


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("padding", ["SAME", "VALID", (1, 6)], ids=str)
def test_the_manuals_recipe_from_laxs_conv_transpose(padding, transpose_kernel):
    rng = np.random.default_rng(0)
    y = whole_numbers(rng, (1, 4, 2))
    for taps, stride, dilation in (3, 2, 1), (2, 3, 1), (4, 3, 2):
        k, reach = whole_numbers(rng, (taps, 2, 2)), (taps - 1) * dilation
        w = np.moveaxis(k, -1, 0) if transpose_kernel else np.moveaxis(k[::-1], -2, 0)
        theirs = ours = padding
        if not isinstance(padding, str):
            theirs, ours = [padding], [[reach - margin for margin in padding]]
        shape = [4 * stride] if padding == "VALID" and stride > reach + 1 else None
        result = jgo.conv_transpose(
            y, w, stride=stride, padding=ours, dilation=dilation, output_shape=shape
        )
        expected = jax.lax.conv_transpose(
            y, k, [stride], theirs, [dilation], None, transpose_kernel
        )
        assert_same(result, expected)
