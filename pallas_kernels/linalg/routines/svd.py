"""The singular value decomposition, by one-sided Jacobi rotations, after QR if it is not square.

Here singular vectors are the rows of arrays.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.routines import one_sided_jacobi, ordering
from pallas_kernels.linalg.routines.arithmetic import abs_squared, scale_and_reciprocal, times_real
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


def _of_square(a: jax.Array, vectors: bool) -> tuple[jax.Array, list[jax.Array]]:
    """The values, which are NaN if Jacobi fails, and the left and right vectors if wanted."""
    n = len(a)
    rows = jnp.concatenate([a.T, np.eye(n, dtype=a.dtype)], 1) if vectors else a.T
    rows, converged = one_sided_jacobi.orthogonalise(rows, n)
    # Each rotation stretches its vectors by a rounding error, which the right ones have recorded.
    if vectors:
        rows = times_real(rows, quick.rsqrt(abs_squared(rows[:, n:]).sum(1, keepdims=True)))
    records = zip(jnp.unstack(abs_squared(rows[:, :n]).sum(1)), jnp.unstack(rows), strict=True)
    squares, rows = map(jnp.stack, zip(*ordering.sort(list(records), descending=True), strict=True))
    values = jnp.where(converged, jnp.sqrt(squares), np.nan)
    if not vectors:
        return values, []
    # With a margin, since a vector that was just too short to rotate has been rounded since.
    has_direction = squares > 2 * one_sided_jacobi.least_square(a.dtype)
    left = times_real(rows[:, :n], jnp.where(has_direction, quick.rsqrt(squares), 0)[:, None])
    return values, [_completed(left, has_direction.sum(dtype=np.int32)), rows[:, n:]]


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


@functools.partial(jax.jit, static_argnames=("full_matrices", "vectors"))
def svd(a: jax.Array, *, full_matrices: bool = False, vectors: bool = True) -> list[jax.Array]:
    """The values in descending order, and then U and Vᴴ if they are wanted.

    U and V are orthonormal at any rank. All are NaN if the matrix is not finite.
    """
    scale, shrink = scale_and_reciprocal(a, scaling.headroom(a.dtype, max(a.shape)))
    a, is_wide = times_real(a, shrink), a.shape[0] < a.shape[1]
    values, sides = _of_tall(a.conj().T if is_wide else a, full_matrices, vectors)
    values *= scale
    if not vectors:
        return [values]
    left, right = sides[::-1] if is_wide else sides
    left, right = _with_positive_pivots(left, right, good=values[0] >= 0)
    return [values, left.T, right.conj()]
