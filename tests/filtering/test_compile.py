"""The filter kernels' rarer forms compile for sm_90, with `jax_enable_x64` off."""

import functools

import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops import ndimage, signal
from tests.support.offline import CAN_COMPILE, compile_for_gpu

pytestmark = pytest.mark.skipif(not CAN_COMPILE, reason="needs JAX's CUDA plugin")

IMAGE, LONG = (1024, 1024), (10**6,)
valid = functools.partial(jgo.correlate, mode="valid")
by_fft = functools.partial(valid, method="fft")
# A function, its operands, and its launches.
CASES = {
    "zero weights": (ndimage.correlate, [(IMAGE, "float32"), ((7, 7), "float32")], 1),
    "traced sigma": (
        functools.partial(ndimage.gaussian_filter, radius=4),
        [(IMAGE, "float32"), ((), "float32")],
        1,
    ),
    "wide sums": (functools.partial(ndimage.gaussian_filter, sigma=1), [(IMAGE, "int32")], 1),
    "overlap": (signal.convolve, [(LONG, "float32"), ((31,), "float32")], 1),
    "overlap, few taps": (signal.convolve, [((9999,), "int32"), ((5,), "complex64")], 1),
    "fft of bytes": (by_fft, [(IMAGE, "uint8"), ((31, 31), "float16")], 2),
    "fft of 2^32 elements": (by_fft, [((2**16, 2**16), "float32"), ((99,), "float32")], 2),
    "fft in pieces": (by_fft, [(LONG, "complex64"), ((10**6 - 800,), "complex64")], 2),
    "stencil of bools": (
        functools.partial(ndimage.correlate, weights=np.eye(5)),
        [(IMAGE, "bool")],
        1,
    ),
    "stencil of 2^32 elements": (ndimage.laplace, [((2**16, 2**16), "bfloat16")], 1),
    **{
        f"split {dtype}": (valid, [(LONG, dtype), ((10**6 - 8,), dtype)], 2)
        for dtype in ("bool", "float32", "complex64")
    },
}


@pytest.mark.quick("zero weights", "overlap, few taps", "fft in pieces", "stencil of bools")
@pytest.mark.parametrize("name", CASES)
def test_it_compiles(name):
    f, operands, launches = CASES[name]
    compiled = compile_for_gpu(functools.partial(f, implementation="pallas"), *operands)
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == launches
