"""The rank filters. The package's docstring describes the arguments that they share."""

import numbers
import reprlib
from typing import Any

import jax
import numpy as np

from jaxgpuops._core import eager
from jaxgpuops._core.choice import Implementation
from jaxgpuops.ndimage import gains
from jaxgpuops.ndimage.arguments import Job, as_integer
from jaxgpuops.ndimage.neighbourhood import Neighbourhood, as_neighbourhood, real_job
from jaxgpuops.ndimage.selection import HIGHEST, LOWEST, select


@eager.cached(input=eager.factor)
@gains.checked(gains.of_selection)
def median_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The median of each window. Of an even count, it is the higher of the middle two."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, None, mode, origin, separates=False)
    return _of_rank(job, around, around.footprint.count // 2)


@eager.cached(input=eager.factor)
@gains.checked(gains.of_selection)
def rank_filter(
    input: Any,
    rank: int,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The element of this `rank` in each window: 0 is the lowest, and -1 the highest."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, None, mode, origin, separates=False)
    rank, count = as_integer("rank", rank), around.footprint.count
    if not -count <= rank < count:
        raise ValueError(
            f"rank={rank} lies outside a window of {count} elements; use {-count} to {count - 1}."
        )
    return _of_rank(job, around, rank % count)


@eager.cached(input=eager.factor)
@gains.checked(gains.of_selection)
def percentile_filter(
    input: Any,
    percentile: float,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The element at this `percentile` of each window. A negative one counts back from 100."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, None, mode, origin, separates=False)
    percentile, count = _as_percentile(percentile), around.footprint.count
    return _of_rank(job, around, min(int(count * percentile / 100), count - 1))


@eager.cached(input=eager.factor)
@gains.checked(gains.of_selection)
def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The lowest element of each window."""
    job = real_job(input, output, cval, implementation)
    return select(job, as_neighbourhood(job, axes, size, footprint, None, mode, origin), LOWEST)


@eager.cached(input=eager.factor)
@gains.checked(gains.of_selection)
def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The highest element of each window."""
    job = real_job(input, output, cval, implementation)
    return select(job, as_neighbourhood(job, axes, size, footprint, None, mode, origin), HIGHEST)


@eager.cached(input=eager.factor)
@gains.checked(gains.of_selection)
def minimum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The lowest of `size` neighbours along one axis."""
    job = real_job(input, output, cval, implementation)
    return select(job, _line(job, size, axis, mode, origin), LOWEST)


@eager.cached(input=eager.factor)
@gains.checked(gains.of_selection)
def maximum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The highest of `size` neighbours along one axis."""
    job = real_job(input, output, cval, implementation)
    return select(job, _line(job, size, axis, mode, origin), HIGHEST)


def _of_rank(job: Job, around: Neighbourhood, rank: int) -> jax.Array:
    return select(job, around, HIGHEST if rank == around.footprint.count - 1 else rank)


def _line(job: Job, size: int, axis: int, mode: str, origin: int) -> Neighbourhood:
    return as_neighbourhood(job, job.axis(axis), size, None, None, mode, origin, separates=False)


def _as_percentile(value: Any) -> float:
    is_known = isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
    number = value.item() if is_known and not value.shape else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"percentile={reprlib.repr(value)} must be a number, and static under jit.")
    if not -100 <= float(number) <= 100:
        raise ValueError(f"percentile={number} is out of range; use -100 to 100.")
    return float(number) + 100 * (number < 0)
