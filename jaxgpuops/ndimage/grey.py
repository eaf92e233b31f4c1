"""Grey morphology. The package's docstring describes the arguments that its functions share."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import eager, wide
from jaxgpuops._core.choice import Implementation
from jaxgpuops.ndimage import arithmetic, gains
from jaxgpuops.ndimage.arguments import Job, read_weights
from jaxgpuops.ndimage.arithmetic import is_inexact
from jaxgpuops.ndimage.neighbourhood import Neighbourhood, as_neighbourhood, real_job
from jaxgpuops.ndimage.selection import HIGHEST, LOWEST, select

Step = Callable[[Job, Neighbourhood], jax.Array]


@eager.cached(input=eager.factor, structure=read_weights)
@gains.checked_morphology
def grey_erosion(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The lowest of each window, after `structure` is subtracted from it."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, structure, mode, origin)
    return _erode(job, around)


@eager.cached(input=eager.factor, structure=read_weights)
@gains.checked_morphology
def grey_dilation(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The highest of each window, after `structure` is added to it. The window is reversed."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, structure, mode, origin)
    return _dilate(job, around)


@eager.cached(input=eager.factor, structure=read_weights)
@gains.checked_morphology
def grey_opening(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """An erosion and then a dilation, which removes what is bright and smaller than the window."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, structure, mode, origin)
    return _open(job, around)


@eager.cached(input=eager.factor, structure=read_weights)
@gains.checked_morphology
def grey_closing(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """A dilation and then an erosion, which fills what is dark and smaller than the window."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, structure, mode, origin)
    return _close(job, around)


@eager.cached(input=eager.factor, structure=read_weights)
@gains.checked_morphology
def morphological_gradient(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The dilation minus the erosion."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, structure, mode, origin)
    with _for_terms(job) as terms:
        return _difference(job, _dilate(terms, around), _erode(terms, around))


@eager.cached(input=eager.factor, structure=read_weights)
@gains.checked_morphology
def morphological_laplace(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The dilation plus the erosion, minus twice the input."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, structure, mode, origin)
    if job.dtype == np.bool_:
        raise TypeError("The result has dtype bool, which has no sign; pass output=np.int8.")
    with _for_terms(job.unrounded()) as terms:
        image = job.image.astype(terms.dtype)
        return _difference(job, _dilate(terms, around) + _erode(terms, around) - image, image)


@eager.cached(input=eager.factor, structure=read_weights)
@gains.checked_morphology
def white_tophat(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The input minus its opening: the small bright details."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, structure, mode, origin)
    with _for_terms(job) as terms:
        return _difference(job, job.image.astype(terms.dtype), _open(terms, around))


@eager.cached(input=eager.factor, structure=read_weights)
@gains.checked_morphology
def black_tophat(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The closing minus the input: the small dark details."""
    job = real_job(input, output, cval, implementation)
    around = as_neighbourhood(job, axes, size, footprint, structure, mode, origin)
    with _for_terms(job) as terms:
        return _difference(job, _close(terms, around), job.image.astype(terms.dtype))


def _erode(job: Job, around: Neighbourhood) -> jax.Array:
    return select(job, around, LOWEST)


def _dilate(job: Job, around: Neighbourhood) -> jax.Array:
    return select(job, around, HIGHEST, flip=True)


@contextlib.contextmanager
def _for_terms(job: Job) -> Iterator[Job]:
    """A job in a type that holds both the image and the result. That may have 64 bits."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(job.image.dtype, job.dtype)
    if is_inexact(dtype) and not is_inexact(job.image.dtype):
        dtype = arithmetic.float_type(job)
    with wide.enabled_for(dtype):
        yield dataclasses.replace(job, dtype=dtype)


def _in_turn(first: Step, second: Step, job: Job, around: Neighbourhood) -> jax.Array:
    """Between the two, the image keeps its own type, unless the result is a float."""
    with _for_terms(job) as terms:
        between = terms.dtype if is_inexact(job.dtype) else job.image.dtype
        return second(job.on(first(dataclasses.replace(job, dtype=between), around)), around)


_open = functools.partial(_in_turn, _erode, _dilate)
_close = functools.partial(_in_turn, _dilate, _erode)


def _difference(job: Job, a: jax.Array, b: jax.Array) -> jax.Array:
    return arithmetic.cast(a ^ b if a.dtype == np.bool_ else a - b, job.dtype)
