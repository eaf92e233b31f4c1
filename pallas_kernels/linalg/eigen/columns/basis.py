"""Multiplies out the reflections that reduced a crew's matrix.

H A is A plus v times one factor for each column, and the factors come from vᴴ A. So one pass of
`products.update_and_multiply` applies a reflection, and also finds the next one's factors.
"""

from collections.abc import Callable

import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.linalg.eigen.columns.crew import Crew
from pallas_kernels.linalg.eigen.columns.products import update_and_multiply
from pallas_kernels.team import Value, conjugate


def _update_factors(mask: Value, products: Value, tau: Value) -> Value:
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
        return _update_factors(crew.columns <= k, sums + conjugate(of_identity), tau)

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
