"""Phrases a filter, whose arguments a public function has checked, as one correlation."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core import wide
from jaxgpuops._core.choice import Implementation
from jaxgpuops.filtering.method import Method
from jaxgpuops.filtering.primitive import Windows, correlation, encode_fill
from pallas_kernels.filtering.problem import Sparse, Window
from pallas_kernels.team import sum_type


def slide(
    x: jax.Array,
    kernel: jax.Array,
    flip: bool,
    axes: tuple[int, ...],
    windows: Mapping[int, Window],
    fill: np.ndarray | jax.Array,
    dtype: np.dtype,
    method: Method,
    implementation: Implementation,
    sparse: Sparse = None,
) -> jax.Array:
    """Axis `i` of `kernel` meets `axes[i]` of `x`: it slides there if that axis has a window, and
    otherwise broadcasts. The kernel is flipped, or else conjugated.
    """
    # An axis of one tap is a batch axis, and as one it may be sharded or symbolic.
    windows = {axis: w for axis, w in windows.items() if kernel.shape[axes.index(axis)] != 1}
    by_axis = tuple(map(windows.get, range(x.ndim)))
    sums = sum_type(x.dtype, kernel.dtype, dtype)
    if widens := sums.kind != "i" and _has_wide_integers(x, kernel):
        sums = np.result_type(sums, np.float64)
    if method == "fft":  # There is no kernel to plan, or to miss.
        implementation = "reference"
    with wide.enabled_for(sums):
        if isinstance(fill, jax.Array):
            x, by_axis = _padded(x.astype(sums), by_axis, fill.astype(sums))
            fill = np.zeros((), dtype)
        options = encode_fill(fill), dtype, method, implementation, sparse
        return _correlate(
            x, kernel.astype(sums) if widens else kernel, flip, axes, by_axis, *options
        )


def _has_wide_integers(x: jax.Array, kernel: jax.Array) -> bool:
    """Whether the signal has low bits that float32 would lose. A list of taps is no such signal."""
    is_second_signal = isinstance(x.size + kernel.size, int) and kernel.size >= x.size
    return wide.is_wide_integer(x.dtype) or (
        is_second_signal and wide.is_wide_integer(kernel.dtype)
    )


def _padded(x: jax.Array, windows: Windows, fill: jax.Array) -> tuple[jax.Array, Windows]:
    """A traced fill is data, with a derivative of its own, so it takes a padded copy."""
    filled = {axis: w for axis, w in enumerate(windows) if w and not w.repeats_data}
    margins = [(w.low, w.high, 0) if w else (0, 0, 0) for w in map(filled.get, range(x.ndim))]
    inside = lax.pad(jnp.ones_like(x, bool), False, margins)
    rest = tuple(Window(0, 0, "constant") if a in filled else w for a, w in enumerate(windows))
    return jnp.where(inside, lax.pad(x, x.dtype.type(0), margins), fill), rest


@functools.partial(jax.jit, static_argnums=range(2, 10), inline=True)
def _correlate(
    x: jax.Array,
    kernel: jax.Array,
    flip: bool,
    axes: tuple[int, ...],
    windows: Windows,
    fill: str,
    dtype: np.dtype,
    method: Method,
    implementation: Implementation,
    sparse: Sparse,
) -> jax.Array:
    sliding = [i for i, axis in enumerate(axes) if windows[axis]]
    kernel = lax.rev(kernel, sliding) if flip else jnp.conj(kernel)
    batch_axes = [axis for axis in range(x.ndim) if axis not in axes]
    kernel = jnp.expand_dims(kernel.transpose(np.argsort(axes).tolist()), batch_axes)
    params = {"windows": windows, "fill": fill, "dtype": dtype, "method": method, "sparse": sparse}
    return correlation(x, kernel, implementation=implementation, **params)[0]
