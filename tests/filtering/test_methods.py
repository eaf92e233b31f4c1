"""`method="fft"` and `"auto"`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgpuops as jgo
from jaxgpuops.filtering.xla_fft import fast_length
from tests.support import filter_oracle
from tests.support.helpers import launches, mesh_of, random

ON_ANY_BACKEND = pytest.mark.parametrize("_", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])


def by_fft(f, *operands):
    lowered = jax.jit(f).lower(*operands)
    assert "stablehlo.fft" in lowered.as_text() and launches(lowered) == (0, False)
    return lowered.compile()(*operands)


@ON_ANY_BACKEND
@pytest.mark.parametrize(
    ("mode", "boundary"), list(itertools.product(filter_oracle.MODES, filter_oracle.BOUNDARIES))
)
def test_every_mode_and_boundary(mode, boundary, _):
    rng = np.random.default_rng(list((mode + boundary).encode()))
    dtype = rng.choice(["float32", "complex64"])
    x, kernel = random(rng, (9, 2, 14), dtype), random(rng, (5, 4), dtype)
    options = {"mode": mode, "boundary": boundary, "axes": (2, 0)}
    result = by_fft(functools.partial(jgo.correlate, method="fft", **options), x, kernel)
    expected = filter_oracle.correlate(x, kernel.conj(), **options)
    np.testing.assert_allclose(result, expected, atol=2e-5, strict=True)


@pytest.mark.quick("0", "8", "10", "19")
@pytest.mark.parametrize("seed", range(20))
def test_random_geometry_and_both_gradients(seed, x64):
    rng = np.random.default_rng(seed)
    shape, taps, options = filter_oracle.random_geometry(rng)
    x, kernel = random(rng, shape, "float64"), random(rng, taps, "float64")
    expected = filter_oracle.correlate(x, kernel, **options)
    y, dx, dkernel = (random(rng, a.shape, "float64") for a in (expected, x, kernel))

    @jax.jit
    def everything(x, kernel):
        f = functools.partial(jgo.correlate, method="fft", **options)
        result, pull_back = jax.vjp(f, x, kernel)
        return result, *pull_back(y)

    result, in_x, in_kernel = everything(x, kernel)
    np.testing.assert_allclose(result, expected, atol=1e-12, strict=True)
    along_x = filter_oracle.correlate(dx, kernel, **{**options, "fill_value": 0})
    along_kernel = filter_oracle.correlate(x, dkernel, **options)
    np.testing.assert_allclose(np.vdot(in_x, dx), np.vdot(y, along_x), atol=1e-10)
    np.testing.assert_allclose(np.vdot(in_kernel, dkernel), np.vdot(y, along_kernel), atol=1e-10)


def test_four_axes_a_batch_of_filters_and_16_bit_floats():
    rng = np.random.default_rng(0)
    x, kernels = random(rng, (4, 5, 4, 6), jnp.bfloat16), random(rng, (3, 2, 3, 2, 3), jnp.bfloat16)
    result = by_fft(jax.vmap(functools.partial(jgo.correlate, x, method="fft")), kernels)
    expected = [filter_oracle.correlate(x.astype(float), k.astype(float)) for k in kernels]
    assert result.dtype == jnp.bfloat16
    np.testing.assert_allclose(result.astype(np.float32), expected, 2**-8, 1e-4)


def test_empty_arrays():
    assert jgo.convolve(np.ones((0, 5)), np.ones(3), method="fft").shape == (0, 7)
    assert jgo.convolve([], [1.0, 2.0], method="fft").tolist() == [0]


def test_transform_lengths_are_smooth_and_close():
    for least in [*range(2, 300), 2**20 + 30, 3**19 + 1]:
        length = fast_length(least)
        assert least <= length <= 1.25 * least + 2 and 30**64 % length == 0


def chosen(shape, taps, dtype="float32", device="H100", **options):
    operands = (jax.ShapeDtypeStruct(s, dtype) for s in (shape, taps))
    return jgo.explain(jgo.convolve, *operands, method="auto", device=device, **options)[0].kernel


def test_auto_takes_the_fft_for_long_filters_of_floats_only():
    for device in "H100", None:
        assert chosen((16, 2**20), (8191,), device=device) == "fft"
        assert chosen((16, 2**20), (31,), device=device) != "fft"
        assert chosen((16, 2**20), (8191,), "int32", device=device) != "fft"


def test_auto_knows_that_the_reference_is_slower_than_the_kernel():
    assert chosen((16, 2048, 2048), (13, 13)) == "tiled"
    assert chosen((16, 2048, 2048), (13, 13), implementation="reference") == "fft"


def test_auto_does_not_gather_a_sharded_batch():
    sharding = NamedSharding(mesh_of(AxisType.Auto), PartitionSpec("batch"))
    x = jax.ShapeDtypeStruct((4, 50_000), np.float32, sharding=sharding)
    f = jax.jit(lambda x: jgo.convolve(x, jnp.ones(5000), method="auto"))
    assert "all-gather" not in f.lower(x).compile().as_text()
