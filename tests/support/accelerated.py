"""Runs an accelerated function, and proves that none of JAX's own primitives is left in it."""

import jax
import numpy as np
from jax.interpreters import partial_eval

import jaxgpuops as jgo
from jaxgpuops.acceleration.rewriting import REPLACEMENTS
from jaxgpuops.fusion.jaxprs import walk
from tests.support.helpers import random, run


def left_alone(f, *operands):
    """The names of the primitives in `f` that have a replacement."""
    jaxpr = jax.make_jaxpr(f)(*operands).jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return [e.primitive.name for e in walk(jaxpr) if e.primitive in REPLACEMENTS]


def operations(f, *operands):
    return [step.operation for step in jgo.explain(f, *operands, device="H100")]


def accelerated(f, *operands, implementation, outside=lambda f: f):
    """The results of outside(accelerate(f)), which has the types of outside(f)."""

    def whole(*operands, implementation):
        return outside(jgo.accelerate(f, implementation=implementation))(*operands)

    def checked(*operands, implementation):
        assert not left_alone(lambda *xs: whole(*xs, implementation=implementation), *operands)
        results = whole(*operands, implementation=implementation)
        assert types_of(results) == types_of(outside(f)(*operands))
        return results

    return run(checked, *operands, implementation=implementation)


def types_of(tree):
    return jax.tree.map(jax.typeof, tree)


def assert_near(actual, expected, units=100):
    """Of pytrees. The error is in units of rounding of each array's largest finite entry."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert ours.shape == theirs.shape
        eps = np.finfo(ours.dtype).eps if ours.dtype.kind in "fc" else 0
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=units * eps * largest)


def assert_as_stock(f, *operands, implementation, outside=lambda f: f, units=100):
    actual = accelerated(f, *operands, implementation=implementation, outside=outside)
    assert_near(actual, jax.jit(outside(f))(*operands), units)


def matrices(*shape, dtype="float32", seed=0):
    return random(np.random.default_rng(seed), shape, dtype)


def well_conditioned(*shape, dtype="float32", seed=0):
    """With singular values that are evenly spaced from 1 to 3."""
    u, s, vh = np.linalg.svd(matrices(*shape, dtype=dtype, seed=seed), full_matrices=False)
    return (u * np.linspace(3, 1, s.shape[-1]) @ vh).astype(dtype)


def definite(*shape, dtype="float32"):
    a = well_conditioned(*shape, dtype=dtype)
    return a @ a.mT.conj()
