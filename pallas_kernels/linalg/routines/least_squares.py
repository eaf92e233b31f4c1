"""The pseudo-inverse and least squares, from the singular value decomposition."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.routines import folding, ordering
from pallas_kernels.linalg.routines.arithmetic import abs_squared, times_real
from pallas_kernels.linalg.routines.svd import (
    has_direction,
    orthogonal_columns,
    scaled_svd,
    sum_of_outer_products,
)
from pallas_kernels.team.compiler import quick


def _reciprocals(values: jax.Array, kept: jax.Array) -> jax.Array:
    return jnp.where(kept | (values != values), 1 / values, 0)


@jax.jit
def pinv(a: jax.Array, rtol: jax.Array) -> list[jax.Array]:
    _, shrink, values, (left, right) = scaled_svd(a)
    weights = _reciprocals(values, (values > 0) & (values > rtol[0, 0] * values[0]))
    return [times_real(sum_of_outer_products(times_real(right, weights[:, None]), left), shrink)]


def _of_tall(a: jax.Array, b: jax.Array) -> tuple[jax.Array, ...]:
    """The scales, values, left and right vectors, right sides and their unreachable squares."""
    n, folded = a.shape[1], folding.fold(a, b)
    both = folded.matrix()
    rows, converged = orthogonal_columns(both[:, :n], vectors=True)
    squares = abs_squared(rows[:, :n]).sum(1)
    values = jnp.where(has_direction(squares), jnp.sqrt(squares), 0)
    left = times_real(rows[:, :n], jnp.where(values > 0, quick.rsqrt(squares), 0)[:, None])
    values = jnp.where(converged & (folded.scales[0] > 0), values, np.nan)
    return folded.scales, values, left, rows[:, n:], both[:, n:], folded.rest


def _of_wide(a: jax.Array, b: jax.Array) -> tuple[jax.Array, ...]:
    scale, _, values, (left, right) = scaled_svd(a)
    scales = folding.column_scales(b, a.shape[1])
    b = times_real(b, scaling.ratio(1, scales)[None])
    return jnp.concatenate([scale[None], scales]), values, left, right, b, jnp.zeros_like(scales)


@jax.jit
def lstsq(a: jax.Array, b: jax.Array, rcond: jax.Array) -> list[jax.Array]:
    """The solutions, their squared residuals, the rank and the singular values."""
    reduce = _of_wide if a.shape[0] < a.shape[1] else _of_tall
    scales, values, left, right, c, rest = reduce(a, b)
    ordered = jnp.stack([x for (x,) in ordering.sort([(x,) for x in values], descending=True)])
    kept = (values > 0) & (values >= rcond[0, 0] * ordered[0])
    along = jnp.matmul(left.conj(), c, precision="highest")
    reached = jnp.matmul(left.T, jnp.where(kept[:, None], along, 0), precision="highest")
    rest += jnp.where(kept.all(), 0, abs_squared(c - reached).sum(0))
    weighted = times_real(along, _reciprocals(values, kept)[:, None])
    x = jnp.matmul(right.T, weighted, precision="highest")
    # The ratio of the scales may be out of range, but then only a zero solution is in range.
    of_b = jnp.where(ordered[0] >= 0, scales[1:], np.nan)
    ratios = (of_b * scaling.ratio(1, scales[0]))[None]
    x = jnp.where((x == 0) & (ratios == np.inf), x, times_real(x, ratios))
    return [x, rest * of_b * of_b, kept.sum(dtype=np.int32), ordered * scales[0]]
