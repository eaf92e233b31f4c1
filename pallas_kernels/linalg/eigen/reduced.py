"""What a reduction to tridiagonal form, A = scale Q T Qᴴ, leaves in memory for the next kernels."""

from typing import NamedTuple

import jax

from pallas_kernels import team

ROW_ALIGNMENT = 4  # Entries. That is whole chunks in every type.


def pitch(n: int) -> int:
    """Between the rows of `reflectors`."""
    return team.round_up(n, ROW_ALIGNMENT)


class Reduced(NamedTuple):
    """Q is the product of the reflections I - tau v vᴴ from k = n - 1 down to 1, in that order."""

    pairs: jax.Array  # (batch, n, 2): T's diagonal entries, and their couplings to the next row.
    scales: jax.Array  # (batch,): a power of two, or NaN for a matrix that is not finite.
    # Row k starts with the k entries of v, and has zeros to the end of their last chunk.
    reflectors: jax.Array | None = None  # (batch, pitch, pitch)
    taus: jax.Array | None = None  # (batch, n)


def present(**inputs: jax.Array | None) -> dict[str, jax.Array]:
    """A kernel's inputs, without those that this call lacks."""
    return {name: x for name, x in inputs.items() if x is not None}
