"""The linear filters. The package's docstring describes the arguments that they share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import eager, wide
from jaxgpuops._core.choice import Implementation
from jaxgpuops.ndimage import arithmetic, gains, gaussian
from jaxgpuops.ndimage.arguments import (
    MOST_TAPS,
    Job,
    as_integer,
    as_job,
    as_weights,
    per_axis,
    read_stencil,
    read_weights,
)
from jaxgpuops.ndimage.arithmetic import AxisFilter

MOST_STENCIL_AXES = 8  # The box around the weights triples with each.


@eager.cached(input=eager.factor, weights=read_stencil)
@gains.checked(gains.of_weights)
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Correlates with the conjugate of `weights`, whose axes meet `axes` in ascending order.

    A weight of zero takes no NaN or infinity from `input`.
    """
    job = as_job(input, output, cval, implementation)
    return _filter(job, job.axes(axes), weights, mode, origin, flip=False, skips_zeros=True)


@eager.cached(input=eager.factor, weights=read_stencil)
@gains.checked(gains.of_weights)
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Convolves with `weights`, whose axes meet `axes` in ascending order.

    A weight of zero takes no NaN or infinity from `input`.
    """
    job = as_job(input, output, cval, implementation)
    return _filter(job, job.axes(axes), weights, mode, origin, flip=True, skips_zeros=True)


@eager.cached(input=eager.factor, weights=read_weights)
@gains.checked(gains.of_weights)
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Correlates with the conjugate of `weights` along one axis."""
    job = as_job(input, output, cval, implementation)
    return _filter(job, (job.axis(axis),), weights, mode, origin, flip=False)


@eager.cached(input=eager.factor, weights=read_weights)
@gains.checked(gains.of_weights)
def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Convolves with `weights` along one axis."""
    job = as_job(input, output, cval, implementation)
    return _filter(job, (job.axis(axis),), weights, mode, origin, flip=True)


@eager.cached(input=eager.factor)
@gains.checked(gains.of_smoothing)
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Smooths with a Gaussian, or with its derivative of some `order`.

    The filter reaches `radius` elements to each side, or else `truncate` times `sigma`. With
    `radius`, `sigma` may be traced and differentiated. `sigma`, `order` and `radius` may each have
    a value for every filtered axis, and a `sigma` of zero leaves its axis alone.
    """
    job = as_job(input, output, cval, implementation)
    return gaussian.smooth(job, job.axes(axes), sigma, order, mode, truncate, radius)


@eager.cached(input=eager.factor)
@gains.checked(gains.of_smoothing)
def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """`gaussian_filter` along one axis."""
    job = as_job(input, output, cval, implementation)
    return gaussian.smooth(job, [job.axis(axis)], sigma, order, mode, truncate, radius)


@eager.cached(input=eager.factor)
@gains.checked(gains.unknown)
def gaussian_laplace(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    truncate: float = 4.0,
    radius: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The sum of `gaussian_filter`'s second derivatives along `axes`."""
    job = as_job(input, output, cval, implementation)
    axes, ndim = job.axes(axes), job.image.ndim
    sigma = per_axis("sigma", sigma, len(axes))
    if len(axes) < ndim:
        sigma = [sigma[axes.index(axis)] if axis in axes else 0 for axis in range(ndim)]
    derivative = _gaussian_derivative(job, sigma, 2, truncate, radius)
    return _sum_over_axes(job, axes, mode, derivative).astype(job.dtype)


@eager.cached(input=eager.factor)
@gains.checked(gains.unknown)
def gaussian_gradient_magnitude(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    truncate: float = 4.0,
    radius: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The norm of `gaussian_filter`'s first derivatives along `axes`. Its gradient is 0 at 0.

    As in SciPy, it smooths along every axis: give the others a `sigma` of zero to leave them.
    """
    job = as_job(input, output, cval, implementation)
    axes, derivative = job.axes(axes), _gaussian_derivative(job, sigma, 1, truncate, radius)
    squares = _sum_over_axes(job, axes, mode, lambda *term: (slope := derivative(*term)) * slope)
    if not axes:
        return squares
    if not jnp.issubdtype(squares.dtype, np.inexact):
        with wide.enabled_for(roots := arithmetic.float_type(job)):
            return jnp.sqrt(squares.astype(roots)).astype(job.dtype)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares))).astype(
        job.dtype
    )


@eager.cached(input=eager.factor)
@gains.checked(gains.of_smoothing)
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The mean over a box, with one `size` or with one for each filtered axis."""
    job = as_job(input, output, cval, implementation)
    axes, windows = job.axes(axes), {}
    named = {"size": size, "mode": mode, "origin": origin}
    columns = [per_axis(name, value, len(axes)) for name, value in named.items()]
    for axis, size, mode, origin in zip(axes, *columns, strict=True):
        if (size := as_integer("size", size, least=0, most=MOST_TAPS)) > 1:
            windows[axis] = job.window(axis, size, mode, origin)
    return arithmetic.means(job, windows)


@eager.cached(input=eager.factor)
@gains.checked(gains.of_smoothing)
def uniform_filter1d(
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
    """The mean of `size` neighbours along one axis."""
    job = as_job(input, output, cval, implementation)
    axis, size = job.axis(axis), as_integer("size", size, least=1, most=MOST_TAPS)
    return arithmetic.means(job, {axis: job.window(axis, size, mode, origin)})


@eager.cached(input=eager.factor)
@gains.checked(gains.of_differences)
def sobel(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Correlates with (-1, 0, 1) along `axis`, and with (1, 2, 1) along every other."""
    return _edges(as_job(input, output, cval, implementation), axis, mode, [1, 2, 1])


@eager.cached(input=eager.factor)
@gains.checked(gains.of_differences)
def prewitt(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Correlates with (-1, 0, 1) along `axis`, and with (1, 1, 1) along every other."""
    return _edges(as_job(input, output, cval, implementation), axis, mode, [1, 1, 1])


@eager.cached(input=eager.factor)
@gains.checked(gains.of_differences)
def laplace(
    input: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The sum of the correlations with (1, -2, 1) along `axes`."""
    job = as_job(input, output, cval, implementation)
    axes = job.axes(axes)
    if 1 < len(axes) <= MOST_STENCIL_AXES:
        modes = per_axis("mode", mode, len(axes))
        windows = {a: job.window(a, 3, own) for a, own in zip(axes, modes, strict=True)}
        if (result := arithmetic.laplacian(job, windows)) is not None:
            return result

    def second_difference(axis: int, mode: str) -> jax.Array:
        window = job.window(axis, 3, mode)
        return arithmetic.correlate(job.unrounded(), np.array([1, -2, 1]), {axis: window})

    return _sum_over_axes(job, axes, mode, second_difference).astype(job.dtype)


def _filter(
    job: Job,
    axes: tuple[int, ...],
    weights: Any,
    mode: Any,
    origin: Any,
    flip: bool,
    skips_zeros: bool = False,
) -> jax.Array:
    weights = as_weights(weights, len(axes))
    job = job.to_complex() if np.iscomplexobj(weights) else job
    if len(axes) == job.image.ndim:  # SciPy then ignores their order for the origins too.
        axes = tuple(sorted(axes))
    modes, origins = per_axis("mode", mode, len(axes)), per_axis("origin", origin, len(axes))
    windows = {
        axis: job.window(axis, taps, modes[axes.index(axis)], origins[axes.index(axis)], flip)
        for axis, taps in zip(sorted(axes), weights.shape, strict=True)
    }
    return arithmetic.correlate(job, weights, windows, flip, skips_zeros)


def _edges(job: Job, axis: int, mode: Any, smoothing: list[int]) -> jax.Array:
    axis, modes = job.axis(axis), per_axis("mode", mode, job.image.ndim)
    filters = {axis: [-1, 0, 1]} | {a: smoothing for a in range(job.image.ndim) if a != axis}
    passes = [
        AxisFilter(a, np.array(taps), job.window(a, 3, modes[a])) for a, taps in filters.items()
    ]
    return arithmetic.in_turn(job, passes)


def _gaussian_derivative(
    job: Job, sigma: Any, order: int, truncate: float, radius: Any
) -> Callable[[int, str], jax.Array]:
    every_axis = range(job.image.ndim)

    def along(axis: int, mode: str) -> jax.Array:
        orders = [order * (a == axis) for a in every_axis]
        return gaussian.smooth(job.unrounded(), every_axis, sigma, orders, mode, truncate, radius)

    return along


def _sum_over_axes(
    job: Job, axes: tuple[int, ...], mode: Any, term: Callable[[int, str], jax.Array]
) -> jax.Array:
    """As in SciPy, an axis's mode applies to the whole of its term."""
    terms = list(map(term, axes, per_axis("mode", mode, len(axes))))
    return functools.reduce(jnp.add, terms) if terms else arithmetic.cast(job.image, job.dtype)
