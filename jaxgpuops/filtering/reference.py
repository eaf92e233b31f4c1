"""Correlation in plain lax: extend the data, then sum its shifted slices.

`lax.conv` would not do: it lacks integers on a GPU, and is slow with a single channel.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.filtering.boundary import extend
from pallas_kernels.filtering.problem import ABSENT, Sparse, Window, output_size

UNROLLED_TAPS = 64  # Slices that XLA fuses into one pass. More are slow to compile.


def unrolling(taps: Sequence[int]) -> int:
    """The taps in one turn of a loop over a filter of this shape."""
    if math.prod(taps) <= UNROLLED_TAPS:
        return math.prod(taps)
    # Each tap's corner takes a division for each axis, and many of those are slow to compile.
    return UNROLLED_TAPS // 4 if sum(count > 1 for count in taps) <= 3 else 1


def correlate(
    x: jax.Array,
    kernel: jax.Array,
    windows: Sequence[Window | None],
    fill: np.ndarray,
    sparse: Sparse = None,
) -> jax.Array:
    """Sums in `fill`'s type, and returns that type."""
    shape = tuple(map(output_size, x.shape, kernel.shape, windows))
    if 0 in (*shape, *kernel.shape):
        return jnp.zeros(shape, fill.dtype)
    sliding = [axis for axis, window in enumerate(windows) if window]
    taps, outputs = (tuple(s[axis] for axis in sliding) for s in (kernel.shape, shape))
    present = None
    if any(window and window.boundary == ABSENT for window in windows):
        ones = jnp.ones([size if axis in sliding else 1 for axis, size in enumerate(x.shape)], bool)
        present = extend(ones, windows, np.zeros((), bool))
    x, kernel = extend(x.astype(fill.dtype), windows, fill), kernel.astype(fill.dtype)

    def cut(
        array: jax.Array, start: jax.Array, grid: Sequence[int], sizes: Sequence[int]
    ) -> jax.Array:
        """The box of `sizes` on the sliding axes, whose corner is at a flat index into `grid`."""
        corner, box = [jnp.zeros_like(start)] * array.ndim, list(array.shape)
        for axis, count, size in reversed(list(zip(sliding, grid, sizes, strict=True))):
            start, corner[axis] = start // count, start % count
            box[axis] = size
        return lax.dynamic_slice(array, corner, box, allow_negative_indices=False)

    def products(weights: jax.Array, *box: Any) -> jax.Array:
        data = cut(x, *box)
        terms = data * weights
        if sparse:
            terms = jnp.where((data if sparse == "data" else weights) == 0, 0, terms)
        return terms if present is None else jnp.where(cut(present, *box), terms, 0)

    def one_output(output: jax.Array) -> jax.Array:
        return products(kernel, output, outputs, taps).sum(sliding, dtype=x.dtype)

    def add_tap(tap: jax.Array, total: jax.Array) -> jax.Array:
        return total + products(cut(kernel, tap, taps, [1] * len(taps)), tap, taps, outputs)

    # Loop over whichever are fewer. Taps are symbolic where an export sums over its batch.
    tap_count, output_count = math.prod(taps), math.prod(outputs)
    if not isinstance(tap_count, int) or (
        isinstance(output_count, int) and tap_count > max(output_count, UNROLLED_TAPS)
    ):
        sums = lax.map(one_output, jnp.arange(output_count))
        return jnp.moveaxis(sums.reshape(outputs + sums.shape[1:]), range(len(sliding)), sliding)
    return lax.fori_loop(0, tap_count, add_tap, jnp.zeros(shape, x.dtype), unroll=unrolling(taps))
