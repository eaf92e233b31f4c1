"""Householder reflections H = I - tau v vᴴ: forms them, and applies them to a crew's matrix.

H A is A plus v times one factor for each column, and the factors come from vᴴ A. So one pass of
`products.update_and_multiply` applies a reflection, and also finds the next one's factors.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.crew import Crew
from pallas_kernels.linalg.products import update_and_multiply
from pallas_kernels.team import Complex, Member, Value, conjugate


class Reflection(NamedTuple):
    """Hᴴ clears all of a vector but one entry. v is that vector, with `pivot` for that entry."""

    remainder: Value  # What the entry becomes, which is real.
    pivot: Value
    tau: Value
    weight: Value  # 2 / |v|², which is tau if the vector is real.


def form(member: Member, norm_squared: Value, entry: Value) -> Reflection:
    """For a vector of this norm, and the entry that is to remain."""
    info, reciprocal = np.finfo(norm_squared.dtype), member.reciprocal
    inverse = member.rsqrt(norm_squared)
    norm = norm_squared * inverse
    norm += 0.5 * inverse * (norm_squared - norm * norm)  # H is only as unitary as this is exact.
    remainder = jnp.where(team.real_part(entry) < 0, norm, -norm)
    pivot = entry - remainder
    tau = weight = reciprocal(-remainder * team.real_part(pivot))
    if isinstance(entry, Complex):
        tau = pivot * reciprocal(team.abs_squared(pivot)) * reciprocal(-remainder)
    # A smaller vector's norm has lost digits to underflow, so that vector is dropped.
    reflects = norm_squared > float(info.tiny) / float(info.eps)
    remainder, tau, weight = team.select(reflects, (remainder, tau, weight), 0)
    return Reflection(remainder, entry - remainder, tau, weight)


def update_factors(mask: Value, products: Value, tau: Value) -> Value:
    """Those that apply H to the thread's columns in `mask`, whose vᴴ A is `products`."""
    return team.select(mask, products * -tau, 0)


def multiply_out(crew: Crew, size: Value, tau_of: Callable[[Value], Value]) -> None:
    """Replaces the reflections in a square of `size` with their product Q, from the smallest up.

    Column k holds a v of k entries, and then zeros. It builds Q - I, in which each column that is
    free of its reflection starts as zero.
    """
    member, layout, matrices = crew.member, crew.layout, crew.matrices
    n = layout.columns

    def step(k: Value, factors: Value) -> Value:
        """Applies reflection k, whose factors are known, and finds the next one's."""
        following = jnp.minimum(k + 1, n - 1)
        v, next_v = crew.place(0, k), crew.place(0, following)
        rows = jnp.where(k < size, k, 0)
        sums = update_and_multiply(
            crew, rows, [((matrices, v), factors)], (matrices, next_v), read=k - 1, written=k
        )
        of_identity = member.load(matrices, next_v + crew.rank, crew.columns < n, offsets=crew.own)
        tau = tau_of(following)
        crew.barrier()
        return update_factors(crew.columns <= k, sums + conjugate(of_identity), tau)

    zeros = crew.filled(0, layout.dtype)
    member.loop(0, member.opaque(n), 1, step, zeros)
    # The last column is the identity's alone.
    last = crew.place(crew.rank, jnp.maximum(size - 1, 0))
    member.store(matrices, last, zeros, crew.columns < n, offsets=crew.own)
    diagonal, inside = crew.place(crew.rank, crew.rank), crew.columns < n
    offsets = [column * (layout.pitch + 1) for column in crew.own]
    entries = member.load(matrices, diagonal, inside, offsets=offsets)
    member.store(
        matrices, diagonal, entries + crew.filled(1, layout.dtype), inside, offsets=offsets
    )
