"""Sorting, special functions, joins, loops and random numbers, in one thread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from pallas_kernels.team.compiler import sorting
from tests.support.helpers import random, whole_numbers
from tests.support.team_runs import LANES, assert_as_outside, in_kernel

pytestmark = pytest.mark.usefixtures("as_users_have_it")


def assert_same_numbers(actual, expected):
    """The zeros' signs too."""
    actual, expected = (np.asarray(x).astype(np.complex128).view(float) for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@pytest.mark.parametrize("count", range(1, 14))
def test_the_network_sorts_every_row_of_zeros_and_ones(count):
    rows = np.arange(2**count) >> np.arange(count)[:, None] & 1
    for lower, higher in sorting._layers(count):
        assert len({*lower, *higher}) == 2 * len(lower)
        rows[lower], rows[higher] = rows[lower] & rows[higher], rows[lower] | rows[higher]
    assert (np.diff(rows, axis=0) >= 0).all()


@pytest.mark.quick("interpret-float32-5")
@pytest.mark.parametrize(
    ("dtype", "count"),
    [
        *(("float32", count) for count in (1, 5, 33, 65)),
        *((dtype, 7) for dtype in ("float16", "float64", "int8", "uint64", "bool", "complex64")),
    ],
)
def test_sorting_is_stable_and_puts_nan_last(dtype, count, kernel_implementation):
    rng = np.random.default_rng(0)
    x = whole_numbers(rng, (LANES, count), dtype)
    if dtype.startswith("float"):
        specials = rng.choice([0.0, -0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf], x.shape)
        x = np.where(rng.random(x.shape) < 0.5, specials, x).astype(dtype)
    values, order = in_kernel(
        lambda x: (jnp.sort(x), jnp.argsort(x)), x, implementation=kernel_implementation
    )
    np.testing.assert_array_equal(order, np.argsort(x, stable=True))
    assert_same_numbers(values, np.take_along_axis(x, np.asarray(order), 1))


def ranking(m, i):
    several = lax.sort((m > 0, m[::-1], m * i), 0, num_keys=2), jnp.sort(m, 0, descending=True)
    middles = jnp.median(m), jnp.quantile(m[0], 0.25), jnp.median(m, 0)
    slope = jax.grad(lambda x: (jnp.sort(x) * m[1]).sum() + lax.top_k(x, 2)[0].prod())(m[0])
    return several, middles, lax.top_k(m, 2), lax.top_k(m[0].astype(int), 4), slope


def geometry(m, i):
    square, whole, flags = m[:, :3], m.astype(np.int8) * 30, m > 0
    products = whole @ whole.T, flags @ flags.T, flags[0] @ flags[1], whole[0] @ whole[1]
    wide = jnp.dot(whole, whole[0], preferred_element_type=np.int32)
    parts = jnp.trace(square), jnp.diag(m[0], 1), jnp.diagonal(m, 1), jnp.triu(m, -1)
    sums = jnp.einsum("ij,kj,kl->il", m, m, square), jnp.linalg.norm(m, 1), jnp.kron(m[0], m[1])
    return products, wide, parts, sums, jnp.cross(square[0], square[1]), (m * m).sum()


def known_indices(m, i):
    row, places = m[0], np.array([2, 0, 2, 7, -1])
    reads = m[places[:2], places[1:3]], row.at[places].get(mode="fill", fill_value=9), row[places]
    writes = (
        row.at[places].add(m.ravel()[:5]),
        row.at[places].max(i, mode="clip"),
        m.at[:, places[1:4]].set(m[:, :3]),
        m.at[places[:3]].multiply(m),
        lax.dynamic_update_slice(m, -m[:2, :2], (5, 1)),
    )
    slope = jax.grad(lambda x: x[places[:3]].prod() + jnp.pad(x, 1)[i] + jnp.diag(m * x).sum())(row)
    return reads, writes, slope, lax.dynamic_slice(m, (-1, 9), (2, 2))


def joining(m, i):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 2), "SAME")

    def greater(a, b):
        return lax.max(a[0], b[0]), a[1] + b[1]

    zero, distinct = np.float32(0), m + np.arange(12, dtype=np.float32).reshape(3, 4) / 16
    return (
        lax.reduce((m, m * m), (zero - 9, zero), greater, (1,)),
        lax.reduce_window(m, zero, lax.add, (2, 2), (1, 1), [(1, 0), (0, 2)], (1, 2), (2, 1)),
        lax.reduce_window((m, m), (zero - 9, zero), greater, (1, 3), (1, 1), "SAME"),
        jax.jvp(pool, [distinct], [m]),
        jax.grad(lambda x: (pool(x) ** 2).sum())(distinct),
        lax.bitcast_convert_type(m[0], np.uint8),
        lax.bitcast_convert_type(m[0].reshape(2, 2), np.int64),
    )


def looping(m, i):
    def halvings(x):
        return lax.while_loop(
            lambda s: abs(s[0]) > 0.3, lambda s: (s[0] / 2, s[1] + m[0]), (x, m[1])
        )

    def running(x, **how):
        return lax.scan(lambda c, row: (c * row[0] + row, c[i]), x, m, **how)

    whole = jax.vjp(lambda x, k: x * k, m[0], i)[1](m[1])[0]
    return (
        jax.grad(lambda x: lax.cond(i > 0, jnp.prod, lambda x: (x**3).sum(), x))(m[0]),
        jax.vmap(halvings)(m[2]),
        jax.vmap(lambda x: lax.cond(x > 0, lambda: x * m[0], lambda: m[1]))(m[2]),
        running(m[0], unroll=True, reverse=True),
        jax.grad(lambda x: running(x)[1].sum())(m[0]),
        lax.fori_loop(0, 4, lambda k, x: x.at[k].add(x[k - 1]), m[0]),
        lax.fori_loop(0, 70, lambda k, x: x + m[0, k % 4], m[1]),
        whole,
    )


@pytest.mark.quick("interpret-looping")
@pytest.mark.parametrize("f", [ranking, geometry, known_indices, joining, looping])
def test_functions_of_a_threads_own_arrays(f, kernel_implementation):
    m = whole_numbers(np.random.default_rng(0), (LANES, 3, 4)) + np.float32(0)
    i = np.arange(LANES, dtype=np.int32) % 12 - 6
    assert_as_outside(f, m, i, implementation=kernel_implementation)


def test_a_kernel_takes_the_gpus_branch_on_every_platform(kernel_implementation):
    def f(x):
        def chosen(x):
            return lax.platform_dependent(x, cpu=lax.lgamma, cuda=jnp.square, default=lax.digamma)

        return jax.grad(chosen)(x), lax.platform_dependent(x, tpu=lax.lgamma, default=jnp.negative)

    x = np.arange(LANES, dtype=np.float32)
    np.testing.assert_array_equal(
        in_kernel(f, x, implementation=kernel_implementation), [2 * x, -x]
    )


@pytest.mark.quick("interpret-float32")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_special_functions_against_scipy(dtype, kernel_implementation):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x, y = rng.uniform(-1, 1, (2, LANES, 3)).astype(dtype)
    edges = [0, -0.0, 1, -1, 2, np.nan, np.inf, info.max, info.eps**1.3, -info.tiny * 4, y[10, 0]]
    x[: len(edges), 0], x[:, 1] = edges, 1 - np.geomspace(info.epsneg, 0.5, LANES)

    def f(x, y):
        return lax.erf_inv(x), lax.cumlogsumexp(y * 8 + 9), jnp.nextafter(x, y)

    inverse, totals, neighbours = in_kernel(f, x, y, implementation=kernel_implementation)
    expected = np.logaddexp.accumulate((y * 8 + 9).astype(float), 1)
    np.testing.assert_allclose(inverse, scipy.special.erfinv(x.astype(float)), 4 * float(info.eps))
    np.testing.assert_allclose(totals, expected, 4 * float(info.eps), 8 * float(info.eps))
    assert_same_numbers(neighbours, np.nextafter(x, y))


@pytest.mark.exhaustive
def test_functions_that_later_jax_makes_primitives(kernel_implementation):
    def f(x, numbers=jnp):
        return numbers.polyval(abs(x), abs(x)), numbers.sinc(x), numbers.logaddexp2(x, x[::-1])

    x = random(np.random.default_rng(0), (LANES, 3), "float64")
    found = in_kernel(f, x, implementation=kernel_implementation)
    np.testing.assert_allclose(np.stack(found, 1), [f(row, np) for row in x], 1e-14, 1e-15)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_reduced_precision(dtype, kernel_implementation):
    x = (random(np.random.default_rng(0), LANES, "float64") * np.logspace(-9, 9, LANES)).astype(
        dtype
    )
    x[:6] = [np.nan, -np.inf, 1.125, 1.375, 65520, 2.0**-14]

    def f(x):
        return [lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 7), (4, 2), (11, 52)]]

    assert_as_outside(f, x, implementation=kernel_implementation)


@pytest.mark.exhaustive
def test_random_numbers_have_jaxs_bits(kernel_implementation):
    def f(data, i):
        keys = jax.random.split(jax.random.wrap_key_data(data), 3)
        key = lax.fori_loop(0, i, lambda k, key: jax.random.fold_in(key, k), keys[i % 3])
        bytes_ = jax.random.bits(jax.random.fold_in(constant, i), (3,), np.uint8)
        return jax.random.uniform(key, (2,)), jax.random.key_data(jax.random.key(i)), bytes_

    def normal(data):
        return jax.random.normal(data, (4,), np.float32)

    constant, i = jax.random.key(5), np.arange(LANES, dtype=np.int32) % 5
    data = random(np.random.default_rng(0), (LANES, 2), "uint32")
    assert_as_outside(f, data, i, implementation=kernel_implementation)
    found = in_kernel(normal, data, implementation=kernel_implementation)
    np.testing.assert_allclose(found, jax.vmap(normal)(data), 1e-5)
