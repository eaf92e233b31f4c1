"""Runs a rank filter in SciPy's arithmetic: the types of `cval`, a structure and the result."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import wide
from jaxgpuops.filtering.rank import primitive
from jaxgpuops.ndimage import arithmetic
from jaxgpuops.ndimage.arguments import Job
from jaxgpuops.ndimage.arithmetic import in_type, is_inexact
from jaxgpuops.ndimage.neighbourhood import Neighbourhood
from pallas_kernels.filtering.problem import Window
from pallas_kernels.filtering.rank.problem import Footprint, box_of

LOWEST, HIGHEST = 0, -1
MOST_PLACES = 2**22  # In the box around a window, except for the plain extreme of a whole box.

Filter = Callable[..., jax.Array]  # Of the image, a footprint, and perhaps a height for each tap.


def select(job: Job, around: Neighbourhood, rank: int, flip: bool = False) -> jax.Array:
    """The element of this rank in each window. With `flip`, the window is a dilation's.

    A structure is subtracted before the `LOWEST` is taken, and added before the `HIGHEST`.
    """
    image, structure = job.image, around.structure
    footprint, windows = _layout(job, around, rank, flip)
    cval = job.cval if any(w.low + w.high and not w.repeats_data for w in windows.values()) else 0
    if (wider := _wider_type(job, cval, structure is not None)) != image.dtype:
        with wide.enabled_for(wider):
            return select(job.on(image.astype(wider)), around, rank, flip)

    def filtered(x: jax.Array, footprint: Footprint, heights: Any = None) -> jax.Array:
        fill = _fill(cval, image.dtype)
        return primitive.select(x, fill, footprint, windows, rank, job.implementation, heights)

    if structure is None:
        return arithmetic.cast(filtered(image, footprint), job.dtype)
    heights = (structure.ravel()[::-1] if flip else structure.ravel())[footprint.mask.ravel()]
    sign = -1 if rank == LOWEST else 1
    if is_inexact(image.dtype):
        heights = sign * jnp.asarray(in_type(heights, image.dtype))
        return arithmetic.cast(filtered(image, footprint, heights), job.dtype)
    return _with_integer_sums(job, filtered, footprint, heights, sign)


def _layout(
    job: Job, around: Neighbourhood, rank: int, flip: bool
) -> tuple[Footprint, dict[int, Window]]:
    """The footprint's axes meet the windows' in ascending order."""
    footprint, windows = around.footprint, around.windows(job, flip)
    is_extreme = rank in (LOWEST, HIGHEST) and around.structure is None
    if footprint.is_box and is_extreme:
        windows = {a: _shortened(w, job.image.shape[a]) for a, w in windows.items()}
    elif math.prod(footprint.shape) > MOST_PLACES:
        raise ValueError(
            f"The size or footprint has shape {footprint.shape}, and may have 2**22 elements; use "
            "a smaller window."
        )
    if footprint.is_box:
        return Footprint(box_of([windows[a] for a in sorted(windows)])), windows
    return Footprint.of(np.flip(footprint.mask)) if flip else footprint, windows


def _shortened(window: Window, size: int) -> Window:
    """With the same elements, in the same order of first appearance. A far margin only repeats."""
    if not window.low + window.high:
        return window
    period = max({"wrap": size, "mirror": 2 * size - 2}.get(window.boundary, 2 * size), 1)
    low = min(window.low, period + window.low % period)
    return Window(low, min(window.high, period), window.boundary)


def _wider_type(job: Job, cval: Any, has_structure: bool) -> np.dtype:
    """The image's, unless that is an integer that would lose what the result can hold."""
    dtype = job.image.dtype
    if is_inexact(dtype):
        return dtype
    if is_inexact(job.dtype):
        return arithmetic.float_type(job) if has_structure or not _holds(dtype, cval) else dtype
    both = np.promote_types(dtype, job.dtype)
    return dtype if has_structure or _holds(dtype, cval) or is_inexact(both) else both


def _ends(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _holds(dtype: np.dtype, cval: Any) -> bool:
    if isinstance(cval, jax.core.Tracer):
        return not is_inexact(cval.dtype) and np.can_cast(cval.dtype, dtype)
    low, high = _ends(dtype)
    return low <= cval <= high and cval == int(cval)


def _fill(cval: Any, dtype: np.dtype) -> Any:
    """An integer stops at its type's ends, which keeps its order among the elements."""
    if is_inexact(dtype):
        return in_type(cval, dtype)
    low, high = _ends(dtype)
    if isinstance(cval, jax.core.Tracer):
        if is_inexact(cval.dtype):  # JAX's cast stops at the ends itself.
            return cval >= 1 if dtype == np.bool_ else cval.astype(dtype)
        ends = np.array(
            [max(low, _ends(cval.dtype)[0]), min(high, _ends(cval.dtype)[1])], cval.dtype
        )
        return jnp.clip(cval, *ends).astype(dtype)
    if math.isnan(cval):
        raise ValueError(f"cval=nan does not fit in {dtype}; use a number, or a float output.")
    return np.array(int(min(max(cval, low), high)), dtype)


def _with_integer_sums(
    job: Job, filtered: Filter, footprint: Footprint, heights: Any, sign: int
) -> jax.Array:
    """SciPy adds the first tap's height in double. It truncates the others, and their sums wrap."""
    if isinstance(heights, np.ndarray) and not np.isfinite(heights).all():
        raise ValueError(
            f"structure is not finite, and input has dtype {job.image.dtype}; use a footprint to "
            "leave places out, or a float output."
        )
    x = job.image.astype(np.uint8) if job.image.dtype == np.bool_ else job.image
    is_traced = isinstance(heights, jax.core.Tracer)
    whole = (arithmetic.cast if is_traced else in_type)(heights, x.dtype)
    whole = jnp.asarray(whole) if sign > 0 else jnp.negative(whole)
    if x.dtype.itemsize == 8:  # A double would lose its low bits.
        return arithmetic.cast(filtered(x, footprint, whole), job.dtype)
    first, others = np.zeros(footprint.shape, bool), footprint.mask
    first.flat[others.argmax()] = True
    with wide.enabled_for(double := np.dtype(np.float64)):
        best = filtered(x, Footprint.of(first)).astype(double) + sign * heights[0].astype(double)
        if footprint.count > 1:
            rest = filtered(x, Footprint.of(others & ~first), whole[1:]).astype(double)
            best = jnp.maximum(best, rest) if sign > 0 else jnp.minimum(best, rest)
        return arithmetic.cast(best, job.dtype)
