"""What binary morphology has beyond the random calls of `test_rank_filters.py`."""

import jax
import numpy as np
import pytest
import scipy.ndimage

from jaxgpuops import ndimage
from tests.support.helpers import assert_same, mesh_of, run
from tests.support.rank_calls import disc


def test_generated_structures_are_scipys():
    for rank, connectivity in np.ndindex(5, 6):
        expected = scipy.ndimage.generate_binary_structure(rank, connectivity - 1)
        assert_same(ndimage.generate_binary_structure(rank, connectivity - 1), expected)


@pytest.mark.quick("interpret")
def test_a_disc(implementation):
    x = np.random.default_rng(0).random((3, 40, 70)) < 0.003
    options = {"structure": disc(7), "axes": (1, 2)}
    result = run(ndimage.binary_dilation, x, implementation=implementation, **options)
    assert_same(result, scipy.ndimage.binary_dilation(x, **options))


@pytest.mark.quick("reference")
def test_each_sample_floods_its_mask_until_nothing_changes(implementation):
    masks = np.random.default_rng(0).random((3, 20, 20)) < [[[0.3]], [[0.6]], [[0.8]]]
    seed = np.pad([[True]], (9, 10))

    def flood(masks, **how):
        return jax.vmap(lambda m: ndimage.binary_dilation(seed, None, 0, m, **how))(masks)

    expected = [scipy.ndimage.binary_propagation(seed, mask=mask) for mask in masks]
    assert_same(run(flood, masks, implementation=implementation), np.stack(expected))


def test_a_structure_without_its_origin_settles_or_is_refused():
    x = np.array([0, 0, 1, 0, 0, 0], bool)
    for structure in [1, 0, 0], [1, 1, 0, 1, 1]:
        expected = scipy.ndimage.binary_dilation(x, structure, -1)
        assert_same(ndimage.binary_dilation(x, structure, -1), expected)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="never stops changing"):
        ndimage.binary_dilation(x, [1, 0, 1], -1).block_until_ready()  # SciPy would hang.


def test_whatever_is_not_zero_is_true():
    x = np.float32([0, -0.0, np.nan, 1e-40, -2, 0.5, 0])
    expected = scipy.ndimage.binary_erosion(x, [1, 1])
    assert_same(ndimage.binary_erosion(x, [1, 1], output=np.uint8), expected.astype(np.uint8))
    traced = jax.jit(lambda border: ndimage.binary_dilation(0 * x[:2], border_value=border))
    assert traced(1).all() and not traced(0).any()


def test_64_bits_are_tested_before_they_are_narrowed():
    x, mask = np.array([1e-200, 0, 0, 0]), np.array([1, 2**32, 0, 1])
    assert ndimage.binary_dilation(x, None, 3, mask).tolist() == [True, True, False, False]


@pytest.mark.parametrize("spec", [jax.P("batch"), jax.P(None, "batch")], ids=["batch", "filtered"])
def test_iterations_on_an_explicit_mesh(spec):
    x, shift = np.random.default_rng(0).random((4, 8)), np.array([1, 0, 0])

    def calls(module, image, mask):
        return [
            module.binary_dilation(image > 0.8, structure, count, mask > 0.2, axes=[1])
            for structure, count in ((None, 2), (None, 0), (shift, 0))
        ]

    with jax.set_mesh(mesh_of(jax.sharding.AxisType.Explicit)):
        sharded = jax.device_put(x, spec)
        for image in sharded, x:
            found = jax.jit(lambda *xs: calls(ndimage, *xs))(image, sharded)
            jax.tree.map(assert_same, found, calls(scipy.ndimage, x, x))
        rows = jax.vmap(lambda row: ndimage.binary_dilation(row > 0.8, shift, 0, row > 0.2))
        assert_same(jax.jit(rows)(sharded), calls(scipy.ndimage, x, x)[2])
