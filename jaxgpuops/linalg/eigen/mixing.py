"""How the vectors of a Hermitian operator mix when it changes, in a fixed basis of its vectors.

The followed vectors Z satisfy H Z = Z M, where M is in blocks. In value Z is the start of the basis
and M is diagonal, so the solution is a division. Solving implicitly keeps the higher derivatives,
and in a fixed basis no vector's depend on the gaps between others.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops.linalg.matrices import adjoint, over_real, product

Pair = tuple[jax.Array, jax.Array]


def with_rows(x: jax.Array, count: int) -> jax.Array:
    """Cut short, or followed by zeros."""
    if isinstance(count, int) and count > x.shape[-2]:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, count - x.shape[-2]), (0, 0)])
    return lax.slice_in_dim(x, 0, count, axis=-2)


def mixing(
    change: jax.Array,
    operator: Callable[[jax.Array], jax.Array],
    m: jax.Array,
    overlap: jax.Array,
    gaps: jax.Array,
    blocks: jax.Array,
) -> Pair:
    """The coordinates X of dZ, and N = dM. Both have a column for each followed vector.

    Args:
        change: The coordinates of dH Z.
        operator: H, on coordinates.
        m: M, which is zero outside its blocks.
        overlap: The coordinates of Z, and of any more vectors that dZ may be held orthogonal to.
        gaps: Each followed value less each of the basis's. Where one is infinite, X is zero.
        blocks: Marks the vectors of `overlap` that each column of dZ is orthogonal to.
    """
    rows, held = change.shape[-2], blocks.shape[-2]
    is_held = with_rows(blocks, rows)
    divisors, inner_gaps = jnp.where(is_held, 1, gaps), jnp.where(blocks, with_rows(gaps, held), 0)

    def equations(x: jax.Array, n: jax.Array) -> Pair:
        change = product(x, m) - operator(x) + product(overlap, jnp.where(blocks, n, 0))
        return change, jnp.where(blocks, product(adjoint(overlap), x), n)

    def solve(change: jax.Array, turn: jax.Array) -> Pair:
        """At the point where it is used, the equations are their own transpose."""
        x = jnp.where(is_held, with_rows(turn, rows), over_real(change, divisors))
        n = with_rows(change, held) - turn * inner_gaps.astype(turn.dtype)
        return x, jnp.where(blocks, n, turn)

    def split(both: jax.Array) -> Pair:
        upper, lower = lax.split(both, [rows, held], both.ndim - 2)
        return upper, lower

    def solve_joined(_: object, both: jax.Array) -> jax.Array:
        return jnp.concatenate(solve(*split(both)), -2)

    # JAX can't transpose a solve for two arrays if one of them is a constant zero.
    solution = lax.custom_linear_solve(
        lambda both: jnp.concatenate(equations(*split(both)), -2),
        jnp.concatenate([change, jnp.zeros_like(with_rows(change, held))], -2),
        solve_joined,
        solve_joined,
    )
    return split(solution)
