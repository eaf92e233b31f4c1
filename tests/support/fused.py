"""Compares `fused_vmap` with `jax.vmap` in float64, and proves which kernels ran."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from tests.support.helpers import launches, random

ROUNDINGS = 64  # Of the largest value in a result. 16-bit types, where that is a lot, get 4.


def normal(*shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [random(rng, shape, dtype) for shape in shapes]


def _widened(x):
    if not jnp.issubdtype(x.dtype, np.inexact):
        return x
    return np.asarray(x).astype(complex if x.dtype.kind == "c" else float)


def assert_rounded(actual, exact):
    if not jnp.issubdtype(actual.dtype, np.inexact):
        np.testing.assert_array_equal(actual, exact)
        return
    exact, roundings = _widened(exact), ROUNDINGS if actual.dtype.itemsize > 2 else 4
    largest = np.max(abs(exact), where=np.isfinite(exact), initial=0)
    allowed = roundings * float(jnp.finfo(actual.dtype).eps) * largest
    np.testing.assert_allclose(_widened(actual), exact, rtol=0, atol=allowed)


def _types(traced):
    return traced.out_tree, [(x.shape, x.dtype, x.weak_type) for x in traced.jaxpr.out_avals]


def check(program, *operands, implementation, kernels=1):
    """Checks `program(vmap, *operands)`, and returns its results and its fused steps.

    `kernels` counts those steps, each of which is one launch, and one more if it adds up rows.
    """
    fused = functools.partial(jgo.fused_vmap, implementation=implementation)
    ours, stock = (jax.jit(functools.partial(program, vmap)) for vmap in (fused, jax.vmap))
    traced = ours.trace(*operands)
    assert _types(traced) == _types(stock.trace(*operands))

    lowered = traced.lower()
    steps = [step for step in jgo.explain(ours, *operands) if step.kernel == "fused"]
    on_gpu, interpreted = launches(lowered)
    if implementation != "auto":
        assert len(steps) == (0 if implementation == "reference" else kernels)
    assert bool(on_gpu) == (bool(steps) and implementation != "interpret")
    assert interpreted == (bool(steps) and implementation == "interpret")

    results = jax.device_get(lowered.compile()(*operands))
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        exact = jax.device_get(stock(*jax.tree.map(_widened, operands)))
    jax.tree.map(assert_rounded, results, exact)
    return results, steps


def check_map(f, *operands, in_axes=0, out_axes=0, **how):
    return check(lambda vmap, *xs: vmap(f, in_axes, out_axes)(*xs), *operands, **how)[0]


def pulled_back(f, *operands):
    """The gradients of a loss whose cotangents differ everywhere, and need no forward kernel."""
    results, pull_back = jax.vjp(f, *operands)

    def cotangent(y):
        return np.cos(np.arange(y.size)).reshape(y.shape).astype(np.float16).astype(y.dtype)

    return pull_back(jax.tree.map(cotangent, results))
