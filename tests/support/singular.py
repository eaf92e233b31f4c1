"""Matrices with given singular values, and the exact derivatives of what is built on them."""

import jax
import numpy as np

from tests.support.helpers import random


def with_values(rng, values, shape, dtype="float32"):
    """(a, U, V). Real square factors are rotations, and the factors are in double precision."""
    (*batch, m, n), wide = shape, np.promote_types(dtype, np.float64)
    u, v = (np.linalg.qr(random(rng, (*batch, side, len(values)), wide)).Q for side in (m, n))
    if m == n == len(values) and wide.kind == "f":
        for q in u, v:
            q[..., -1] *= np.linalg.det(q)[..., None]
    return ((u * values) @ v.conj().mT).astype(dtype), u, v


def slope(f, a, da):
    return jax.jvp(f, (a,), (da,))[1]


def gradient(f, a, weights):
    """The adjoint of `slope`."""
    return jax.vjp(f, a)[1](weights.conj())[0].conj()


def errors(actual, expected):
    return abs(actual - expected).max((-2, -1)) / abs(expected).max((-2, -1))


def slope_of_rotation(values, u, v, da):
    """Of U Vᴴ. It is its own adjoint."""
    values, change, vh = np.float64(values), u.conj().mT @ da @ v, v.conj().mT
    sums = values[:, None] + values
    result = u @ ((change - change.conj().mT) / np.where(sums == 0, 1, sums)) @ vh
    if da.shape[-2] > len(values):
        result += (da @ v - u @ change) / values @ vh
    if da.shape[-1] > len(values):
        result += u / values @ (u.conj().mT @ da - change @ vh)
    return result


def slope_of_pinv(values, u, v, da):
    """At constant rank. No value is zero."""
    p, uh, vh, dah = v / values @ u.conj().mT, u.conj().mT, v.conj().mT, da.conj().mT
    squares = np.square(values)
    left, right = vh @ dah - vh @ dah @ u @ uh, dah @ u - v @ vh @ dah @ u
    return -p @ da @ p + v / squares @ left + right / squares @ uh


def assert_derivatives_match_differences(f, a, rng, order):
    """In double precision: both modes at first order, and each over reverse mode after that."""
    step, da = 1e-5, random(rng, a.shape, a.dtype)
    weights = [random(rng, y.shape, y.dtype) for y in jax.tree.leaves(jax.eval_shape(f, a))]

    def loss(a):
        pairs = zip(jax.tree.leaves(f(a)), weights, strict=True)
        return sum((jax.numpy.sin(y) * w).real.sum() for y, w in pairs)

    def in_reverse(g):
        return lambda a: (jax.grad(g)(a) * da).real.sum()

    lower = loss
    for _ in range(order - 1):
        lower = in_reverse(lower)
    results = jax.jit(lambda a: (*jax.jvp(lower, (a,), (da,)), in_reverse(lower)(a)))
    expected = (results(a + step * da)[0] - results(a - step * da)[0]) / (2 * step)
    np.testing.assert_allclose(results(a)[1:], [expected] * 2, rtol=1e-5)
