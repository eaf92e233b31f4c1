"""Phrases a filter, whose arguments a public function has checked, as one correlation."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.choice import Implementation
from jaxgpuops.filtering.method import Method
from jaxgpuops.filtering.primitive import Windows, correlation, encode_fill
from pallas_kernels.filtering.problem import Window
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
) -> jax.Array:
    """Axis `i` of `kernel` meets `axes[i]` of `x`: it slides there if that axis has a window, and
    otherwise broadcasts. The kernel is flipped, or else conjugated.
    """
    # An axis of one tap is a batch axis, and as one it may be sharded or symbolic.
    windows = {axis: w for axis, w in windows.items() if kernel.shape[axes.index(axis)] != 1}
    by_axis = tuple(map(windows.get, range(x.ndim)))
    if isinstance(fill, jax.Array):
        # A traced fill is data, with a derivative of its own, so it takes a padded copy.
        wide = sum_type(x.dtype, kernel.dtype, dtype)
        filled = {axis: w for axis, w in windows.items() if not w.repeats_data}
        margins = [(w.low, w.high, 0) if w else (0, 0, 0) for w in map(filled.get, range(x.ndim))]
        inside = lax.pad(jnp.ones_like(x, bool), False, margins)
        x = jnp.where(inside, lax.pad(x.astype(wide), wide.type(0), margins), fill.astype(wide))
        by_axis = tuple(
            Window(0, 0, "constant") if a in filled else w for a, w in enumerate(by_axis)
        )
        fill = np.zeros((), dtype)
    if method == "fft":  # There is no kernel to plan, or to miss.
        implementation = "reference"
    options = encode_fill(fill), dtype, method, implementation
    return _correlate(x, kernel, flip, axes, by_axis, *options)


@functools.partial(jax.jit, static_argnums=range(2, 9), inline=True)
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
) -> jax.Array:
    sliding = [i for i, axis in enumerate(axes) if windows[axis]]
    kernel = lax.rev(kernel, sliding) if flip else jnp.conj(kernel)
    batch_axes = [axis for axis in range(x.ndim) if axis not in axes]
    kernel = jnp.expand_dims(kernel.transpose(np.argsort(axes).tolist()), batch_axes)
    params = {"windows": windows, "fill": fill, "dtype": dtype, "method": method}
    return correlation(x, kernel, implementation=implementation, **params)[0]
