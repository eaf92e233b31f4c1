"""A floor that is a share of the largest eigenvalue, and follows it with no second solve."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.sharding import shard_batch_like, vary_alike
from jaxgpuops.linalg.eigen import derivative
from jaxgpuops.linalg.eigen.followed import followed
from jaxgpuops.linalg.eigen.radius import spectral_radius
from jaxgpuops.linalg.matrices import hermitian

TIED_WITHIN = 32  # In ε max|w|. The largest value is then repeated, and has no derivative.


def _tangent(
    a: jax.Array,
    da: jax.Array,
    _: object,
    w: jax.Array,
    v: jax.Array,
    is_top: jax.Array,
    weight: jax.Array,
) -> list[jax.Array]:
    """All the other vectors are one block, so their own gaps don't matter."""
    is_padding = (v == 0).all(-2)
    blocks = is_top[..., :, None] == is_top[..., None, :]
    blocks |= is_padding[..., :, None] | is_padding[..., None, :]
    _, v = derivative.followed_pairs(a, w, v, blocks)
    top = jnp.where(is_top[..., None, :], v, 0).sum(-1)
    return [(top.conj() * (da * top[..., None, :]).sum(-1)).sum(-1).real * weight]


def floors(
    a: jax.Array, w: jax.Array, v: jax.Array, floor: jax.Array, share: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The parameters of a `scalar.RelativelyFloored`. (w, v) has no derivatives.

    Padding has vectors of zeros, and repeats the first value.
    """
    floor, share = (shard_batch_like(x, jax.typeof(w), w.ndim - 1) for x in (floor, share))
    largest = w.max(-1)
    floor = jnp.maximum(*vary_alike([floor, share * largest]))
    relative = lax.stop_gradient(share) * largest
    binds = (relative == lax.stop_gradient(floor)) & (relative != 0) & (relative >= w[..., 0])
    reach = TIED_WITHIN * float(np.finfo(w.dtype).eps) * spectral_radius(w)
    is_top = (w >= (largest - reach)[..., None]) & (v != 0).any(-2) & binds[..., None]
    weight = jnp.where(is_top.sum(-1, np.int32) > 1, np.nan, jnp.ones_like(largest))
    (largest,) = followed(_tangent, hermitian(a, None), [largest], w, v, is_top, weight)
    return floor, jnp.where(binds, share * largest, 0)
