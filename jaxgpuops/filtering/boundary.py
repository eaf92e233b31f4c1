"""Extends data by a boundary, and the transpose of that: folding the margins back onto the data.

Both use only slices and sums. A scatter would add in a different order on every GPU run.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.filtering.problem import Window


def _period(x: jax.Array, axis: int, boundary: str) -> jax.Array:
    """One period of the endless extension, starting at the data's first element."""
    if boundary == "wrap":
        return x
    skipped = int(boundary == "mirror")
    back = lax.slice_in_dim(x, skipped, x.shape[axis] - skipped, axis=axis)
    return lax.concatenate([x, lax.rev(back, [axis])], axis)


def _margins(x: jax.Array, axis: int, window: Window) -> list[jax.Array]:
    """What lies before the data along an axis, and what lies after it."""
    size, (low, high, boundary) = x.shape[axis], window
    if boundary == "nearest" or size == 1:
        first, last = (lax.slice_in_dim(x, i, i + 1, axis=axis) for i in (0, size - 1))
        return [jnp.repeat(first, low, axis), jnp.repeat(last, high, axis)]
    # Only the ends matter. Dropping the middle keeps the transposes of these steps small.
    reach = max(low, high) + 1
    if isinstance(size, int) and size > 2 * reach:
        x = lax.concatenate(jnp.split(x, [reach, size - reach], axis)[::2], axis)
    period = _period(x, axis, boundary)
    start = -low % period.shape[axis]
    end = start + low + x.shape[axis] + high
    copies = [-(-end // period.shape[axis]) if a == axis else 1 for a in range(x.ndim)]
    endless = jnp.tile(period, copies)
    return [
        lax.slice_in_dim(endless, a, b, axis=axis)
        for a, b in ((start, start + low), (end - high, end))
    ]


def extend(x: jax.Array, windows: Sequence[Window | None], fill: np.ndarray) -> jax.Array:
    constant = [(0, 0, 0)] * x.ndim
    for axis, window in enumerate(windows):
        if window and window.repeats_data:
            before, after = _margins(x, axis, window)
            x = lax.concatenate([before, x, after], axis)
        elif window:
            constant[axis] = window.low, window.high, 0
    return lax.pad(x, fill, constant)


def fold(extended: jax.Array, windows: Sequence[Window | None]) -> jax.Array:
    """The transpose of `extend` along the axes whose boundary repeats the data."""
    repeating = [w if w and w.repeats_data else None for w in windows]
    if not any(repeating):
        return extended
    zero = np.zeros((), extended.dtype)
    data = lax.pad(extended, zero, [(-w.low, -w.high, 0) if w else (0, 0, 0) for w in repeating])
    return jax.linear_transpose(lambda x: extend(x, repeating, zero), data)(extended)[0]
