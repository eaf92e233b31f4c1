"""Runs filters in SciPy's arithmetic, which sums in double and then casts to the result's type.

Whole numbers are summed exactly instead, as integers that wrap around as that cast does. Other sums
are floats, truncated if the result is an integer. Around integers those floats have 64 bits,
whatever `jax_enable_x64` says, unless 32 are known to be enough.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core import wide
from jaxgpuops.filtering import stencil
from jaxgpuops.filtering.separable import separable
from jaxgpuops.filtering.slide import slide
from jaxgpuops.ndimage.arguments import Job
from pallas_kernels import team
from pallas_kernels.filtering.problem import Sparse, Window

LONGEST_EXACT_MEAN = 2**15 - 1  # Sums of that many remainders, or 16-bit values, fit in 32 bits.
MOST_BYTE_TAPS = 128  # Float32 sums that many bytes to within a 500th of a unit.


class AxisFilter(NamedTuple):
    """A correlation along one axis."""

    axis: int
    weights: Any
    window: Window


def is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, np.inexact)


def _is_whole(values: Any) -> bool:
    if isinstance(values, jax.core.Tracer):
        return not is_inexact(values.dtype)
    values = np.asarray(values)
    return values.dtype.kind in "biu" or bool(
        np.all((abs(values) < np.float64(2**63)) & (np.real(values) // 1 == values))
    )


def float_type(job: Job, taps: float = math.inf) -> np.dtype:
    """Float32, unless that would lose bits of the image, or truncate to the wrong integer."""
    image, result = team.part_type(job.image.dtype), team.part_type(job.dtype)
    if is_inexact(result):
        is_enough = not wide.is_wide_integer(image) and max(image.itemsize, result.itemsize) <= 4
    else:
        is_enough = image.itemsize == result.itemsize == 1 and taps <= MOST_BYTE_TAPS
    return np.dtype(np.float32 if is_enough else np.float64)


def cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """As C casts on a PC: towards zero, and around the ends of a narrow or unsigned integer."""
    if is_inexact(dtype) or x.dtype == dtype:
        return x.astype(dtype)
    if dtype.itemsize < 4:
        x = x.astype(np.int32)
        return (x.astype(np.uint8) if dtype == np.bool_ else x).astype(dtype)
    if dtype.kind == "u" and is_inexact(x.dtype):
        return jnp.where(x < 0, x.astype(dtype.name[1:]).astype(dtype), x.astype(dtype))
    return x.astype(dtype)


def in_type(values: Any, dtype: np.dtype) -> Any:
    if isinstance(values, jax.core.Tracer):
        return values.astype(dtype)
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype if is_inexact(dtype) else np.int64).astype(dtype)


def _cval(job: Job, windows: Iterable[Window]) -> Any:
    """Zero if nothing reads it."""
    return job.cval if any(w.boundary == "constant" and w.low + w.high for w in windows) else 0


def _types(job: Job, weights: Sequence[Any], cval: Any) -> tuple[np.dtype, np.dtype]:
    """What to sum in, and what the last kernel writes."""
    dtype = job.dtype
    integers = not (is_inexact(dtype) or is_inexact(job.image.dtype))
    if integers and all(map(_is_whole, [*weights, cval])):
        return team.sum_type(dtype), np.dtype(np.uint8) if dtype == np.bool_ else dtype
    sums = float_type(job, sum(map(np.size, weights)))
    if any(map(np.iscomplexobj, weights)):
        return np.result_type(sums, np.complex64), dtype
    return sums, team.part_type(dtype) if is_inexact(dtype) else sums


def correlate(
    job: Job,
    weights: Any,
    windows: Mapping[int, Window],
    flip: bool = False,
    skips_zeros: bool = False,
) -> jax.Array:
    """The weights have an axis for each window. They are flipped, or else conjugated."""
    if team.is_complex(job.image.dtype) and not np.iscomplexobj(weights):
        return _by_parts(job, lambda part: correlate(part, weights, windows, flip, skips_zeros))
    cval = _cval(job, windows.values())
    sums, written = _types(job, [weights], cval)
    sparse = _sparse(job, [weights], cval, sums) if skips_zeros else None
    with wide.enabled_for(sums):
        values = in_type(weights, sums)
        if skips_zeros and isinstance(values, np.ndarray):
            box = np.flip(values) if flip else values.conj()
            if taps := stencil.sparse_taps(job.image, box, windows):
                x = _stencil(job, box, taps, windows, cval, written)
                return _as_result(x, [weights], job.dtype)
        x = _slide(job, values, windows, cval, written, sparse, flip)
        return _as_result(x, [weights], job.dtype)


def laplacian(job: Job, windows: Mapping[int, Window]) -> jax.Array | None:
    """The sum of second differences in one pass, unless SciPy would truncate each by itself."""
    if team.is_complex(job.image.dtype):
        return _by_parts(job, lambda part: laplacian(part, windows))
    cval, shape = _cval(job, windows.values()), (3,) * len(windows)
    sums, written = _types(job, [np.array([1, -2, 1])], cval)
    if not is_inexact(job.dtype) and (is_inexact(sums) or job.dtype == np.bool_):
        return None
    # The centre comes once for each axis, so that a flat region sums to exactly zero.
    centre = math.prod(shape) // 2
    taps = tuple(centre + side * step for step in team.strides_of(shape) for side in (-1, 0, 1))
    box = np.ones(shape, sums)
    box.flat[centre] = -2
    with wide.enabled_for(sums):
        return cast(_stencil(job, box, taps, windows, cval, written), job.dtype)


def _stencil(
    job: Job,
    box: np.ndarray,
    taps: tuple[int, ...],
    windows: Mapping[int, Window],
    cval: Any,
    dtype: np.dtype,
) -> jax.Array:
    fill = in_type(cval, box.dtype)
    return stencil.stencil(job.image, box, taps, windows, fill, dtype, job.implementation)


def _sparse(job: Job, filters: Sequence[Any], cval: Any, sums: np.dtype) -> Sparse:
    """Skipping costs time, and changes nothing unless a zero can meet a NaN or an infinity."""
    has_zeros = any(isinstance(f, jax.core.Tracer) or not np.all(f) for f in filters)
    has_finite_cval = not isinstance(cval, jax.core.Tracer) and np.isfinite(cval)
    is_finite = has_finite_cval and not is_inexact(job.image.dtype)
    return "filter" if has_zeros and is_inexact(sums) and not is_finite else None


def _as_result(x: jax.Array, filters: Sequence[Any], dtype: np.dtype) -> jax.Array:
    """Keeps rounding from leaving a whole sum, such as a flat region's mean, just short."""
    if is_inexact(x.dtype) and not is_inexact(dtype):
        share = sum(_shortfall(weights, x.dtype) for weights in filters)
        x += jnp.clip(x * in_type(share, x.dtype), -0.49, 0.49)
    return cast(x, dtype)


def _shortfall(weights: Any, sums: np.dtype) -> Any:
    """The most that rounding takes from a flat region's sum, as a share of it."""
    given = weights.dtype if is_inexact(weights.dtype) else sums
    xp: Any = jnp if isinstance(weights, jax.core.Tracer) else np
    weights = lax.stop_gradient(weights).astype(sums) if xp is jnp else weights.astype(float)
    with np.errstate(invalid="ignore"):
        total, magnitude = weights.sum(), abs(weights).sum()
        cancellation = xp.fmax(magnitude / xp.maximum(abs(total), 1), 1)
    # Weights that were meant to sum to one may have been rounded to less.
    allowance = 4 * min(_epsilon(given), _epsilon(np.float32)) * magnitude
    missing = xp.where((total < 1) & (1 - total <= allowance), 1 - total, 0)
    return missing + (weights.size + 4) * _epsilon(sums) / 2 * cancellation


def _epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def _slide(
    job: Job,
    weights: Any,
    windows: Mapping[int, Window],
    cval: Any,
    dtype: np.dtype,
    sparse: Sparse,
    flip: bool = False,
) -> jax.Array:
    fill, axes = in_type(cval, weights.dtype), tuple(windows)
    how = job.implementation
    return slide(job.image, weights, flip, axes, windows, fill, dtype, "direct", how, sparse)


def _by_parts(job: Job, real_filter: Callable[[Job], Any]) -> jax.Array:
    """Half the products of a complex filter, and an infinite part leaves the other one alone."""
    dtype, rest = team.part_type(job.dtype), job.implementation
    real = real_filter(Job(job.image.real, dtype, job.cval.real, rest))
    return lax.complex(real, real_filter(Job(job.image.imag, dtype, job.cval.imag, rest)))


def in_turn(
    job: Job, passes: Sequence[AxisFilter], averages: bool = False, skips_zeros: bool = False
) -> jax.Array:
    """Runs passes of real weights along different axes, in one launch where the order is free.

    `averages` says that each gives a weighted mean, which can't leave an integer type's range. An
    integer result is then truncated once, and not after every pass.
    """
    if team.is_complex(job.image.dtype):
        return _by_parts(job, lambda part: in_turn(part, passes, averages, skips_zeros))
    if not passes:
        return cast(job.image, job.dtype)
    cval = _cval(job, (step.window for step in passes))
    filters = [step.weights for step in passes]
    sums, written = _types(job, filters, cval)
    if is_inexact(sums) and not (is_inexact(job.dtype) or averages):
        for axis, weights, window in passes:
            job = job.on(correlate(job, weights, {axis: window}, skips_zeros=skips_zeros))
        return job.image
    sparse = _sparse(job, filters, cval, sums) if skips_zeros else None
    with wide.enabled_for(sums):
        x = _unrounded_passes(job, passes, cval, sums, written, sparse)
        return _as_result(x, filters, job.dtype)


def _unrounded_passes(
    job: Job,
    passes: Sequence[AxisFilter],
    cval: Any,
    sums: np.dtype,
    written: np.dtype,
    sparse: Sparse,
) -> jax.Array:
    x = job.image
    if isinstance(cval, jax.core.Tracer) or cval != 0:  # Each pass then extends the last's result.
        for step in passes:
            dtype = written if step is passes[-1] else sums
            x = _slide(
                job.on(x),
                in_type(step.weights, sums),
                {step.axis: step.window},
                cval,
                dtype,
                sparse,
            )
    else:
        by_axis = {step.axis: step for step in passes}
        filters = [
            in_type(by_axis[axis].weights, sums).reshape(np.where(np.arange(x.ndim) == axis, -1, 1))
            for axis in sorted(by_axis)
        ]
        windows = tuple(by_axis[a].window if a in by_axis else None for a in range(x.ndim))
        x = separable(x, filters, windows, written, job.implementation, sparse)
    return x


def means(job: Job, windows: Mapping[int, Window]) -> jax.Array:
    """The mean over each window in turn. An integer result is truncated after each."""
    sizes = {axis: window.low + window.high + 1 for axis, window in windows.items()}
    passes = [
        AxisFilter(axis, np.full(size, 1 / size), windows[axis]) for axis, size in sizes.items()
    ]
    if is_inexact(job.dtype) or not passes:
        return in_turn(job, passes)
    for step in passes:
        exact = _whole_mean(job, step.axis, step.window)
        job = job.on(in_turn(job, [step], averages=True) if exact is None else exact)
    return job.image


def _whole_mean(job: Job, axis: int, window: Window) -> jax.Array | None:
    """The truncated mean, by integer arithmetic that can't overflow, if the numbers allow that."""
    x, size, cval = job.image, window.low + window.high + 1, _cval(job, [window])
    if is_inexact(x.dtype) or isinstance(cval, jax.core.Tracer) or size > LONGEST_EXACT_MEAN:
        return None
    dtype = x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.int32)
    if not (_is_whole(cval) and jnp.iinfo(dtype).min <= cval <= jnp.iinfo(dtype).max):
        return None

    def total(x: jax.Array, cval: int) -> jax.Array:
        summing = dataclasses.replace(job, image=x, dtype=dtype, cval=cval)
        return correlate(summing, np.ones(size, int), {axis: window})

    if x.dtype.itemsize < 4 and abs(cval) < 2**16:
        return cast(lax.div(total(x, cval), np.int32(size)), job.dtype)
    quotients, remainders = map(total, divmod(x.astype(dtype), size), divmod(int(cval), size))
    floor = quotients + remainders // size
    return cast(jnp.where((floor < 0) & (remainders % size != 0), floor + 1, floor), job.dtype)
