"""Makes vectors orthogonal by rotating them in pairs (Hestenes, 1958).

A pair is judged by its own angle, whatever its lengths. So a matrix keeps its small singular values
however its columns are scaled (Demmel and Veselić, 1992).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.linalg.routines.arithmetic import abs_squared, real_product, times_real
from pallas_kernels.linalg.tournament import tournament
from pallas_kernels.team.compiler import quick

# A guard against a hang. A dependent vector may shrink by just ε a sweep until it is negligible,
# which takes 20 sweeps in float64.
MAX_SWEEPS = 60


class _Products(NamedTuple):
    """Of each pair (x, y) of a round."""

    xx: jax.Array
    yy: jax.Array
    xy: jax.Array


class _State(NamedTuple):
    rows: jax.Array
    # Carried, or XLA would compute them twice in the interpreter, and round the two differently.
    # A rotation from two values of a small gap is far from orthogonal.
    products: _Products
    rounds: jax.Array
    rounds_needed: jax.Array  # A whole sweep past the last rotation that disturbed other pairs.


def least_square(dtype: np.dtype) -> float:
    """A vector with a smaller square is too near underflow to have angles, and is not rotated."""
    info = np.finfo(dtype)
    return float(info.tiny) / float(info.eps) ** 2


def _rotations(products: _Products, length: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each pair: a cosine, a sine, and whether those may disturb other pairs."""
    xx, yy, xy = products
    eps = float(np.finfo(xx.dtype).eps)
    x_is_longer = xx > yy
    larger, smaller = lax.select(x_is_longer, xx, yy), lax.select(x_is_longer, yy, xx)
    # Relative to the larger square, since fourth powers would leave the range.
    shrink = quick.reciprocal(larger)
    coupling, gap = times_real(xy, shrink), (larger - smaller) * shrink
    overlap, gap_squared = real_product(coupling, xy), gap * gap

    inverse_radius = quick.rsqrt(gap_squared + 4 * abs_squared(coupling))
    cosine_squared = 0.5 + 0.5 * gap * inverse_radius
    secant = quick.rsqrt(cosine_squared)
    sine = times_real(coupling, lax.select(x_is_longer, -secant, secant) * inverse_radius)

    rounding = length * eps**2
    rotates = (overlap > rounding * smaller) & (smaller > least_square(xx.dtype))
    # A rotation passes on about (its pair's cosine / gap) of each other cosine. A sweep in which
    # those are all under √ε leaves only rounding, so no further sweep has to confirm it.
    disturbs = rotates & (overlap > eps * gap_squared * smaller)
    return jnp.where(rotates, cosine_squared * secant, 1), jnp.where(rotates, sine, 0), disturbs


def orthogonalise(rows: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Rotates rows until their first `length` entries are orthogonal, and says whether they are.

    The rows come back in any order. Their squares must be finite, with normal reciprocals.
    """
    count = len(rows)
    if count == 1:
        return rows, jnp.bool_(True)
    pairs, seats = tournament(count)
    sweep = count - 1 + count % 2
    left, right = zip(*pairs, strict=True)

    def sides(rows: jax.Array) -> list[jax.Array]:
        return [jnp.stack([rows[i] for i in side]) for side in (left, right)]

    def measure(rows: jax.Array) -> _Products:
        x, y = sides(rows[:, :length])
        return _Products(abs_squared(x).sum(1), abs_squared(y).sum(1), (x.conj() * y).sum(1))

    def play_round(state: _State) -> _State:
        cosine, sine, disturbs = _rotations(state.products, length)
        (x, y), cosine, sine = sides(state.rows), cosine[:, None], sine[:, None]
        x, y = times_real(x, cosine) - sine.conj() * y, times_real(y, cosine) + sine * x
        rotated = dict(zip(left + right, jnp.unstack(x) + jnp.unstack(y), strict=True))
        rows = jnp.stack([rotated[i] if i in rotated else state.rows[i] for i in seats])
        rounds = state.rounds + 1
        needed = lax.select(disturbs.any(), rounds + sweep, state.rounds_needed)
        return _State(rows, measure(rows), rounds, needed)

    rows, _, rounds, needed = lax.while_loop(
        lambda state: state.rounds < jnp.minimum(state.rounds_needed, MAX_SWEEPS * sweep),
        play_round,
        _State(rows, measure(rows), jnp.int32(0), jnp.int32(sweep)),
    )
    return rows, rounds == needed
