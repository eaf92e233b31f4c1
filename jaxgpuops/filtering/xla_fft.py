"""Correlation by XLA's FFT: a product of whole spectra. It is the fused kernels' reference."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.filtering.boundary import extend
from pallas_kernels import team
from pallas_kernels.filtering.problem import Window, output_size


@functools.cache
def fast_length(least: int) -> int:
    """An even length from `least` on, with no prime factor above 5."""
    if (power := 1 << (least - 1).bit_length()) <= 1.1 * least:
        return power  # On a GPU these take about a third less time for each element.
    powers = range(least.bit_length())
    odd_parts = (3**a * 5**b for a, b in itertools.product(powers, powers))
    return min(odd << max(1, (team.ceil_div(least, odd) - 1).bit_length()) for odd in odd_parts)


class Cycle(NamedTuple):
    """How an axis is transformed."""

    length: int
    extends: bool  # Whether the data needs a copy with its margins.
    first: int  # Where the outputs start.
    shift: int = 0  # By how much the reversed filter is rotated back.


def cycle_of(size: int, taps: int, window: Window, zero_fill: bool) -> Cycle:
    low, high, boundary = window
    if window.repeats_data and boundary == "wrap" and size > 1:
        return Cycle(size, False, 0, (taps - 1 - low) % size)
    # The zeros that round a length up can serve as both margins.
    if zero_fill and not window.repeats_data and 0 <= low < taps and 0 <= high < taps:
        return Cycle(fast_length(max(size + max(low, high), taps)), False, taps - 1 - low)
    return Cycle(fast_length(max(size + low + high, taps)), True, taps - 1)


def cycles_of(
    shape: Sequence[int], taps: Sequence[int], windows: Sequence[Window | None], zero_fill: bool
) -> dict[int, Cycle]:
    """For each axis with several taps and several outputs, counted from the end."""
    axes = enumerate(zip(shape, taps, windows, strict=True), -len(shape))
    return {
        axis: cycle_of(size, count, window, zero_fill)
        for axis, (size, count, window) in axes
        if window and 1 not in (count, output_size(size, count, window))
    }


def _transform(x: jax.Array, cycles: Mapping[int, Cycle]) -> jax.Array:
    forward = jnp.fft.fftn if team.is_complex(x.dtype) else jnp.fft.rfftn
    return forward(x, [cycle.length for cycle in cycles.values()], list(cycles))


def spectrum_of(kernel: jax.Array, cycles: Mapping[int, Cycle], dtype: np.dtype) -> jax.Array:
    kernel = jnp.flip(kernel.astype(dtype), list(cycles))
    for axis, (length, _, _, shift) in cycles.items():
        rows = jnp.moveaxis(kernel, axis, -1)
        if shift or rows.shape[-1] > length:  # Taps a whole period apart meet the same element.
            margins = -shift % length, (shift - rows.shape[-1]) % length
            rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [margins])
            periods = rows.reshape(*rows.shape[:-1], rows.shape[-1] // length, length)
            kernel = jnp.moveaxis(periods.sum(-2), -1, axis)
    return _transform(kernel, cycles)


def correlate(
    x: jax.Array,
    kernel: jax.Array,
    windows: Sequence[Window | None],
    fill: np.ndarray,
    spectrum: jax.Array | None = None,
) -> jax.Array:
    """Computes in `fill`'s type, and returns that type. No array is empty."""
    shape = tuple(map(output_size, x.shape, kernel.shape, windows))
    cycles = cycles_of(x.shape, kernel.shape, windows, not fill)
    margins = [
        None if axis in cycles and not cycles[axis].extends else window
        for axis, window in enumerate(windows, -x.ndim)
    ]
    x = extend(x.astype(fill.dtype), margins, fill)
    summed = [axis for axis, window in enumerate(windows) if window and shape[axis] == 1]
    if not cycles:
        return (x * kernel.astype(fill.dtype)).sum(summed, keepdims=True)

    spectrum = spectrum_of(kernel, cycles, fill.dtype) if spectrum is None else spectrum
    product = (_transform(x, cycles) * spectrum).sum(summed, keepdims=True)
    inverse = jnp.fft.ifftn if team.is_complex(fill.dtype) else jnp.fft.irfftn
    result = inverse(product, [cycle.length for cycle in cycles.values()], list(cycles))
    # Only periodic data has more outputs than its length.
    more = [
        Window(0, n - m, "wrap") if a in cycles and n > m else None
        for a, (n, m) in enumerate(zip(shape, result.shape, strict=True), -x.ndim)
    ]
    first = [cycles[axis].first if axis in cycles else 0 for axis in range(-x.ndim, 0)]
    last = [start + size for start, size in zip(first, shape, strict=True)]
    return lax.slice(extend(result, more, fill), first, last)
