"""The benchmark's rows for the host's cost of a repeated eager call."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from jaxgpuops.cli.bench.rows.row import Function, Row, normal, relative_error


def _row(
    name: str, f: Function, *operands: Any, like: Function | None = None, **options: Any
) -> Row:
    """The error is from the reference of `like`, or else of `f`."""

    def error(result: Any) -> float:
        expected = (like or f)(*operands, implementation="reference")
        return relative_error(jax.tree.leaves(result)[0], jax.tree.leaves(expected)[0])

    return Row(
        f"eager: {name}",
        f,
        operands,
        error,
        bytes_moved=0,
        peers={"jnp.add": lambda x, *_: jnp.add(x, x)},
        eager=True,
        **options,
    )


def eager_rows() -> Iterator[Row]:
    image, taps = normal((256, 256), "float32"), normal((9, 9), "float32", 1)
    yield _row("correlate", functools.partial(jgo.correlate, mode="same"), image, taps)
    yield _row("signal.convolve2d", jgo.signal.convolve2d, image, taps)
    yield _row(
        "signal.fftconvolve", jgo.signal.fftconvolve, image, taps, like=jgo.signal.convolve2d
    )
    yield _row("gaussian_filter", functools.partial(jgo.ndimage.gaussian_filter, sigma=2), image)

    layer = [normal(shape, "float32") for shape in [(4, 28, 28, 32), (32, 7, 7, 1), (32,)]]
    yield _row("conv", functools.partial(jgo.conv, padding="SAME"), *layer, tf32=True)

    a = normal((1024, 3, 3), "float32")
    yield _row("eigh", jgo.eigh, a)
    yield _row("powmh", functools.partial(jgo.powmh, p=2.0), a)
    yield _row("mask_padding", jgo.mask_padding, image, jnp.arange(256, dtype=np.int32), exact=True)
