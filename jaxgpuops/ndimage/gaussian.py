"""Gaussian filters and their derivatives."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import wide
from jaxgpuops.ndimage.arguments import MOST_TAPS, Job, as_integer, per_axis
from jaxgpuops.ndimage.arithmetic import AxisFilter, float_type, in_turn

LEAST_SIGMA = 1e-15  # SciPy leaves an axis alone up to here, whatever the order.
MOST_RADIUS = MOST_TAPS // 2


def _as_size(name: str, value: Any) -> float:
    try:
        number = float(np.asarray(value).astype(float, casting="same_kind").item())
    except (TypeError, ValueError):
        raise TypeError(
            f"{name}={reprlib.repr(value)} must be a real number, and static under jit."
        ) from None
    if not 0 <= number < math.inf:
        raise ValueError(f"{name}={value!r} is out of range; use a finite number of 0 or more.")
    return number


def _weights(sigma: Any, order: int, radius: int, xp: Any = np) -> Any:
    """A derivative of the sampled Gaussian, reversed, by Hermite's recurrence."""
    u = xp.arange(-radius, radius + 1, dtype=sigma.dtype) / sigma
    bell = xp.exp(-0.5 * u * u)
    lower, weights = 0, bell / bell.sum()
    for n in range(order):
        lower, weights = weights, (u * weights - n * lower / sigma) / sigma
    return weights


def _traced_weights(job: Job, sigma: jax.Array, order: int, radius: int | None) -> jax.Array:
    if radius is None:
        raise ValueError(
            "sigma is traced, so it can't set the filter's length; pass radius, such as "
            "round(4 * the largest sigma), or make sigma static."
        )
    if sigma.shape or sigma.dtype.kind == "c":
        raise TypeError(f"sigma is a {jax.typeof(sigma)} for one axis; pass a real scalar.")
    with wide.enabled_for(dtype := float_type(job)):
        sigma = sigma.astype(dtype)
        # NaN where a static sigma is refused. As a factor it reaches the derivatives too, and as a
        # root it is no constant for `jax_debug_nans` to stop at.
        in_range = (sigma >= 0) & jnp.isfinite(sigma)
        sigma *= jnp.sqrt(jnp.where(in_range, dtype.type(1), dtype.type(-1)))
        skipped = sigma <= LEAST_SIGMA
        weights = _weights(jnp.where(skipped, 1, sigma), order, radius, jnp)
        return jnp.where(skipped, jnp.zeros_like(weights).at[radius].set(1), weights)


def smooth(
    job: Job,
    axes: Sequence[int],
    sigma: Any,
    order: Any,
    mode: Any,
    truncate: Any,
    radius: Any,
) -> jax.Array:
    named = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    columns = [per_axis(name, value, len(axes)) for name, value in named.items()]
    passes, averages, skips_zeros = [], True, False
    for axis, sigma, order, mode, radius in zip(axes, *columns, strict=True):
        order = as_integer("order", order, least=0)
        radius = None if radius is None else as_integer("radius", radius, least=0, most=MOST_RADIUS)
        if isinstance(sigma, jax.core.Tracer):
            weights = _traced_weights(job, sigma, order, radius)
            skips_zeros = True  # So that a sigma of zero spreads no NaN.
        elif (sigma := _as_size("sigma", sigma)) > LEAST_SIGMA:
            radius = _radius(sigma, truncate) if radius is None else radius
            weights = _weights(np.float64(sigma), order, radius)
        else:
            job.window(axis, 1, mode)  # Only to check the mode.
            continue
        passes.append(AxisFilter(axis, weights, job.window(axis, len(weights), mode)))
        averages &= order == 0
    return in_turn(job, passes, averages, skips_zeros)


def _radius(sigma: float, truncate: Any) -> int:
    reach = _as_size("truncate", truncate) * sigma
    if reach > MOST_RADIUS:
        raise ValueError(
            f"truncate={truncate!r} and sigma={sigma!r} give a radius of {reach:g}; keep their "
            f"product under {MOST_RADIUS}, or pass radius."
        )
    return int(reach + 0.5)
