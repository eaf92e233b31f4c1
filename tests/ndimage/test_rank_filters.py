"""The rank filters and grey morphology, beside SciPy and beside sorted windows."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import jaxgpuops as jgo
from jaxgpuops import ndimage, signal
from tests.support import filter_oracle, rank_calls
from tests.support.helpers import assert_same, kernels, random, run
from tests.support.rank_calls import disc, ranked, scipy_answer

BOX = np.ones((3, 4), bool)
# A footprint and a rank for each kernel.
WINDOWS = {
    "network": (BOX, 5),
    "sorting": (disc(9), 100),
    "box": (np.ones((6, 7), bool), -1),
    "runs": (disc(4), 0),
}


def assert_same_bits(actual, expected):
    """Any NaN will do for another."""
    is_nan = expected != expected
    assert actual.dtype == expected.dtype and ((actual != actual) == is_nan).all()
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.quick(
    *(f"reference-{name}" for name in rank_calls.NAMES),
    "interpret-black_tophat",
    "interpret-percentile_filter",
)
@pytest.mark.parametrize("name", rank_calls.NAMES)
def test_random_arguments(name, implementation, x64, request):
    rng = np.random.default_rng(list(name.encode()))
    dtypes = rng.permutation(rank_calls.types_of(name)).tolist()
    for dtype in dtypes[: 2 if request.config.getoption("--quick") else None]:
        shape, options = rank_calls.random_call(rng, name, dtype)
        x, f = rank_calls.image(rng, shape, dtype), getattr(ndimage, name)
        if kernels(lambda x, f=f, options=options: f(x, **options), x):
            result = run(f, x, implementation=implementation, **options)
        else:  # A window of one element.
            result = f(x, implementation=implementation, **options)
        assert_same(result, scipy_answer(name, x, **options))


def test_each_window_here_gets_its_kernel():
    for kernel, (footprint, rank) in WINDOWS.items():
        found = kernels(
            lambda x, f=footprint, r=rank: ndimage.rank_filter(x, r, None, f), np.eye(30)
        )
        assert found == [kernel]


@pytest.mark.quick(
    "interpret-network-uint16",
    "interpret-sorting-bfloat16",
    "interpret-box-int8",
    "interpret-runs-float64",
    "reference-network-uint64",
    "reference-runs-float16",
)
@pytest.mark.parametrize("dtype", [*rank_calls.TYPES, "int64", "uint64"])
@pytest.mark.parametrize("kernel", WINDOWS)
def test_any_bits_come_back_exactly(implementation, kernel, dtype, x64):
    rng, dtype, (footprint, rank) = np.random.default_rng(0), np.dtype(dtype), WINDOWS[kernel]
    x = random(rng, (30, 37), dtype if dtype == np.bool_ else f"u{dtype.itemsize}").view(dtype)
    if jnp.issubdtype(dtype, np.floating):
        with np.errstate(invalid="ignore"):
            x = np.where(x == x, x, np.array(np.inf, dtype))
        x[:12, :14] = rng.integers(1, 99, (12, 14)).astype(f"u{dtype.itemsize}").view(dtype)
        x[29, 5], x[20, 36], x[15, 15] = np.nan, -np.nan, -np.inf
    options = {"rank": rank, "footprint": footprint, "implementation": implementation}
    assert_same_bits(run(ndimage.rank_filter, x, **options), ranked(x, footprint, rank))


@pytest.mark.quick("reference-network-float32", "interpret-box-float64")
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("kernel", WINDOWS)
def test_negative_zero_is_the_lower(implementation, kernel, dtype, x64):
    footprint, rank = WINDOWS[kernel]
    share = {0: 0.02, -1: 0.98}.get(rank, 0.4)
    signs = np.where(np.random.default_rng(0).random((30, 30)) < share, -1, 1)
    options = {"rank": rank, "footprint": footprint, "implementation": implementation}
    result = run(ndimage.rank_filter, (signs * 0.0).astype(dtype), **options)
    assert_same(np.signbit(result), ranked(signs, footprint, rank) < 0)


@pytest.mark.quick("reference-sorting-mirror", "interpret-runs-reflect", "reference-box-wrap")
@pytest.mark.parametrize("mode", filter_oracle.BOUNDARIES)
@pytest.mark.parametrize("kernel", WINDOWS)
def test_windows_larger_than_the_data(implementation, kernel, mode):
    (footprint, rank), x = WINDOWS[kernel], random(np.random.default_rng(0), (1, 3), "float32")
    how = {"mode": mode, "cval": 0.25, "origin": (1, -1)}
    result = run(
        ndimage.rank_filter, x, rank=rank, footprint=footprint, implementation=implementation, **how
    )
    assert_same(result, ranked(x, footprint, rank, **how))


@pytest.mark.parametrize("mode", filter_oracle.BOUNDARIES)
def test_a_box_far_longer_than_the_data_costs_nothing(mode):
    x = np.float32([3, 1, 4, 1, 5])
    result = ndimage.maximum_filter1d(x, 2**30, mode=mode, origin=-(2**29))
    assert_same(result, scipy.ndimage.maximum_filter1d(x, 100, mode=mode, origin=-50))


@pytest.mark.quick("reference-runs", "interpret-sorting", "interpret-network")
@pytest.mark.parametrize("kernel", WINDOWS)
def test_each_sample_has_its_own_fill_and_keeps_its_nan(implementation, kernel):
    footprint, rank = WINDOWS[kernel]
    x = random(np.random.default_rng(0), (3, 20, 21), "float16")
    x[1], fills = np.nan, np.float16([-9, 0, 9])

    def each(x, fills, **how):
        return jax.vmap(
            lambda x, cval: ndimage.rank_filter(
                x, rank, None, footprint, None, "constant", cval, **how
            )
        )(x, fills)

    expected = [ranked(x[i], footprint, rank, mode="constant", cval=fills[i]) for i in range(3)]
    assert_same_bits(run(each, x, fills, implementation=implementation), np.stack(expected))


def test_an_even_median(any_implementation):
    result = run(
        ndimage.median_filter, np.float16([1, 9, 2, 3]), size=2, implementation=any_implementation
    )
    assert_same(result, np.float16([1, 9, 9, 3]))


@pytest.mark.quick("reference-int32", "interpret-uint64")
@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_the_median_of_large_integers(any_implementation, dtype, x64):
    top = np.iinfo(dtype).max
    x = top - np.array([0, 5, 2, 7, 1], dtype)
    how = {"mode": "constant", "cval": top - 3, "implementation": any_implementation}
    assert_same(
        run(ndimage.median_filter, x, size=3, **how), top - np.array([3, 2, 5, 2, 3], dtype)
    )


def test_a_vectors_footprint_keeps_its_holes():
    result = ndimage.median_filter([5, 0, 7, 0, 6], footprint=[1, 0, 1, 0, 1], mode="wrap")
    assert result.tolist() == [5, 0, 6, 0, 6]


@pytest.mark.parametrize("cval", [300, np.inf])
def test_a_fill_past_the_type_is_never_the_minimum(cval):
    x = np.uint8([[200, 255, 255, 9]])
    for window in {"size": (1, 3)}, {"footprint": [[1, 1, 0]]}:
        expected = scipy.ndimage.minimum_filter(x, mode="nearest", **window)
        assert_same(ndimage.minimum_filter(x, mode="constant", cval=cval, **window), expected)


def test_a_fill_that_only_the_output_holds():
    x, options = np.uint8([[5, 6, 7], [1, 2, 3]]), {"mode": "constant", "output": np.int16}
    for name, cval in ("minimum_filter", -1), ("maximum_filter1d", 300):
        expected = getattr(scipy.ndimage, name)(x, 3, cval=cval, **options)
        assert_same(getattr(ndimage, name)(x, 3, cval=cval, **options), expected)


def test_a_traced_integer_fill_is_exact_and_stops_at_the_types_end():
    f = jax.jit(lambda x, cval: ndimage.maximum_filter(x, 3, mode="constant", cval=cval)[0])
    assert f(np.int32([1, 2]), 2**24 + 1) == 2**24 + 1
    assert [f(np.uint8([1, 2]), cval) for cval in (300, -1, 300.0)] == [255, 2, 255]


def test_a_float_output_keeps_fractions_and_wraps_nothing():
    x, heights = np.uint8([0, 255, 3]), [0.5, 1.25, 0.5]
    how = {"mode": "constant", "cval": -0.5}
    for name in "grey_erosion", "grey_dilation", "white_tophat", "morphological_laplace":
        result = getattr(ndimage, name)(x, structure=heights, output=np.float32, **how)
        assert_same(result, getattr(scipy.ndimage, name)(np.float32(x), structure=heights, **how))


def test_a_difference_of_wide_integers_keeps_its_low_bits():
    x = np.int32(2**30 + np.array([0, 3, 0, 0]))
    assert_same(ndimage.white_tophat(x, 3, output=np.float32), np.float32([0, 3, 0, 0]))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        ndimage.morphological_gradient(np.int64([-(2**31), 2**31 - 1]), 3)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        ndimage.morphological_laplace(np.uint64([1, 5, 2]), 3)


def test_a_traced_structure_on_integers():
    rng = np.random.default_rng(0)
    x, heights = random(rng, (6, 7), "uint8"), np.float32(rng.integers(-30, 30, (2, 3)) / 4)
    for name in "grey_erosion", "grey_dilation":
        result = jax.jit(lambda s, name=name: getattr(ndimage, name)(x, structure=s))(heights)
        assert_same(result, getattr(scipy.ndimage, name)(x, structure=heights))


@pytest.mark.parametrize("shape", [(0,), (0, 5), (3, 0)])
def test_empty_arrays(shape, any_implementation):
    for f in ndimage.median_filter, ndimage.white_tophat:
        y, back = jax.vjp(lambda x, f=f: f(x, 3, implementation=any_implementation), np.ones(shape))
        assert y.shape == back(y)[0].shape == shape


@pytest.mark.quick("reference")
def test_medfilt(implementation):
    rng = np.random.default_rng(0)
    for name, shape, size in ("medfilt", (4, 5, 6), None), ("medfilt2d", (8, 9), (5, 3)):
        ours, theirs = getattr(signal, name), getattr(scipy.signal, name)
        x = random(rng, shape, "uint8")
        assert_same(run(ours, x, kernel_size=size, implementation=implementation), theirs(x, size))
        defaults = [
            [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
            for f in (ours, theirs)
        ]
        assert defaults[0][:-1] == defaults[1]


def test_a_size_beside_a_footprint_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="size is ignored"):
        assert ndimage.maximum_filter([1, 2, 3], 3, [1, 1]).tolist() == [1, 2, 3]


@pytest.mark.parametrize("f", [ndimage.median_filter, ndimage.grey_dilation])
def test_the_reference_keeps_no_copy_for_each_element(f):
    x = jax.ShapeDtypeStruct((512, 512), np.float32)
    loss = jax.grad(lambda x: f(x, footprint=disc(15), implementation="reference").var())
    assert jax.jit(loss).lower(x).compile().memory_analysis().temp_size_in_bytes < 32 * 4 * x.size


X = np.ones((4, 5), np.float32)
BAD_CALLS = [
    (lambda: ndimage.median_filter(X), ValueError, "size and footprint are both None"),
    (lambda: ndimage.median_filter(X, 0), ValueError, "size=0 is too small"),
    (lambda: ndimage.median_filter(X, 2**20), ValueError, r"may have 2\*\*22 elements"),
    (lambda: ndimage.median_filter(X, (3, 3, 3)), ValueError, "3 entries for 2 axes"),
    (lambda: ndimage.median_filter(X, footprint=0 * X), ValueError, "footprint .* is all zeros"),
    (lambda: ndimage.grey_erosion(X, footprint=X[:0]), ValueError, r"footprint has shape \(0, 5\)"),
    (lambda: ndimage.minimum_filter(X, footprint=[1, 1]), ValueError, "give it 2 axes"),
    (
        lambda: jax.jit(lambda f: ndimage.median_filter(X, None, f))(X),
        TypeError,
        "footprint is traced",
    ),
    (lambda: ndimage.rank_filter(X, 9, 3), ValueError, "rank=9 lies outside .* use -9 to 8"),
    (lambda: ndimage.rank_filter(X, -10, 3), ValueError, "rank=-10"),
    (lambda: ndimage.rank_filter(X, 1.5, 3), TypeError, "rank=1.5 must be an integer"),
    (lambda: ndimage.percentile_filter(X, 101, 3), ValueError, "percentile=101"),
    (lambda: ndimage.percentile_filter(X, np.nan, 3), ValueError, "percentile=nan"),
    (lambda: jax.jit(lambda p: ndimage.percentile_filter(X, p, 3))(5), TypeError, "static"),
    (lambda: ndimage.maximum_filter(X, 3, origin=2), ValueError, "origin=2 lies outside"),
    (lambda: ndimage.maximum_filter(X, 3, mode="edge"), ValueError, "mode='edge'"),
    (lambda: ndimage.maximum_filter(1j * X, 3), TypeError, "input has dtype complex64"),
    (lambda: ndimage.grey_erosion(X, None, BOX, X), ValueError, "structure has shape"),
    (lambda: ndimage.grey_erosion([1, 2], structure=[0, np.inf]), ValueError, "not finite"),
    (lambda: ndimage.median_filter([1], 3, mode="constant", cval=np.nan), ValueError, "cval=nan"),
    (lambda: ndimage.morphological_laplace(X > 0, 3), TypeError, "output=np.int8"),
    (lambda: ndimage.binary_erosion(X, 0 * X), ValueError, "structure .* is all zeros"),
    (lambda: ndimage.binary_erosion(X, mask=X[0]), ValueError, r"mask has shape \(5,\)"),
    (lambda: ndimage.binary_erosion(X, iterations=1.5), TypeError, "iterations=1.5"),
    (
        lambda: jax.eval_shape(
            jax.grad(lambda x: ndimage.maximum_filter(x, 2**25)[0]),
            jax.ShapeDtypeStruct((2**25,), "float32"),
        ),
        ValueError,
        "derivative of a window",
    ),
    (lambda: signal.medfilt(X, 4), ValueError, "kernel_size=4 is even"),
    (lambda: signal.medfilt2d(X[0]), ValueError, "must be a matrix"),
    (lambda: ndimage.label, AttributeError, "no 'label': it has only part of scipy.ndimage"),
    (lambda: signal.lfilter, AttributeError, "Use scipy.signal.lfilter"),
    (lambda: jgo.linalg.norm, AttributeError, "Use jax.numpy.linalg.norm"),
    (lambda: jgo.linalg.expm, AttributeError, "Use jax.scipy.linalg.expm"),
    (lambda: ndimage.medain_filter, AttributeError, "has no attribute 'medain_filter'"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS)
def test_bad_calls(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
