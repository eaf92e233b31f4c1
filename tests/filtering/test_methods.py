"""What `method="auto"` chooses."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgpuops as jgo
from tests.support.helpers import mesh_of


def chosen(shape, taps, dtype="float32", device="H100", **options):
    operands = (jax.ShapeDtypeStruct(s, dtype) for s in (shape, taps))
    return jgo.explain(jgo.convolve, *operands, method="auto", device=device, **options)[0].kernel


def test_auto_takes_the_fft_for_long_filters_of_floats_only():
    for device in "H100", None:
        assert "fft" in chosen((16, 2**20), (8191,), device=device)
        assert "fft" not in chosen((16, 2**20), (15,), device=device)
        assert "fft" not in chosen((16, 2**20), (8191,), "int32", device=device)


def test_auto_takes_each_of_the_three_ways_and_says_why():
    images = 16, 2048, 2048
    assert [chosen(images, (n, n)) for n in (5, 31, 301)] == ["tiled", "fused_fft", "fft"]
    operands = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (images, (11, 11)))
    (step,) = jgo.explain(jgo.convolve, *operands, method="auto", device="H100")
    assert all(way in step.reason for way in ("direct sums", "the fused FFT", "XLA's FFT"))


def test_auto_knows_that_the_reference_is_slower_than_the_kernel():
    assert chosen((16, 2048, 2048), (13, 13)) != "fft"
    assert chosen((16, 2048, 2048), (13, 13), implementation="reference") == "fft"


def test_auto_does_not_gather_a_sharded_batch():
    sharding = NamedSharding(mesh_of(AxisType.Auto), PartitionSpec("batch"))
    x = jax.ShapeDtypeStruct((4, 50_000), np.float32, sharding=sharding)
    f = jax.jit(lambda x: jgo.convolve(x, jnp.ones(5000), method="auto"))
    assert "all-gather" not in f.lower(x).compile().as_text()
