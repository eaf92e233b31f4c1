"""Gaussian elimination with partial pivoting, which picks the pivots that LAPACK does."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.linalg.routines import ordering
from pallas_kernels.linalg.routines.arithmetic import parts, quotient


def _multipliers(column: jax.Array, pivot: jax.Array) -> jax.Array:
    pivot = jnp.where(pivot == 0, 1, pivot)  # The column is then zero too, and stays so.
    # A GPU's division is not exact. A multiple of the pivot's row must still leave exact zeros.
    ratios = quotient(column, pivot)
    if not jnp.iscomplexobj(column):
        ratios += quotient(column - ratios * pivot, pivot)
    return jnp.where(column == pivot, 1, ratios)


@functools.partial(jax.jit, static_argnames="size")
def permutation(pivots: jax.Array, size: int) -> jax.Array:
    """The order of `size` rows after each row k in turn has changed places with row pivots[k]."""
    order = places = lax.iota(pivots.dtype, size)
    for k, pivot in enumerate(jnp.unstack(pivots)):
        chosen = places == pivot
        theirs = jnp.where(chosen, order, 0).max()
        order = jnp.where(chosen, order[k], order)
        order = jnp.concatenate([order[:k], theirs[None], order[k + 1 :]])
    return order


@functools.partial(jax.jit, static_argnames="takes_infinity")
def lu(a: jax.Array, takes_infinity: bool = False) -> tuple[jax.Array, jax.Array, jax.Array]:
    """L and U in one matrix, the pivots, and the permutation p with a[p] = L @ U.

    L's diagonal of ones is left out. A singular matrix gets a zero on U's. With
    `takes_infinity`, the multipliers of finite entries under an infinite pivot are zero, not NaN.
    """
    places = np.arange(len(a), dtype=np.int32)
    rows, origins, pivots = [], [], []
    unplaced = jnp.asarray(places)  # The origin of each row that is left in `a`.
    for k in range(min(a.shape)):
        sizes = functools.reduce(operator.add, map(jnp.abs, parts(a[:, k])))
        candidates = zip(*map(jnp.unstack, (sizes, a, unplaced)), places[k:], strict=True)
        _, row, origin, place = ordering.first_largest(list(candidates))
        rows.append(row[None])
        origins.append(origin[None])
        pivots.append(place)

        chosen = places[k + 1 :] == place
        a = jnp.where(chosen[:, None], a[:1], a[1:])
        unplaced = jnp.where(chosen, unplaced[0], unplaced[1:])
        multipliers = _multipliers(a[:, k : k + 1], row[k])
        if takes_infinity:
            multipliers = jnp.where(jnp.isinf(row[k].real), a[:, k : k + 1] * 0, multipliers)
        a = jnp.concatenate([a[:, :k], multipliers, a[:, k + 1 :] - multipliers * row[k + 1 :]], 1)
    return jnp.concatenate([*rows, a]), jnp.stack(pivots), jnp.concatenate([*origins, unplaced])
