"""Divided differences of a scalar function, accurate however close its points are.

A quotient of differences cancels when points are close. A cubature of the derivative is then exact
to rounding, but fails when they are far, and "far" depends on the function. So both are computed,
and the cubature is taken wherever the quotient can't prove it wrong.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops.linalg.eigen.radius import spectral_radius
from jaxgpuops.linalg.matrices import hermitian, on_diagonal

Scalar = Callable[[jax.Array], jax.Array]


def _next_coefficient(coefficient: Scalar, order: int) -> Scalar:
    """Of Taylor's series. Forward mode keeps a `where` safe from its unused branch's NaN."""
    return lambda x: jax.jvp(coefficient, (x,), (jnp.ones_like(x),))[1] / order


def _sorted(points: Sequence[jax.Array]) -> list[jax.Array]:
    """By a network, which fuses."""
    points = list(points)
    for end in range(len(points) - 1, 0, -1):
        for i in range(end):
            pair = points[i : i + 2]
            points[i : i + 2] = jnp.minimum(*pair), jnp.maximum(*pair)
    return points


def _blur(point: jax.Array, gap: jax.Array, radius: jax.Array) -> jax.Array:
    """How far rounding may have moved f's argument: an eigenvalue's error, or more if close."""
    eps, size = float(jnp.finfo(radius.dtype).eps), jnp.abs(point)
    return 32 * eps * radius + jnp.where(8 * gap < size, eps**0.5 * size, 0)


def _difference(f: Scalar, radius: jax.Array, *points: jax.Array) -> jax.Array:
    return _of_ascending(f, radius, *_sorted(points))


def _of_ascending(f: Scalar, radius: jax.Array, *points: jax.Array) -> jax.Array:
    eps = float(jnp.finfo(radius.dtype).eps)
    # Each level of Newton's table holds values, and bounds on their errors.
    level = [(value, 2 * eps * jnp.abs(value)) for value in map(f, points)]
    coefficient = f
    for order in range(1, len(points)):
        coefficient = _next_coefficient(coefficient, order)
        at_points, below, level = list(map(coefficient, points)), level, []
        for i in range(len(below) - 1):
            simplex = slice(i, i + order + 1)
            centre = coefficient(
                points[i] + sum(x - points[i] for x in points[simplex]) / (order + 1)
            )
            departures = [c - centre for c in at_points[simplex]]
            correction = sum(departures) / ((order + 1) * (order + 2))
            cubature = centre + correction  # Simpson's rule, for two points.

            (low, low_error), (high, high_error) = below[i : i + 2]
            gap, rise, noise = points[i + order] - points[i], high - low, low_error + high_error
            mismatch = jnp.abs(rise - cubature * gap)
            # f may round worse than its size suggests, as log(1 + w) does. Where its slope is
            # steady, a small mismatch that the cubature's error can't explain is the quotient's.
            steady = 64 * sum(map(jnp.abs, departures)) < jnp.abs(centre)
            small = mismatch < jnp.abs(cubature) * _blur(points[i], gap, radius)
            noisy = steady & small & (mismatch > 8 * jnp.abs(correction) * gap)
            smooth = (gap == 0) | (mismatch < noise) | noisy
            gap = jnp.where(gap == 0, 1, gap)
            value, error = jnp.where(smooth, cubature, rise / gap), noise / gap
            error = jnp.where(smooth, jnp.fmin(error, jnp.abs(correction)), error)
            level.append((value, error + 2 * eps * jnp.abs(value)))
    return level[0][0]


def _of_root(x: jax.Array, y: jax.Array) -> jax.Array:
    return 1 / (jnp.sqrt(x) + jnp.sqrt(y))


def _of_inverse_root(x: jax.Array, y: jax.Array) -> jax.Array:
    a, b = lax.rsqrt(x), lax.rsqrt(y)
    return -(a * b) * (a * b / (a + b))


# These first differences have forms that don't cancel, which are both exact and cheaper.
_CLOSED_FORMS: dict[Any, Callable[..., jax.Array]] = {
    jnp.sqrt: _of_root,
    lax.rsqrt: _of_inverse_root,
}


def divided_differences(
    f: Callable[..., jax.Array], w: jax.Array, *parameters: jax.Array, order: int
) -> jax.Array:
    """f[w_i, w_j, ...] for every choice of order + 1 points from the vector `w`."""
    table: Callable[..., jax.Array]
    if order == 1 and f in _CLOSED_FORMS:
        table = _CLOSED_FORMS[f]
    else:
        table = functools.partial(_difference, lambda x: f(x, *parameters), spectral_radius(w))
    for axis in reversed(range(order + 1)):
        table = jax.vmap(table, [0 if i == axis else None for i in range(order + 1)])
    return table(*[w] * (order + 1))


def first_differences(
    f: Callable[..., jax.Array], w: jax.Array, *parameters: jax.Array
) -> jax.Array:
    """The same for order 1, if `w` ascends. A thread then does each value and each pair once."""
    if f in _CLOSED_FORMS:
        return divided_differences(f, w, order=1)

    def of_value(x: jax.Array) -> jax.Array:
        return f(x, *parameters)

    of_pair = functools.partial(_of_ascending, of_value, spectral_radius(w))
    table = jax.vmap(jax.vmap(of_pair, (None, 0)), (0, None))(w, w)
    slopes = jax.vmap(_next_coefficient(of_value, 1))(w)
    return jnp.where(on_diagonal(table), slopes[None, :], hermitian(table, "U"))
