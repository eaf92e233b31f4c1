"""float32 at the default precision has no bias and loses no NaN, whoever computes it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgpuops as jgo
from jaxgpuops._core.choice import Setting
from jaxgpuops.convolution import reference
from pallas_kernels.team.hopper.model_memory import cut_to_tf32
from tests.support.conv_checks import all_passes, expected_passes, operands_of
from tests.support.dense_cases import exact_pass, on_hopper, square
from tests.support.helpers import run

LOW_NAN = 0x7F800001  # Cut to TF32, it is an infinity.
LAYERS = {
    "one image": square(1, 14, 128, 128, 3),
    "batch": square(32, 14, 128, 128, 3),
    "pointwise": square(16, 28, 256, 128, 1),
    "strided": square(16, 28, 64, 64, 3, stride=2),
    "narrow": square(2, 16, 16, 16, 3),
    "groups": dataclasses.replace(square(16, 14, 32, 32, 3), groups=4),
}


def positive_operands(layer):
    def uniform(rng, shape, dtype):
        return rng.uniform(0.5, 2, shape).astype(dtype)

    x, w, bias, y = operands_of(layer, uniform, np.random.default_rng(0), np.float32)
    # Away from the edges, since a cotangent's NaN need not be multiplied by the padding.
    x.view(np.uint32)[0, 1, 1, 0] = y.view(np.uint32)[-1, -2, -2, -1] = LOW_NAN
    return x, w, bias, y


def assert_unbiased(result, expected):
    errors = np.asarray(result) / expected - 1
    assert np.isnan(result)[np.isnan(expected)].all()
    assert np.isfinite(errors).mean() > 0.5
    assert abs(np.nanmean(errors)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["auto", "reference", "pallas"])
@pytest.mark.parametrize("name", LAYERS)
def test_on_the_gpu(name, how):
    layer = LAYERS[name]
    operands = positive_operands(layer)
    results = run(all_passes, *operands, **layer.options, implementation=how)
    with np.errstate(invalid="ignore"):
        for result, expected in zip(results[:3], expected_passes(layer, *operands), strict=False):
            assert_unbiased(result, expected)


@pytest.mark.gpu
@on_hopper
def test_a_weight_gradient_over_many_positions():
    """The tensor cores' own sums round towards zero, so the kernel must keep them short."""
    layer, copies = square(1, 56, 64, 256, 1), 256
    x, w, bias, y = positive_operands(layer)

    def gradient(x, w, bias, y, **options):
        x, y = (jnp.tile(a, (copies, 1, 1, 1)) for a in (x, y))
        return all_passes(x, w, bias, y, **options)[2]

    result = run(gradient, x, w, bias, y, **layer.options, implementation="pallas")
    with np.errstate(invalid="ignore"):
        assert_unbiased(result, copies * layer.weight_gradient(x, y))


@pytest.mark.parametrize("layer", [square(2, 8, 16, 16, 3), square(2, 8, 64, 64, 3)])
def test_the_reference_withstands_a_weight_gradient_that_cuts(layer, monkeypatch):
    convolve = reference._lax_convolution

    def cutting(layer, x, w):
        if lax.Precision.HIGHEST not in layer.precision:
            x = cut_to_tf32(x)
        return convolve(layer, x, w)

    monkeypatch.setattr(reference, "_lax_convolution", cutting)
    x, _, _, y = positive_operands(layer)
    case, expected = exact_pass("w", layer, x, y)

    def gradient(platform):
        known, setting = jax.device_put({"x": x, "y": y}), Setting(platform, None)
        return reference.compute("w", case.arrays["w"], known, case.layer, setting)

    assert_unbiased(gradient("cuda"), expected)
    assert np.nanmedian(gradient("cpu") / expected - 1) < -2e-4  # With no defence, the cut shows.


@pytest.mark.gpu
def test_a_pointwise_layer_on_channels_first_data_rounds_to_nearest():
    """That is XLA's matrix product, and not cuDNN's convolution."""

    def passes(precision, x, w, y):
        f = functools.partial(
            jgo.conv_general_dilated, window_strides=(1, 1), padding="SAME", precision=precision
        )
        result, transpose = jax.vjp(f, x, w)
        return result, *transpose(y)

    rng, shapes = np.random.default_rng(0), [(8, 64, 28, 28), (128, 64, 1, 1), (8, 128, 28, 28)]
    operands = [rng.uniform(0.5, 2, shape).astype(np.float32) for shape in shapes]
    quick, exact = (jax.jit(passes, static_argnums=0)(how, *operands) for how in (None, "highest"))
    assert all(abs((a / b - 1).mean()) < 1e-4 for a, b in zip(quick, exact, strict=True))
