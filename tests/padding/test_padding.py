"""`mask_padding`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support.helpers import assert_same, random, run


def masked(x, lengths, axis, fill=0):
    x, lengths = x.copy(), np.asarray(lengths)
    for row in np.ndindex(lengths.shape):
        x[(*row, *[slice(None)] * (axis - len(row)), slice(max(lengths[row], 0), None))] = fill
    return x


@pytest.mark.quick(
    "reference-shape3-1-2-float32",
    "reference-shape4-2-2-complex64",
    "reference-shape7-1-1-float8_e4m3fn",
    "interpret-shape5-0-0-complex128",
)
@pytest.mark.races
@pytest.mark.parametrize(
    ("shape", "prefix", "axis", "dtype"),
    [
        ((5, 40, 128), 1, 1, "bfloat16"),
        ((7, 333), 1, 1, "int8"),
        ((900, 3), 1, 1, "bool"),
        ((3, 4, 9, 5), 1, 2, "float32"),
        ((3, 4, 9), 2, 2, "complex64"),
        ((6, 5, 3), 0, 0, "complex128"),
        ((4, 1001), 1, 1, "uint64"),
        ((4, 37), 1, 1, "float8_e4m3fn"),
    ],
)
def test_shapes_and_types(shape, prefix, axis, dtype, implementation, x64):
    rng = np.random.default_rng(0)
    x, lengths = random(rng, shape, dtype), rng.integers(-2, shape[axis] + 3, shape[:prefix])
    result = run(
        jgo.mask_padding,
        x,
        lengths,
        axis=axis - x.ndim,
        fill_value=1,
        implementation=implementation,
    )
    assert_same(result.view(np.uint8), masked(x, lengths, axis, 1).view(np.uint8))


def test_live_bits_and_the_callers_array_are_untouched(implementation):
    host = np.uint32([[0x80000000, 0x7FC12345, 1, 0x7FC00000]]).view(np.float32)
    x = jnp.asarray(host)
    assert_same(
        run(jgo.mask_padding, x, [3], implementation=implementation).view(np.uint32),
        masked(host, [3], 1).view(np.uint32),
    )
    assert_same(np.asarray(x).view(np.uint32), host.view(np.uint32))


@pytest.mark.parametrize("dtype", ["float8_e5m2", "bfloat16", "float16"])
def test_every_narrow_float_keeps_its_bits(dtype, implementation):
    bits = np.arange(256 ** np.dtype(dtype).itemsize).astype(f"u{np.dtype(dtype).itemsize}")
    bits = np.append(bits, bits[-1:])[None]
    lengths = [bits.size - 1]
    result = run(jgo.mask_padding, bits.view(dtype), lengths, implementation=implementation)
    assert_same(result.view(bits.dtype), masked(bits, lengths, 1))


def test_several_axes():
    x, heights, widths = np.ones((2, 3, 4), np.int32), [1, 3], [4, 2]
    assert_same(
        jgo.mask_padding(x, (heights, widths), (1, 2)), masked(masked(x, heights, 1), widths, 2)
    )


@pytest.mark.parametrize(
    "lengths",
    [
        np.int64([2**40, -(2**40)]),
        [2**40, np.array(-(2**32) + 1)],
        np.uint32([2**32 - 1, 0]),
        np.uint8([200, 0]),
        np.int8([100, -9]),
    ],
)
def test_lengths_are_clamped_not_wrapped(lengths):
    assert_same(
        jgo.mask_padding(np.ones((2, 3), np.int32), lengths), np.int32([[1, 1, 1], [0, 0, 0]])
    )


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (0, 0, 0)])
def test_vmap_equals_a_loop(in_axes, implementation):
    rng = np.random.default_rng(0)
    stacks = random(rng, (3, 2, 7), "float32"), rng.integers(0, 8, (3, 2)), np.float32([5, 6, 7])

    def mapped(*operands, **how):
        return jax.vmap(lambda x, n, fill: jgo.mask_padding(x, n, fill_value=fill, **how), in_axes)(
            *operands
        )

    result = run(
        mapped,
        *(s[0] if axis is None else s for s, axis in zip(stacks, in_axes, strict=True)),
        implementation=implementation,
    )
    for i, row in enumerate(result):
        x, lengths, fill = (
            s[0 if axis is None else i] for s, axis in zip(stacks, in_axes, strict=True)
        )
        assert_same(row, masked(x, lengths, 1, fill))


def test_garbage_in_the_padding_goes_nowhere(any_implementation):
    lengths = np.int32([2, 4])

    def value_and_gradients(x, kernel, **how):
        def loss(x, kernel):
            return (jgo.convolve(jgo.mask_padding(x, lengths, **how), kernel, **how) ** 2).sum()

        return jax.value_and_grad(loss, (0, 1))(x, kernel)

    x = masked(np.ones((2, 5), np.float32), lengths, 1, np.nan)
    value, (dx, dkernel) = run(
        value_and_gradients, x, np.float32([1, 1]), implementation=any_implementation
    )
    assert value == 20
    assert_same(dx, np.float32([[6, 6, 0, 0, 0], [6, 8, 8, 6, 0]]))
    assert_same(dkernel, np.float32([20, 20]))


def test_derivatives_select_and_reach_the_fill():
    def f(x, fill):
        return jgo.mask_padding(x, [1], fill_value=fill)

    x = np.ones((1, 3), np.float32)
    assert_same(
        jax.jvp(f, (x, 0.0), (np.float32([[2, np.nan, np.inf]]), 3.0))[1], np.float32([[2, 3, 3]])
    )
    dx, dfill = jax.vjp(f, x, 0.0)[1](np.float32([[2, 3, 4]]))
    assert_same(dx, np.float32([[2, 0, 0]]))
    assert dfill == 7
    assert_same(jax.vjp(lambda x: f(x, 5), x)[1](np.float32([[2, np.nan, 4]]))[0], dx)


def test_new_lengths_compile_nothing(any_implementation, caplog):
    x = jnp.ones((2, 6))
    jgo.mask_padding(x, np.int32([1, 2]), implementation=any_implementation)
    with jax.log_compiles():
        result = jgo.mask_padding(x, np.int32([6, 3]), implementation=any_implementation)
    assert not caplog.records
    assert result.sum() == 9


def test_empty(any_implementation):
    assert jgo.mask_padding(np.ones((0, 3)), [], implementation=any_implementation).shape == (0, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("use", [jax.lax.map, lambda f, x: jnp.stack([f(x[i]) for i in range(3)])])
def test_an_update_in_place_of_a_slice_keeps_the_rest(use):
    x = random(np.random.default_rng(0), (3, 64, 1024), "float32")

    def each(x, **how):
        return use(lambda x: jgo.mask_padding(x, 7, axis=1, **how), x)

    assert_same(run(each, x, implementation="pallas"), np.where(np.arange(1024) < 7, x, 0))
