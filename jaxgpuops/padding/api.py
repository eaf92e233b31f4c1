"""`mask_padding`."""

import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import eager
from jaxgpuops._core.arguments import as_array, as_axes, as_counts, as_fill
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops.padding.primitive import masking


@eager.cached(x=eager.array, lengths=eager.counts)
def mask_padding(
    x: Any,
    lengths: Any,
    axis: int | Sequence[int] = 1,
    *,
    fill_value: Any = 0,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Fills the positions of `x` at or past `lengths` along `axis`.

    It selects and never multiplies, in its derivatives too, so NaN in the padding goes nowhere. On
    a donated or intermediate buffer the kernel works in place, and writes only the padding.

    Args:
        x: An array of any dtype.
        lengths: Integers of shape `x.shape[:j]`, for any `j <= axis`. They may be traced, and are
            clamped to the axis. With a tuple of axes, a tuple with the lengths for each.
        axis: The padded axis, or a tuple of them.
        fill_value: A scalar, which may be traced.
        implementation: "auto", "pallas", "interpret" or "reference".
    """
    check_implementation(implementation)
    x = as_array("x", x)
    axes = as_axes("axis", axis, x.ndim)
    if not np.iterable(axis):
        lengths = (lengths,)
    elif not isinstance(lengths, tuple | list) or len(lengths) != len(axes):
        raise ValueError(
            f"lengths={reprlib.repr(lengths)} does not match axis={axis!r}; "
            "pass a tuple with the lengths for each axis."
        )
    fill = jnp.asarray(as_fill(fill_value, x.dtype))
    for each_axis, each_lengths in zip(axes, lengths, strict=True):
        checked = _as_lengths(each_lengths, x, each_axis)
        (x,) = masking(x, checked, fill, axis=each_axis - x.ndim, implementation=implementation)
    return x


def _as_lengths(value: Any, x: jax.Array, axis: int) -> jax.Array:
    """As int32 or int64, clamped first wherever narrowing could wrap."""
    lengths = as_counts("lengths", value)
    if lengths.ndim > axis or lengths.shape != x.shape[: lengths.ndim]:
        shapes = " or ".join(str(x.shape[:j]) for j in range(axis + 1))
        raise ValueError(
            f"lengths has shape {lengths.shape}, but x has shape {x.shape} and axis is {axis}; "
            f"use shape {shapes}."
        )
    if lengths.dtype in (np.uint32, np.uint64):
        widest = jax.dtypes.canonicalize_dtype(np.int64)
        largest = min(np.iinfo(widest).max, np.iinfo(lengths.dtype).max)
        return jnp.minimum(lengths, largest).astype(widest)
    return lengths if lengths.dtype == np.int64 else lengths.astype(np.int32)
