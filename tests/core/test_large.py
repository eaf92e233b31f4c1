"""Sizes that only a GPU can take."""

import bisect
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import jaxgpuops as jgo
from pallas_kernels import team
from tests.support import filter_oracle
from tests.support.helpers import assert_same, launches, much_memory, run, whole_numbers

pytestmark = pytest.mark.gpu


def five_axes(taps, axes):
    shape = [2] * 5
    for axis, n, extra in zip(axes, taps, (2, 13, 40), strict=True):
        shape[axis] = n + extra
    return shape


def kernel_for(taps, axes):
    operands = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (five_axes(taps, axes), taps))
    return jgo.explain(jgo.correlate, *operands, "valid", axes=axes)[0].kernel


@functools.cache
def capacity(axes):
    """The longest 1 x 1 x n filter that the tiled kernel takes."""
    return bisect.bisect(
        range(1, 2**16), False, key=lambda n: kernel_for((1, 1, n), axes) == "global"
    )


def check_exactly(taps, axes):
    rng = np.random.default_rng(0)
    x, kernel = whole_numbers(rng, five_axes(taps, axes)), whole_numbers(rng, taps)
    result = run(jgo.correlate, x, kernel, mode="valid", axes=axes, implementation="pallas")
    assert_same(result, filter_oracle.correlate(x, kernel, "valid", axes))


@pytest.mark.parametrize("axes", [(1, 2, 3), (0, 2, 4), (4, 0, 2)])
class TestTheEdgeOfSharedMemory:
    @pytest.mark.parametrize("taps", [(3, 50, 145), (3, 50, 400)])
    def test_large_filters(self, taps, axes):
        check_exactly(taps, axes)

    def test_each_side_of_the_planners_edge(self, axes):
        edge = capacity(axes)
        assert [kernel_for((1, 1, n), axes) for n in (edge, edge + 1)] == ["tiled", "global"]
        for n in (edge - 1, edge, edge + 1):
            check_exactly((1, 1, n), axes)

    def test_filters_that_alone_fill_it(self, axes):
        for step in (-1, 0, 1):
            check_exactly((1, 1, team.present_device().max_shared_bytes // 4 + step), axes)


@pytest.mark.parametrize("seed", range(40))
def test_random_geometry_over_many_tiles(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    shape = rng.integers(1, [0, 300_000, 900, 100][rank], rank)
    taps = np.exp(rng.uniform(0, np.log([0, 70_000, 250, 36][rank]), rank)).astype(int)
    boundary = list(filter_oracle.BOUNDARIES)[seed % 5]
    dtype = ["float32", "float32", "int32", "complex64"][seed % 4]
    x, kernel = whole_numbers(rng, shape, dtype), whole_numbers(rng, taps, dtype)
    result = run(jgo.correlate, x, kernel, boundary=boundary, implementation="pallas")
    extended = np.pad(
        x.real.astype(float), [(n - 1, n - 1) for n in taps], filter_oracle.BOUNDARIES[boundary]
    )
    expected = scipy.signal.correlate(extended, kernel.real.astype(float), "valid", method="fft")
    assert_same(result, expected.round().astype(dtype))


@pytest.mark.parametrize("seed", range(20))
def test_random_gaussians_over_many_tiles(seed):
    rng = np.random.default_rng(seed)
    rank = 2 + seed % 3
    x = rng.standard_normal(rng.integers(1, [2500, 200, 50][rank - 2], rank), np.float32)
    sigma = rng.uniform(0.3, [7, 3, 2][rank - 2], rank) * (rng.random(rank) < 0.85)
    sigma[rng.integers(rank)] = 1
    options = {"sigma": sigma, "mode": rng.choice(list(filter_oracle.BOUNDARIES), rank).tolist()}
    result = run(jgo.ndimage.gaussian_filter, x, implementation="pallas", **options)
    np.testing.assert_allclose(result, scipy.ndimage.gaussian_filter(x, **options), atol=2e-6)


def test_a_hundred_thousand_filters_take_one_launch():
    rng = np.random.default_rng(0)
    x, kernels = whole_numbers(rng, (100_000, 33)), whole_numbers(rng, (100_000, 5))
    f = jax.jit(jax.vmap(functools.partial(jgo.correlate, mode="valid", implementation="pallas")))
    assert launches(f.lower(x, kernels)) == (1, False)
    assert_same(
        f(x, kernels), np.stack([np.correlate(*pair) for pair in zip(x, kernels, strict=True)])
    )


def test_the_same_bits_on_every_run():
    x, y = (jax.random.normal(jax.random.key(seed), (4, 700, 700)) for seed in range(2))
    f = functools.partial(jgo.correlate, mode="same", boundary="reflect")
    gradients = jax.jit(lambda: jax.vjp(f, x, x[0, :9, :9])[1](y))
    for _ in range(3):
        jax.tree.map(assert_same, gradients(), gradients())


@pytest.mark.parametrize("how", ["pallas", "reference"])
def test_eigh_of_two_million_complex_matrices_finishes(how):
    a = np.broadcast_to(np.complex64([[2, 1j], [-1j, 2]]), (2_100_000, 2, 2))
    w, _ = jgo.eigh(a, implementation=how)
    np.testing.assert_allclose(w, np.broadcast_to([1, 3], (2_100_000, 2)), rtol=1e-6)


@much_memory
class TestPast2To31Elements:
    """With 64-bit types off."""

    @pytest.mark.parametrize("n", [48, 170])
    def test_the_stages_of_eigh(self, n):
        a = jax.random.normal(jax.random.key(0), (n, n))
        solve = functools.partial(jgo.eigh, implementation="pallas")

        def last_of_many(a):
            scales = jnp.ones((2**31 // n**2 + 2, 1, 1)).at[:-1].set(-1)
            return [x[-1] for x in solve(a[None] * scales)]

        jax.tree.map(assert_same, jax.jit(last_of_many)(a), list(solve(a)))

    def test_the_tiled_kernel(self):
        x = jnp.ones((2, 32800, 32800), np.float16)
        y = jgo.convolve(x, np.ones((3, 3), np.float16), "same", implementation="pallas")
        assert y[-1, -1, -1] == 4 and y[-1, -1, -2] == 6 and y[0, 0, 0] == 4
        assert (y[:, 1:-1, 1:-1] == 9).all()

    def test_the_tiled_kernel_along_one_axis(self):
        x = jnp.concatenate([jnp.ones(2**31, np.int8), np.int8([2, 3, 4])])
        y = jgo.correlate(x, np.int8([1, 1, 1]), "same", boundary="wrap", implementation="pallas")
        ends = jax.lax.slice_in_dim(y, 0, 2), jax.lax.slice_in_dim(y, 2**31 - 2, 2**31 + 3)
        assert_same(np.concatenate(ends), np.int8([6, 3, 3, 4, 6, 9, 8]))

    def test_transforms_and_stencils(self):
        """Every row is the same, so each must get the same answer."""
        rng = np.random.default_rng(0)
        row, taps = whole_numbers(rng, 2**16, np.float16), whole_numbers(rng, 99, np.float16)
        x = jnp.tile(row[None], (2**15 + 3, 1))
        ends = np.zeros(99, np.float16)
        ends[[0, -1]] = 1, 2

        def by_fft(x, taps):
            return jgo.correlate(x, taps, "same", method="fft", implementation="pallas")

        def by_stencil(x, _):
            return jgo.ndimage.correlate(x, ends, mode="constant", axes=1, implementation="pallas")

        for f, weights in (by_fft, taps), (by_stencil, ends):
            expected = np.correlate(row.astype(np.float32), weights.astype(np.float32), "same")
            error = jax.jit(
                lambda x, f=f, y=expected: abs(f(x, taps) - y[None].astype(x.dtype)).max()
            )
            assert error(x) < 1e-3

    def test_the_fused_kernel(self):
        x = jnp.ones((2, 32800, 32800), np.float16)
        f = functools.partial(jgo.ndimage.uniform_filter, size=2, mode="constant", axes=(1, 2))
        assert jgo.explain(f, x)[0].kernel == "fused"
        y = f(x)
        assert y[-1, -1, 0] == y[-1, 0, -1] == 0.5 and y[-1, 0, 0] == 0.25
        assert (y[:, 1:, 1:] == 1).all()

    def test_the_global_kernel(self):
        x = jnp.ones((2, 32800, 32800), np.int8).at[-1, -1, -1].set(5)
        kernel = jnp.ones((2, 32799, 32799), np.int8)
        f = functools.partial(
            jgo.correlate, mode="valid", preferred_element_type=np.uint32, implementation="pallas"
        )
        assert jgo.explain(f, x, kernel)[0].kernel == "global"
        assert_same(f(x, kernel), np.uint32([[[0, 0], [0, 4]]]) + np.uint32(kernel.size))

    def test_the_eigensolvers(self):
        """Values alone, and one size at a time, to leave memory for the tests that run beside."""

        @jax.jit
        def last_values(factors, a):
            return jgo.eigvalsh(factors[:, None, None] * a[None], implementation="pallas")[-9:]

        for n in 8, 24:
            factors = np.float32(np.arange(2**31 // n**2 + 5) % 7)
            w = last_values(factors, np.diag(np.arange(n, dtype=np.float32)[::-1]))
            np.testing.assert_allclose(w, np.outer(factors[-9:], range(n)), atol=1e-4)

    def test_the_mask(self):
        y = jgo.mask_padding(
            jnp.ones((3, 32800, 32800), np.int8), [32800, 7, 32799], implementation="pallas"
        )
        assert_same(y.min(2).sum(1), np.int32([32800, 7, 32799]))
        assert_same(y.max(2).sum(1), np.int32([32800, 7, 32799]))

    def test_zero_pad(self):
        layout = jgo.BlockedLayout("nChw32c", (3, 35, 3400, 3400))
        y = jgo.zero_pad(jnp.ones(layout.physical_shape, np.int8), layout, implementation="pallas")
        expected = np.broadcast_to(np.arange(64).reshape(2, 32) < 35, (3, 2, 32)).astype(np.int8)
        assert_same(y.min((2, 3)), expected)
        assert_same(y.max((2, 3)), expected)
