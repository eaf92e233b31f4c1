"""`mask_padding`."""

import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import as_array, as_axes, as_fill
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops.padding.primitive import masking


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
    widest = jax.dtypes.canonicalize_dtype(np.int64)

    def clamped(leaf: Any) -> Any:
        on_host = isinstance(leaf, int | np.ndarray | np.integer)
        wide = on_host and np.asarray(leaf).dtype in (np.int64, np.uint64)
        return np.clip(leaf, 0, np.iinfo(widest).max).astype(widest) if wide else leaf

    lengths = as_array("lengths", jax.tree.map(clamped, value))
    if lengths.size and not jnp.issubdtype(lengths.dtype, np.integer):
        raise TypeError(f"lengths has dtype {lengths.dtype}; pass integers.")
    if lengths.ndim > axis or lengths.shape != x.shape[: lengths.ndim]:
        shapes = " or ".join(str(x.shape[:j]) for j in range(axis + 1))
        raise ValueError(
            f"lengths has shape {lengths.shape}, but x has shape {x.shape} and axis is {axis}; "
            f"use shape {shapes}."
        )
    if lengths.dtype in (np.uint32, np.uint64):
        largest = min(np.iinfo(widest).max, np.iinfo(lengths.dtype).max)
        return jnp.minimum(lengths, largest).astype(widest)
    return lengths if lengths.dtype == np.int64 else lengths.astype(np.int32)
