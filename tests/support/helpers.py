"""Runs a function and proves which code ran; makes test data."""

import collections
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from pallas_kernels import team

ROOT = Path(__file__).parents[2]

# One worker runs all such tests. Each worker keeps the GPU memory that it has once used.
much_memory = pytest.mark.xdist_group("much_memory")


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("batch",), (axis_type,), devices=jax.devices("cpu"))


def launches(lowered):
    """The kernels in a lowered program: (launched on the GPU, interpreted)."""
    text = lowered.as_text(debug_info=True)
    return text.count("@mosaic_gpu"), "_interpreted/" in text


def run(f, *operands, implementation, **options):
    """Calls f and returns NumPy arrays, after checking which code its program holds."""
    operands = [jnp.asarray(x) for x in operands]
    f = functools.partial(f, implementation=implementation, **options)
    lowered = jax.jit(f).lower(*operands)
    on_gpu, interpreted = launches(lowered)
    expects_gpu = implementation == "pallas"
    if implementation == "auto" and team.present_device():  # Small problems get the reference.
        expects_gpu = any(step.plan for step in jgo.explain(f, *operands))
    assert bool(on_gpu) == expects_gpu
    assert interpreted == (implementation == "interpret")
    return jax.device_get(lowered.compile()(*operands))


def random(rng, shape, dtype):
    """Normal for floats, and the whole range for integers."""
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.3)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    return np.asarray(
        values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values
    ).astype(dtype)


def whole_numbers(rng, shape, dtype=np.float32):
    """Small enough that their sums of products are exact, in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def assert_accurate(actual, expected):
    """To the FFT's documented relative error, in the 2-norm."""
    bound = {2: 2**-8, 4: 2e-6, 8: 1e-14}[team.part_type(actual.dtype).itemsize]
    error = np.asarray(actual).astype(expected.dtype) - expected
    assert actual.shape == expected.shape
    assert np.linalg.norm(error) < bound * np.linalg.norm(expected)


def kernels(f, *operands):
    """The name of what each of our operations would run."""
    return [step.kernel for step in jgo.explain(f, *operands, device="H100")]


def work_of(f):
    """Counts compilations, and the calls of Python functions that only a slow path reaches."""
    counts = collections.Counter()
    watched = {"bind", "cache_miss", "check_implementation", "backend_compile_and_load"}

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name in watched:
            counts[frame.f_code.co_name] += 1

    sys.setprofile(watch)
    try:
        f()
    finally:
        sys.setprofile(None)
    return counts


def compilations(f):
    return work_of(f)["backend_compile_and_load"]
