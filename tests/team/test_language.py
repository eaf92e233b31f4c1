"""The jnp that a body may use has the meaning that it has outside a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from tests.support.helpers import assert_same, random, whole_numbers
from tests.support.team_runs import LANES, assert_as_outside, in_kernel

FLOATS = ["bfloat16", "float16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


pytestmark = pytest.mark.usefixtures("as_users_have_it")


def with_specials(x, specials):
    x[: len(specials)] = np.asarray(specials).astype(x.dtype)
    return x


UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan arcsin arccos arctan sinh cosh tanh "
    "arcsinh arccosh arctanh floor ceil rint trunc sign abs square reciprocal negative"
)
BINARY = (
    "add subtract multiply divide power arctan2 hypot minimum maximum fmod mod logaddexp copysign"
)


@pytest.mark.quick("interpret-float16")
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_floats_against_numpy(dtype, kernel_implementation):
    rng = np.random.default_rng(0)
    x = with_specials(random(rng, LANES, dtype), [0, np.nan, np.inf, -np.inf, 0.5, 2.5, -1.5, 1])
    y = random(rng, LANES, dtype)

    def f(x, y, numbers=jnp, special=jax.scipy.special):
        return {
            **{name: getattr(numbers, name)(x) for name in UNARY.split()},
            **{name: getattr(numbers, name)(x, y) for name in BINARY.split()},
            **{name: getattr(special, name)(x) for name in ("erf", "erfc", "expit")},
            "integer powers": x**3 * y**-2,
        }

    found = in_kernel(f, x, y, implementation=kernel_implementation)
    with np.errstate(all="ignore"):
        expected = f(x.astype(np.float64), y.astype(np.float64), np, scipy.special)
        rounded = {
            name: values.astype(dtype).astype(np.float64) for name, values in expected.items()
        }
    if jax.__version_info__ < (0, 11) and dtype == "float64" and kernel_implementation != "pallas":
        # The interpreter has XLA's log1p, which on a CPU is then 120 ulp off near -0.414.
        rounded.update(log1p=jnp.log1p(x), arctanh=jnp.arctanh(x))
    error = 8 * float(jnp.finfo(dtype).eps)
    for name, values in rounded.items():
        np.testing.assert_allclose(
            found[name].astype(np.float64), values, error, error / 8, err_msg=name
        )


def comparisons(a, b):
    return a == b, a != b, a < b, a <= b, a > b, a >= b, jnp.minimum(a, b), jnp.maximum(a, b)


@pytest.mark.quick("interpret-uint32")
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_divide_and_shift_as_in_xla(dtype, kernel_implementation):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    a, b = random(rng, LANES, dtype), rng.integers(-70, 70, LANES).astype(dtype)
    a[:4], b[:6] = info.min, np.array([-1, 0, 1, info.bits, 0, info.bits - 1]).astype(dtype)

    def f(a, b):
        shifts = (
            lax.shift_left(a, b),
            lax.shift_right_logical(a, b),
            lax.shift_right_arithmetic(a, b),
        )
        bits = a & b, a | b, a ^ b, ~a, lax.population_count(a), lax.clz(b)
        division = lax.div(a, b), lax.rem(a, b), a // 7, a % 7
        return (
            a + b,
            a - b,
            a * b,
            -a,
            abs(a),
            jnp.sign(b),
            a**3,
            shifts,
            bits,
            division,
            comparisons(a, b),
        )

    assert_as_outside(f, a, b, implementation=kernel_implementation)


@pytest.mark.quick("interpret-float32", "interpret-float64")
@pytest.mark.parametrize("dtype", ["bool", *FLOATS])
def test_comparisons(dtype, kernel_implementation):
    rng = np.random.default_rng(0)
    a, b = (whole_numbers(rng, LANES, dtype) for _ in range(2))

    def f(a, b):
        tests = (
            jnp.isnan(a),
            jnp.isinf(a),
            jnp.isfinite(a),
            jnp.logical_xor(a, b),
            jnp.logical_not(a),
        )
        return comparisons(a, b), tests, jnp.where(a > b, a, b)

    assert_as_outside(
        f, with_specials(a, [np.nan, np.inf]), b, implementation=kernel_implementation
    )


@pytest.mark.quick("interpret-float16", "interpret-float32")
@pytest.mark.parametrize("source", ["bool", "int8", "uint16", "int32", "uint64", *FLOATS])
def test_conversions(source, kernel_implementation):
    x = random(np.random.default_rng(0), LANES, source)
    if source in FLOATS:
        x = with_specials((x * 200).astype(source), [np.nan, np.inf, -np.inf, -0.5, 60_000])
    targets = ["bool", *INTEGERS, *FLOATS, "complex64"]

    def f(x):
        return {target: x.astype(target) for target in targets}

    assert_as_outside(f, x, implementation=kernel_implementation)


@pytest.mark.quick("interpret-complex64")
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers_against_numpy(dtype, kernel_implementation):
    def f(a, b, numbers=jnp):
        parts = a.real, a.imag, abs(a), a == b, a != b, numbers.where(a.real > 0, a, b)
        products = (
            a * b,
            a / b,
            a * 2j,
            a.conj() * b.real,
            a**2,
            a @ b,
            a / (b + np.inf),
            numbers.sign(a),
        )
        return *parts, *products, a + b, a - b, -a, numbers.exp(a), a.sum(), a[::-1]

    a, b = random(np.random.default_rng(0), (2, LANES, 3), dtype)
    b[:5] = a[:5]
    expected = zip(*(f(*pair, np) for pair in zip(a, b, strict=True)), strict=True)
    found = in_kernel(f, a, b, implementation=kernel_implementation)
    for actual, values in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, np.array(values), rtol=32 * np.finfo(dtype).eps)


def reshaping(m, i):
    stacked = jnp.stack([m, -m], 1), jnp.concatenate([m, m[:1]]), jnp.split(m, [1], 1), list(m)
    padded = jnp.pad(m, 1), lax.pad(m, m[0, 0], [(-1, 2, 1), (1, -1, 0)]), jnp.tile(m[0], 2)
    tables = m + np.arange(4), jnp.eye(3) * i, m[:, :1] * m[:1], m[:0].sum(), jnp.tril(m)
    return m.T, m.reshape(2, 6), m[::-1, 1::2], m[1, 2], jnp.roll(m, 1, 0), stacked, padded, tables


def reducing(m, i):
    folds = m.sum(), m.sum(0), m.prod(1), m.min(1), m.max(), (m > 0).all(0), (m > 2).any()
    products = m @ m.T, m @ m[0], jnp.outer(m[0], m[1]), jnp.einsum("ij,ij->i", m, m)
    running = m.cumsum(1), lax.cummax(m, 0, reverse=True), m.cumprod(0)
    return folds, products, running, m.argmax(), m.argmin(1), jnp.where(m > 2, np.nan, m).argmax(0)


def subscripting(m, i):
    row, places = m[0], jnp.stack([i, 1, i + 2])
    reads = (
        row[i],
        m[i],
        m[:, i],
        m[i, i],
        row[places],
        row.at[places].get(mode="fill", fill_value=9),
    )
    writes = row.at[i].set(7), m.at[i].add(row), m.at[1, i].max(1), row.at[places].add(1)
    others = m.at[:, i].multiply(2), row.at[i].min(0, mode="clip"), row.at[2].set(i), jnp.diag(m)
    windows = lax.dynamic_slice(m, (i, i), (2, 2)), lax.dynamic_update_slice(m, -m[:2, :2], (i, i))
    found = (
        jnp.searchsorted(np.float32([-2, 0, 0.5, 2]), row),
        jnp.searchsorted(np.arange(3), i, "right"),
    )
    along = jnp.take_along_axis(m, places[:, None] % 4, 1)
    return reads, writes, others, windows, along, found, jax.nn.one_hot(i, 4)


def branching(m, i):
    row = m[0]
    loops = (
        lax.fori_loop(0, i, lambda k, s: s + row * k, row),
        lax.fori_loop(0, 4, lambda k, s: 2 * s + row[k], m[1, 1]),
        lax.while_loop(lambda s: s[0] < 9, lambda s: (s[0] + abs(i) + 1, ~s[1]), (i, False)),
        lax.scan(lambda c, x: (c + x, c.sum()), row, m, reverse=True),
        lax.fori_loop(0, 0, lambda k, s: s + 1, i),
    )
    branches = (
        lax.cond(i > 0, lambda: m, lambda: -m),
        lax.switch(i, [jnp.sum, jnp.max, lambda x: x[i]], row),
        lax.select_n(jnp.clip(i, 0, 2).astype(np.int32), *m),
    )
    calls = jax.nn.relu(row), jax.checkpoint(jnp.square)(row), jax.vmap(jnp.dot)(m, m)
    exponents = jnp.ldexp(row, i), jnp.frexp(row)
    return loops, branches, calls, exponents, jax.grad(lambda x: (x * x * row).sum())(m[1])


@pytest.mark.parametrize("f", [reshaping, reducing, subscripting, branching])
def test_a_threads_own_arrays(f, kernel_implementation):
    m = whole_numbers(np.random.default_rng(0), (LANES, 3, 4))
    assert_as_outside(f, m, np.arange(LANES) % 12 - 6, implementation=kernel_implementation)


def test_constants_keep_their_bits(kernel_implementation):
    tables = (
        np.array([2**64 - 1, 2**63], np.uint64),
        np.array([np.pi, -0.0]),
        np.float32([np.nan, 1e-30]),
    )

    def f(i):
        return [jnp.asarray(table)[i] for table in tables]

    i = np.arange(LANES) % 2
    for actual, table in zip(
        in_kernel(f, i, implementation=kernel_implementation), tables, strict=True
    ):
        assert_same(actual.view(np.uint8), table[i].view(np.uint8))
