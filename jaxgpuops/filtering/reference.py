"""Correlation in plain lax: extend the data, then sum its shifted slices.

`lax.conv` would not do: it lacks integers on a GPU, and is slow with a single channel.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.filtering.boundary import extend
from pallas_kernels.filtering.problem import Window, output_size

UNROLLED_TAPS = 64  # Slices that XLA fuses into one pass. More are slow to compile.


def correlate(
    x: jax.Array, kernel: jax.Array, windows: Sequence[Window | None], fill: np.ndarray
) -> jax.Array:
    """Sums in `fill`'s type, and returns that type."""
    shape = tuple(map(output_size, x.shape, kernel.shape, windows))
    if 0 in (*shape, *kernel.shape):
        return jnp.zeros(shape, fill.dtype)
    x, kernel = extend(x.astype(fill.dtype), windows, fill), kernel.astype(fill.dtype)
    sliding = [axis for axis, window in enumerate(windows) if window]
    taps, outputs = (tuple(s[axis] for axis in sliding) for s in (kernel.shape, shape))

    def cut(
        array: jax.Array, flat_start: jax.Array, starts: Sequence[int], sizes: Sequence[int]
    ) -> jax.Array:
        """The box of `sizes` on the sliding axes, at a flat index into the shape `starts`."""
        corner, box = [jnp.zeros_like(flat_start)] * array.ndim, list(array.shape)
        for axis, count, size in reversed(list(zip(sliding, starts, sizes, strict=True))):
            flat_start, corner[axis] = flat_start // count, flat_start % count
            box[axis] = size
        return lax.dynamic_slice(array, corner, box, allow_negative_indices=False)

    tap_count, output_count = math.prod(taps), math.prod(outputs)
    if isinstance(output_count, int) and (
        not isinstance(tap_count, int) or tap_count > max(output_count, UNROLLED_TAPS)
    ):
        # Few outputs, as in a filter's gradient: each is one long sum.
        sums = lax.map(
            lambda o: (cut(x, o, outputs, taps) * kernel).sum(sliding, dtype=x.dtype),
            jnp.arange(output_count),
        )
        return jnp.moveaxis(sums.reshape(outputs + sums.shape[1:]), range(len(sliding)), sliding)

    def add_tap(tap: jax.Array, total: jax.Array) -> jax.Array:
        return total + cut(x, tap, taps, outputs) * cut(kernel, tap, taps, [1] * len(taps))

    unroll = tap_count if tap_count <= UNROLLED_TAPS else UNROLLED_TAPS // 4
    return lax.fori_loop(0, tap_count, add_tap, jnp.zeros(shape, x.dtype), unroll=unroll)
