"""Correlation by XLA's FFT: a product of spectra, long enough that no output wraps around."""

import functools
import itertools
from collections.abc import Sequence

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


def _pads_itself(window: Window, taps: int, fill: np.ndarray) -> bool:
    """Whether the zeros that round a transform's length up can serve as both margins."""
    return not (window.repeats_data or fill) and all(0 <= n < taps for n in window[:2])


def transform_lengths(
    shape: Sequence[int], taps: Sequence[int], windows: Sequence[Window | None], fill: np.ndarray
) -> dict[int, int]:
    """For each axis that needs a transform: those with several taps and several outputs."""
    lengths = {}
    for axis, (size, count, window) in enumerate(zip(shape, taps, windows, strict=True)):
        if window and 1 not in (count, output_size(size, count, window)):
            margins = (max if _pads_itself(window, count, fill) else sum)(window[:2])
            lengths[axis] = fast_length(max(size + margins, count))
    return lengths


def correlate(
    x: jax.Array, kernel: jax.Array, windows: Sequence[Window | None], fill: np.ndarray
) -> jax.Array:
    """Computes in `fill`'s type, and returns that type. No array is empty."""
    shape = tuple(map(output_size, x.shape, kernel.shape, windows))
    lengths = transform_lengths(x.shape, kernel.shape, windows, fill)
    axes, sizes = list(lengths), list(lengths.values())
    margins, first = list(windows), [0] * x.ndim
    for axis in axes:
        window, first[axis] = windows[axis], kernel.shape[axis] - 1
        if window and _pads_itself(window, kernel.shape[axis], fill):
            margins[axis], first[axis] = None, first[axis] - window.low
    x, kernel = extend(x.astype(fill.dtype), margins, fill), kernel.astype(fill.dtype)
    summed = [axis for axis, window in enumerate(windows) if window and shape[axis] == 1]
    if not axes:
        return (x * kernel).sum(summed, keepdims=True)

    real = not team.is_complex(fill.dtype)
    forward, inverse = (jnp.fft.rfftn, jnp.fft.irfftn) if real else (jnp.fft.fftn, jnp.fft.ifftn)
    product = forward(x, sizes, axes) * forward(lax.rev(kernel, axes), sizes, axes)
    full = inverse(product.sum(summed, keepdims=True), sizes, axes)
    return lax.slice(full, first, [start + size for start, size in zip(first, shape, strict=True)])
