"""The rank kernels at real sizes: they compile with no padded copy, and run past 2^31 elements."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import jaxgpuops as jgo
from jaxgpuops import ndimage
from tests.support import rank_calls
from tests.support.helpers import assert_same, kernels, much_memory, random, run
from tests.support.offline import CAN_COMPILE, compile_for_gpu
from tests.support.rank_calls import disc

IMAGES, PLANE = (4, 2048, 2048), (1, 2)
CALLS = {
    "network": functools.partial(ndimage.median_filter, size=3),
    "sorting": functools.partial(ndimage.median_filter, footprint=disc(20)),
    "box": functools.partial(ndimage.minimum_filter, size=(7, 70)),
    "runs": functools.partial(ndimage.maximum_filter, footprint=disc(7)),
}
can_compile = pytest.mark.skipif(not CAN_COMPILE, reason="needs JAX's CUDA plugin")


@can_compile
@pytest.mark.quick("network-float64", "sorting-float16", "box-bfloat16", "runs-uint8")
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "uint8", "bool"])
@pytest.mark.parametrize("kernel", CALLS)
def test_no_padded_copy(kernel, dtype, x64):
    def f(x, cval):
        return CALLS[kernel](x, mode="constant", cval=cval, axes=PLANE, implementation="pallas")

    assert kernels(f, jax.ShapeDtypeStruct(IMAGES, dtype), np.ones(())) == [kernel]
    compiled = compile_for_gpu(f, (IMAGES, dtype), ((), "float32"))
    assert "mosaic_gpu" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@can_compile
@pytest.mark.parametrize("f", [ndimage.median_filter, ndimage.maximum_filter])
def test_the_derivatives_compile(f):
    def both_modes(x):
        y, linear = jax.linearize(lambda x: f(x, (1, 3), axes=PLANE, implementation="pallas"), x)
        return jax.linear_transpose(linear, x)(linear(y))

    assert compile_for_gpu(both_modes, (IMAGES, "bfloat16")).as_text().count("mosaic_gpu_v2") == 4


@can_compile
def test_a_structures_gradient_compiles():
    def loss(heights, x):
        return ndimage.grey_erosion(
            x, None, None, heights, axes=PLANE, implementation="pallas"
        ).var()

    compiled = compile_for_gpu(jax.grad(loss), ((10, 10), "float32"), (IMAGES, "float32"))
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 4 * np.prod(IMAGES)


def test_older_gpus_pack_no_integers():
    x, f = jax.ShapeDtypeStruct(IMAGES, "uint16"), functools.partial(CALLS["network"], axes=PLANE)
    plans = [jgo.explain(f, x, device=name)[0].plan for name in ("A100", "H100")]
    assert ["tiles to a word" in plan for plan in plans] == [False, True]


def test_a_box_is_split_and_then_left_to_the_reference_as_it_grows():
    def steps(size, shape):
        x = jax.ShapeDtypeStruct(shape, "float32")
        (step,) = jgo.explain(lambda x: ndimage.maximum_filter(x, size), x, device="H100")
        return step.kernel, step.plan.count("threads")

    assert [steps(size, (8192, 8192)) for size in (15, 301)] == [("box", 1), ("box", 2)]
    assert steps(10**5, (10**7,)) == ("reference", 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("median_filter", (2, 500, 701), {"size": 7, "axes": PLANE}),
        ("median_filter", (400, 333), {"size": 15}),
        ("median_filter", (60, 70), {"size": 141, "mode": "wrap"}),
        ("median_filter", (30, 50, 70), {"size": 3}),
        ("median_filter", (300, 400, 3), {"size": (5, 5, 1)}),
        ("maximum_filter", (3000, 3001), {"size": 301}),
        ("minimum_filter", (10**6,), {"size": 10**5}),
        ("minimum_filter", (100, 110, 120), {"size": 15}),
        ("white_tophat", (500, 600), {"footprint": disc(25)}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_large_images_and_windows(name, shape, options, dtype):
    x = random(np.random.default_rng(0), shape, dtype)
    result = run(getattr(ndimage, name), x, implementation="pallas", **options)
    if options.get("size") == 141:  # SciPy's table of offsets would take gigabytes.
        assert_same(result, rank_calls.ranked(x, np.ones((141, 141), bool), 9940, mode="wrap"))
    else:
        assert_same(result, getattr(scipy.ndimage, name)(x, **options))


@pytest.mark.gpu
@much_memory
@pytest.mark.parametrize("kernel", CALLS)
def test_past_2_to_the_31_elements(kernel):
    """Rows repeat, so the end of the result is that of a small image."""
    period = random(np.random.default_rng(0), (128, 2048), "float32").astype(jnp.bfloat16)

    def ends(period, copies):
        y, back = jax.vjp(
            functools.partial(CALLS[kernel], implementation="pallas"), jnp.tile(period, (copies, 1))
        )
        return y[-64:], back(jnp.ones_like(y))[0][-64:]

    large, small = (jax.jit(ends, static_argnums=1)(period, n) for n in (2**13 + 1, 2))
    jax.tree.map(assert_same, large, small)
