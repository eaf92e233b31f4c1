"""Functions of complex numbers, on their cuts and at the ends of the range."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from tests.support.helpers import random, whole_numbers
from tests.support.team_runs import LANES, assert_as_outside, in_kernel

pytestmark = pytest.mark.usefixtures("as_users_have_it")

WITH_CUTS = ["sqrt", "log", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"]
PERIODIC = ["exp", "sin", "cos", "tan", "sinh", "cosh", "tanh"]


def grid(sizes, dtype):
    """Every pair of these with each sign, as a row for each lane."""
    parts = np.array(list(itertools.product([*sizes, *(-size for size in sizes)], repeat=2)))
    z = parts.astype(np.finfo(dtype).dtype).view(dtype).ravel()
    return np.resize(z, (LANES, -(-len(z) // LANES)))


def assert_near(found, expected, name, signs=False):
    """Within a few roundings of the result's size, wherever that is a normal number or zero."""
    found, info = np.asarray(found), np.finfo(found.dtype)
    size = np.maximum(abs(expected.real), abs(expected.imag))
    fits = (size < info.max) & ((size > info.tiny / info.eps) | (size == 0))
    found, expected, size = found[fits], expected[fits], size[fits]
    wrong = ~(abs(found - expected) <= 8 * info.eps * size)
    for part in (np.real, np.imag) if signs else ():
        wrong |= np.signbit(part(found)) != np.signbit(part(expected))
    assert not wrong.any(), (name, found[wrong][:4], expected[wrong][:4])


@pytest.mark.quick("interpret-complex64-sqrt")
@pytest.mark.parametrize("name", WITH_CUTS + PERIODIC)
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_cuts_signed_zeros_and_extremes(dtype, name, kernel_implementation):
    info = np.finfo(dtype)
    sizes = [0.0, info.tiny**0.7, 1e-4, 0.3, 0.7, 1.0, 1.001, 1.6, 3.0, 12.0, 40.0]
    sizes += [np.log(info.max) + 0.2] if name in PERIODIC else [1e9, info.max**0.6, info.max * 0.9]
    z = grid(sizes, dtype)
    found = in_kernel(getattr(jnp, name), z, implementation=kernel_implementation)
    with np.errstate(all="ignore"):
        assert_near(found, getattr(np, name)(z.astype(np.clongdouble)), name, signs=True)


@pytest.mark.quick("interpret-complex64")
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_badly_scaled_quotients_and_sizes(dtype, kernel_implementation):
    info = np.finfo(dtype)
    a = grid([0.0, info.tiny * 3, info.tiny**0.6, 0.7, info.max**0.6, info.max * 0.7], dtype)
    a = np.tile(a, 4)
    b = np.random.default_rng(0).permuted(a)
    found = in_kernel(
        lambda a, b: (a / b, abs(a), jnp.sign(a)), a, b, implementation=kernel_implementation
    )
    a, b = a.astype(np.clongdouble), b.astype(np.clongdouble)
    with np.errstate(all="ignore"):
        for i, expected in enumerate((a / b, abs(a), np.sign(a))):
            assert_near(found[i], expected, i)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_functions_built_on_those(dtype, kernel_implementation):
    def f(z, w, numbers=jnp, special=jnp):
        return {
            "expm1": special.expm1(z),
            "log1p": special.log1p(z),
            "exp2": numbers.exp2(w),
            "log2": numbers.log2(z),
            "angle": numbers.angle(z),
            "square": numbers.square(z),
            "integer powers": z**-3 * w**2,
            "power": (w + 3) ** w,
            "power of zero": (w - w) ** (abs(w) + 0j),
            "rsqrt": lax.rsqrt(z) if numbers is jnp else 1 / np.sqrt(z),
            "logistic": lax.logistic(w - 30) if numbers is jnp else 1 / (1 + np.exp(30 - w)),
            "slope": jax.grad(jnp.log, holomorphic=True)(z) if numbers is jnp else 1 / z,
        }

    z, w = random(np.random.default_rng(0), (2, LANES), dtype)
    z, w = (z * np.logspace(-9, 1, LANES)).astype(dtype), np.round(w * 64) / 128
    found = in_kernel(f, z, w, implementation=kernel_implementation)
    for name, expected in f(z.astype(complex), w.astype(complex), np, scipy.special).items():
        assert_near(found[name], expected, name)


@pytest.mark.exhaustive
def test_order_is_by_real_part_first(kernel_implementation):
    def f(a, b):
        return a < b, a >= b, jnp.maximum(a, b), jnp.minimum(a, b), a.max(), jnp.cumsum(a), a.prod()

    a, b = whole_numbers(np.random.default_rng(0), (2, LANES, 4), "complex64")
    assert_as_outside(f, a, b, implementation=kernel_implementation)
