"""The singular value decomposition, by one-sided Jacobi rotations, after QR if it is not square.

Here singular vectors are the rows of arrays.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.routines import one_sided_jacobi, ordering
from pallas_kernels.linalg.routines.arithmetic import abs_squared, scale_and_reciprocal, times_real
from pallas_kernels.linalg.routines.orientation import orientation
from pallas_kernels.linalg.routines.qr import qr
from pallas_kernels.team.compiler import quick


def _completed(vectors: jax.Array, known: jax.Array) -> jax.Array:
    """An orthonormal basis, from a square array of `known` such vectors and then zeros."""
    places = lax.iota(np.int32, len(vectors))

    def add_vector(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        vectors, known = state
        # The axis that is furthest from their span keeps at least 1 / n of its square.
        new = (places == lax.argmin(abs_squared(vectors).sum(0), 0, np.int32)).astype(vectors.dtype)
        for _ in range(2):  # The second pass removes what cancellation left.
            new -= ((vectors.conj() * new).sum(1, keepdims=True) * vectors).sum(0)
        new = times_real(new, quick.rsqrt(abs_squared(new).sum()))
        return jnp.where((places == known)[:, None], new, vectors), known + 1

    return lax.while_loop(lambda state: state[1] < len(places), add_vector, (vectors, known))[0]


def orthogonal_columns(a: jax.Array, vectors: bool) -> tuple[jax.Array, jax.Array]:
    """A row for each A v, in any order, followed by v if wanted; and whether Jacobi converged."""
    n = len(a)
    rows = jnp.concatenate([a.T, np.eye(n, dtype=a.dtype)], 1) if vectors else a.T
    rows, converged = one_sided_jacobi.orthogonalise(rows, n)
    # Each rotation stretches its vectors by a rounding error, which the right ones have recorded.
    if vectors:
        rows = times_real(rows, quick.rsqrt(abs_squared(rows[:, n:]).sum(1, keepdims=True)))
    return rows, converged


def has_direction(squares: jax.Array) -> jax.Array:
    """With a margin, since a vector that was just too short to rotate has been rounded since."""
    return squares > 2 * one_sided_jacobi.least_square(squares.dtype)


def _of_square(a: jax.Array, vectors: bool) -> tuple[jax.Array, list[jax.Array]]:
    """The values, which are NaN if Jacobi fails, and the left and right vectors if wanted."""
    n, (rows, converged) = len(a), orthogonal_columns(a, vectors)
    records = zip(jnp.unstack(abs_squared(rows[:, :n]).sum(1)), jnp.unstack(rows), strict=True)
    squares, rows = map(jnp.stack, zip(*ordering.sort(list(records), descending=True), strict=True))
    values = jnp.where(converged, jnp.sqrt(squares), np.nan)
    if not vectors:
        return values, []
    known = has_direction(squares)
    left = times_real(rows[:, :n], jnp.where(known, quick.rsqrt(squares), 0)[:, None])
    return values, [_completed(left, known.sum(dtype=np.int32)), rows[:, n:]]


def _of_tall(a: jax.Array, full_matrices: bool, vectors: bool) -> tuple[jax.Array, list[jax.Array]]:
    m, n = a.shape
    if m == n:
        return _of_square(a, vectors)
    q, r = qr(a, full_matrices=full_matrices and vectors)
    values, sides = _of_square(r[:n], vectors)
    if vectors:
        sides[0] = jnp.concatenate([jnp.matmul(sides[0], q.T[:n], precision="highest"), q.T[n:]])
    return values, sides


def _with_positive_pivots(
    left: jax.Array, right: jax.Array, good: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Turns pairs until each right vector's largest entry is real and positive. NaN unless good."""
    is_complex = jnp.iscomplexobj(right)
    sizes = abs_squared(right) if is_complex else abs(right)
    places = lax.broadcasted_iota(np.int32, right.shape, 1)
    columns = zip(*(jnp.unstack(x, axis=1) for x in (sizes, right, places)), strict=True)
    size, pivot, place = ordering.first_largest(list(columns))
    one = jnp.where(good, np.ones((), sizes.dtype), np.nan)
    if is_complex:
        phases = times_real(pivot.conj(), quick.rsqrt(size) * one)[:, None]
    else:
        phases = jnp.where(pivot < 0, -one, one)[:, None]
    right, paired = right * phases, min(len(left), len(right))
    if is_complex:
        right = lax.complex(right.real, jnp.where(places == place[:, None], 0, right.imag))
    return jnp.concatenate([left[:paired] * phases[:paired], times_real(left[paired:], one)]), right


class Scaled(NamedTuple):
    """The decomposition of `shrink` times a matrix, with any phases. `scale` undoes that."""

    scale: jax.Array
    shrink: jax.Array
    values: jax.Array  # NaN if the matrix is not finite.
    sides: list[jax.Array]  # The left vectors and the right, if they are wanted.


def scaled_svd(a: jax.Array, full_matrices: bool = False, vectors: bool = True) -> Scaled:
    scale, shrink = scale_and_reciprocal(a, scaling.headroom(a.dtype, max(a.shape)))
    a, is_wide = times_real(a, shrink), a.shape[0] < a.shape[1]
    values, sides = _of_tall(a.conj().T if is_wide else a, full_matrices, vectors)
    values = jnp.where(scale > 0, values, np.nan)
    return Scaled(scale, shrink, values, sides[::-1] if is_wide else sides)


def sum_of_outer_products(left: jax.Array, right: jax.Array) -> jax.Array:
    """Of each row of `left`, and the conjugate of that of `right`."""
    return jnp.matmul(left.T, right.conj(), precision="highest")


def with_last_times(x: jax.Array, sign: jax.Array) -> jax.Array:
    return jnp.concatenate([x[:-1], x[-1:] * sign])


@functools.partial(jax.jit, static_argnames=("full_matrices", "vectors", "proper"))
def svd(
    a: jax.Array, *, full_matrices: bool = False, vectors: bool = True, proper: bool = False
) -> list[jax.Array]:
    """The values in descending order, and then U and Vᴴ if they are wanted.

    U and V are orthonormal at any rank, and rotations if `proper`. All are NaN if the matrix is not
    finite.
    """
    scale, _, values, sides = scaled_svd(a, full_matrices, vectors or proper)
    if not sides:
        return [values * scale]
    left, right = _with_positive_pivots(sides[0], sides[1], good=values[0] >= 0)
    if proper:
        of_left, of_right = orientation(left), orientation(right)
        left, right = with_last_times(left, of_left), with_last_times(right, of_right)
        values = with_last_times(values, of_left * of_right)
    return [values * scale, left.T, right.conj()][: 3 if vectors else 1]
