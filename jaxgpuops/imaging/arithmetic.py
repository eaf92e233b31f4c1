"""Runs filters in SciPy's arithmetic, which sums in double and then casts to the result's type.

Whole numbers are summed exactly instead, as integers that wrap around as that cast does. Other sums
are floats, truncated if the result is an integer.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.filtering.separable import separable
from jaxgpuops.filtering.slide import slide
from jaxgpuops.imaging.arguments import Job
from pallas_kernels import team
from pallas_kernels.filtering.problem import Window

LONGEST_EXACT_MEAN = 2**15 - 1  # Sums of that many remainders, or 16-bit values, fit in 32 bits.


class Pass(NamedTuple):
    """A correlation along one axis."""

    axis: int
    weights: Any
    window: Window


def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, np.inexact)


def _is_whole(values: Any) -> bool:
    if isinstance(values, jax.core.Tracer):
        return not _is_inexact(values.dtype)
    values = np.asarray(values)
    return values.dtype.kind in "biu" or bool(
        np.all((abs(values) < 2.0**63) & (np.real(values) // 1 == values))
    )


def float_type(job: Job) -> np.dtype:
    """Float32, unless the image or the result has more bits than that holds, and JAX has them."""
    parts = team.part_type(job.image.dtype), team.part_type(job.dtype)
    wide = any(dtype.itemsize > (4 if _is_inexact(dtype) else 2) for dtype in parts)
    return jnp.result_type(float) if wide else np.dtype(np.float32)


def cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """As C casts on a PC: towards zero, and around the ends of a narrow or unsigned integer."""
    if _is_inexact(dtype) or x.dtype == dtype:
        return x.astype(dtype)
    if dtype.itemsize < 4:
        x = x.astype(np.int32)
        return (x.astype(np.uint8) if dtype == np.bool_ else x).astype(dtype)
    if dtype.kind == "u" and _is_inexact(x.dtype):
        return jnp.where(x < 0, x.astype(dtype.name[1:]).astype(dtype), x.astype(dtype))
    return x.astype(dtype)


def _in_type(values: Any, dtype: np.dtype) -> Any:
    if isinstance(values, jax.core.Tracer):
        return values.astype(dtype)
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype if _is_inexact(dtype) else np.int64).astype(dtype)


def _cval(job: Job, windows: Iterable[Window]) -> Any:
    """Zero if nothing reads it."""
    return job.cval if any(w.boundary == "constant" and w.low + w.high for w in windows) else 0


def _types(job: Job, weights: Sequence[Any], cval: Any) -> tuple[np.dtype, np.dtype]:
    """What to sum in, and what the last kernel writes."""
    dtype = job.dtype
    integers = not (_is_inexact(dtype) or _is_inexact(job.image.dtype))
    if integers and all(map(_is_whole, [*weights, cval])):
        return team.sum_type(dtype), np.dtype(np.uint8) if dtype == np.bool_ else dtype
    sums = float_type(job)
    if any(map(np.iscomplexobj, weights)):
        return np.result_type(sums, np.complex64), dtype
    return sums, team.part_type(dtype) if _is_inexact(dtype) else sums


def correlate(
    job: Job, weights: Any, windows: Mapping[int, Window], flip: bool = False
) -> jax.Array:
    """The weights have an axis for each window. They are flipped, or else conjugated."""
    if team.is_complex(job.image.dtype) and not np.iscomplexobj(weights):
        return _by_parts(job, lambda part: correlate(part, weights, windows, flip))
    cval = _cval(job, windows.values())
    sums, written = _types(job, [weights], cval)
    x = _slide(job, _in_type(weights, sums), windows, cval, written, flip)
    # Wider values would be moved far enough to spoil some sums that were exact.
    return cast(_nudged(x, job.dtype) if job.image.dtype.itemsize == 1 else x, job.dtype)


def _nudged(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Keeps rounding from leaving a whole sum, such as a flat region's mean, just short."""
    if _is_inexact(dtype) or not _is_inexact(x.dtype):
        return x
    return x + jnp.clip(x * (8 * jnp.finfo(x.dtype).eps), -0.25, 0.25)


def _slide(
    job: Job,
    weights: Any,
    windows: Mapping[int, Window],
    cval: Any,
    dtype: np.dtype,
    flip: bool = False,
) -> jax.Array:
    fill, axes = _in_type(cval, weights.dtype), tuple(windows)
    return slide(job.image, weights, flip, axes, windows, fill, dtype, "direct", job.implementation)


def _by_parts(job: Job, real_filter: Callable[[Job], jax.Array]) -> jax.Array:
    """Half the products of a complex filter, and an infinite part leaves the other one alone."""
    dtype, rest = team.part_type(job.dtype), job.implementation
    real = real_filter(Job(job.image.real, dtype, job.cval.real, rest))
    return lax.complex(real, real_filter(Job(job.image.imag, dtype, job.cval.imag, rest)))


def in_turn(job: Job, passes: Sequence[Pass], averages: bool = False) -> jax.Array:
    """Runs passes of real weights along different axes, in one launch where the order is free.

    `averages` says that each gives a weighted mean, which can't leave an integer type's range. An
    integer result is then truncated once, and not after every pass.
    """
    if team.is_complex(job.image.dtype):
        return _by_parts(job, lambda part: in_turn(part, passes, averages))
    if not passes:
        return cast(job.image, job.dtype)
    cval = _cval(job, (step.window for step in passes))
    sums, written = _types(job, [step.weights for step in passes], cval)
    x = job.image
    if _is_inexact(sums) and not (_is_inexact(job.dtype) or averages):
        for axis, weights, window in passes:
            x = correlate(job.on(x), weights, {axis: window})
        return x

    if isinstance(cval, jax.core.Tracer) or cval != 0:  # Each pass then extends the last's result.
        for step in passes:
            dtype = written if step is passes[-1] else sums
            x = _slide(
                job.on(x), _in_type(step.weights, sums), {step.axis: step.window}, cval, dtype
            )
    else:
        by_axis = {step.axis: step for step in passes}
        filters = [
            _in_type(by_axis[axis].weights, sums).reshape(
                np.where(np.arange(x.ndim) == axis, -1, 1)
            )
            for axis in sorted(by_axis)
        ]
        windows = tuple(by_axis[a].window if a in by_axis else None for a in range(x.ndim))
        x = separable(x, filters, windows, written, job.implementation)
    return cast(_nudged(x, job.dtype), job.dtype)


def means(job: Job, windows: Mapping[int, Window]) -> jax.Array:
    """The mean over each window in turn. An integer result is truncated after each."""
    sizes = {axis: window.low + window.high + 1 for axis, window in windows.items()}
    passes = [Pass(axis, np.full(size, 1 / size), windows[axis]) for axis, size in sizes.items()]
    if _is_inexact(job.dtype) or not passes:
        return in_turn(job, passes)
    for step in passes:
        exact = _whole_mean(job, step.axis, step.window)
        job = job.on(in_turn(job, [step], averages=True) if exact is None else exact)
    return job.image


def _whole_mean(job: Job, axis: int, window: Window) -> jax.Array | None:
    """The truncated mean, by integer arithmetic that can't overflow, if the numbers allow that."""
    x, size, cval = job.image, window.low + window.high + 1, _cval(job, [window])
    if _is_inexact(x.dtype) or isinstance(cval, jax.core.Tracer) or size > LONGEST_EXACT_MEAN:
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
