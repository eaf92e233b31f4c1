"""Folds the rows of a tall least-squares problem into a triangle, by Householder's reflections.

It takes a block of rows at a time, so its registers don't depend on how many rows there are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.routines.arithmetic import abs_squared, parts, times_real
from pallas_kernels.linalg.routines.one_sided_jacobi import least_square
from pallas_kernels.team import ceil_div

BLOCK_BYTES = 256
LEAST_BLOCK_ROWS = 2


class Folded(NamedTuple):
    """[a | b], scaled and turned into [R | c] above rows that are zero in a."""

    rows: list[jax.Array]  # Those of [R | c], each from its diagonal on.
    rest: jax.Array  # The square of each column of b in the other rows.
    scales: jax.Array  # That of a, and then of each column of b. NaN for one that is not finite.

    def matrix(self) -> jax.Array:
        return jnp.stack([jnp.pad(row, (i, 0)) for i, row in enumerate(self.rows)])


def column_scales(b: jax.Array, longest_side: int) -> jax.Array:
    """The powers of two by which a division leaves each column with room for its square."""
    powers = jax.vmap(scaling.power_below_array, 2)(jnp.stack(parts(b)))
    return scaling.scale_and_reciprocal(powers * (1 / scaling.headroom(b.dtype, longest_side)))[0]


def scales_of(a: jax.Array, b: jax.Array, longest_side: int) -> jax.Array:
    return jnp.concatenate([column_scales(x, longest_side) for x in (a.reshape(-1, 1), b)])


def for_each_column(x: jax.Array, n: int) -> jax.Array:
    """From one number for a and one for each column of b."""
    return jnp.concatenate([jnp.broadcast_to(x[:1], (n,)), x[1:]])


def _reflect(row: jax.Array, block: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Moves the block's first column into the row's first entry, which is real and not negative."""
    top, others, column, block = row[0].real, row[1:], block[:, :1], block[:, 1:]
    square = top * top + abs_squared(column).sum()
    reflects = square > least_square(top.dtype)
    length = jnp.sqrt(square)
    along = times_real(others, top) + (column.conj() * block).sum(0)
    new = jnp.where(reflects, times_real(along, 1 / length), others)
    step = times_real(others + new, jnp.where(reflects, 1 / (top + length), 0))
    return jnp.concatenate([length[None].astype(row.dtype), new]), block - column * step[None]


def fold(a: jax.Array, b: jax.Array) -> Folded:
    (m, n), k, real = a.shape, b.shape[1], np.finfo(a.dtype).dtype
    blocks = ceil_div(m, max(LEAST_BLOCK_ROWS, BLOCK_BYTES // ((n + k) * a.dtype.itemsize)))
    height = ceil_div(m, blocks)

    def add_block(turn: jax.Array, so_far: Folded) -> Folded:
        start = jnp.minimum(turn * height, m - height)
        block = jnp.concatenate([lax.dynamic_slice_in_dim(x, start, height) for x in (a, b)], 1)
        # The last block may begin with rows of the one before.
        is_new = start + lax.iota(start.dtype, height) >= turn * height
        overlap = blocks * height - m
        repeated = jnp.where(is_new[:overlap, None], block[:overlap], 0)
        block = jnp.concatenate([repeated, block[overlap:]])

        # The scales grow with the entries seen, which saves a pass over the matrix.
        scales = jnp.maximum(so_far.scales, scales_of(block[:, :n], block[:, n:], m))
        shrinks = scaling.ratio(1, scales)
        change = for_each_column(so_far.scales * shrinks, n)
        block, rows = times_real(block, for_each_column(shrinks, n)[None]), []
        for i, row in enumerate(so_far.rows):
            row, block = _reflect(times_real(row, change[i:]), block)
            rows.append(row)
        rest = so_far.rest * change[n:] * change[n:] + abs_squared(block).sum(0)
        return Folded(rows, rest, scales)

    empty = [jnp.zeros(n + k - i, a.dtype) for i in range(n)]
    start = Folded(empty, jnp.zeros(k, real), jnp.full(1 + k, np.finfo(real).tiny, real))
    return lax.fori_loop(np.int32(0), np.int32(blocks), add_block, start)
