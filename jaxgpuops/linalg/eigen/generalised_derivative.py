"""The derivative of A v = w B v, as that of the ordinary problem of C = X A Xᴴ, where X B Xᴴ = I.

Any such X will do, and the solution has one at hand: with X = Vᴴ, C is diag(w) and its vectors are
the identity. So nothing is factored or solved again.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import rule_primitive
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.sharding import broadcast_like, shard_batch_like
from jaxgpuops.fusion.tangents import DERIVATIVE
from jaxgpuops.linalg import in_threads
from jaxgpuops.linalg.eigen import derivative, ties
from jaxgpuops.linalg.eigen.derivative import Pair
from jaxgpuops.linalg.eigen.followed import followed
from jaxgpuops.linalg.eigen.sizes import leading_square
from jaxgpuops.linalg.matrices import (
    adjoint,
    hermitian,
    is_largest,
    on_diagonal,
    over_real,
    product,
)

LARGEST_BYTES_IN_THREAD = 144  # Of a matrix. Past it the derivative has too many instructions.

_in_threads = in_threads.InThreads("generalised_eigh_derivative")


def _reduced_tangents(da: Any, db: Any, w0: jax.Array, reduced: Pair) -> tuple[jax.Array, Any]:
    """A tangent that is zero is None."""
    c, basis = reduced
    on_a, on_b = jax.tree.map(lambda m: product(adjoint(basis), product(m, basis)), (da, db))
    if on_b is None:
        return hermitian(on_a, None), None
    # Two vectors may share the motion that keeps them orthogonal in any way. The one with the
    # larger value takes most, or it would cancel in the other's tangent.
    own, other = jnp.abs(w0[..., None, :]) / 2, jnp.abs(w0[..., :, None]) / 2
    shares = jnp.where(own == other, 0.5, own / jnp.where(own == other, 1, own + other))
    motion = on_b * shares.astype(c.dtype)
    dc = -2 * product(c, motion)
    return hermitian(dc if on_a is None else dc + on_a, None), -product(basis, motion)


def _tangents_of_both(_: Any, both: jax.Array, reduced: Pair, w0: jax.Array) -> Pair:
    da, db = lax.split(both, [both.shape[-1]] * 2, both.ndim - 2)
    return _reduced_tangents(da, db, w0, reduced)


def _reduced(a: jax.Array, b: jax.Array, w0: jax.Array, v0: jax.Array) -> list[jax.Array]:
    """C and Xᴴ, as smooth functions of `a` and `b`."""
    both = jnp.concatenate([broadcast_like(m, jax.typeof(v0)) for m in (a, b)], -2)
    c = jnp.where(on_diagonal(v0), w0[..., None, :], 0).astype(v0.dtype)
    return followed(_tangents_of_both, both, (c, v0), w0)


def _tied_pairs(solution: Pair, sizes: jax.Array | None, a: jax.Array, b: jax.Array) -> jax.Array:
    (w, v), b = solution, leading_square(b, sizes, on_diagonal(b).astype(b.dtype))
    diagonal = jnp.where(on_diagonal(b), b.real, 0).sum(-2, keepdims=True)
    scales = lax.rsqrt(diagonal)
    a, b = (m * scales.astype(m.dtype) * scales.mT.astype(m.dtype) for m in (a, b))
    return ties.tied_pairs(w, over_real(v, scales.mT), sizes, a, b)


def _original_vectors(u: jax.Array, basis: jax.Array, v0: jax.Array) -> jax.Array:
    """The entries that are real in V0 stay so."""
    v = product(basis, u)
    if not jnp.iscomplexobj(v):
        return v
    pivots = is_largest(v0.real)
    pivot = jnp.where(pivots, v, 0).sum(-2, keepdims=True)
    pivot = jnp.where(pivot == 0, 1, pivot)
    v *= over_real(pivot.conj(), jnp.abs(pivot))
    return jnp.where(pivots, v.real.astype(v.dtype), v)


def _results_and_tangents(
    primals: Pair,
    tangents: Sequence[jax.Array | None],
    solution: Pair,
    sizes: jax.Array | None,
    *,
    triangle: str | None,
    vectors: bool,
    repeated_within: float | None,
) -> tuple[list[jax.Array], list[jax.Array]]:
    w0, v0 = solution
    a, b, da, db = jax.tree.map(
        lambda m: leading_square(hermitian(m, triangle), sizes), (*primals, *tangents)
    )
    tied = _tied_pairs(solution, sizes, *lax.stop_gradient((a, b)))
    c, basis = _reduced(a, b, w0, v0)
    dc, d_basis = _reduced_tangents(da, db, w0, (c, basis))
    identity = leading_square(jnp.where(on_diagonal(v0), 1, jnp.zeros_like(v0)), sizes)
    motion = derivative.motion(c, dc, (w0, identity), tied, sizes, repeated_within)
    v, dv = rule_primitive.partial_jvp(
        _original_vectors, (motion.v, basis, v0), (motion.dv, d_basis, None)
    )
    return motion._replace(v=leading_square(v, sizes), dv=dv).finished(sizes, vectors)


@functools.partial(
    jax.jit, static_argnames=("triangle", "vectors", "repeated_within", "implementation")
)
def jvp(
    primals: Pair,
    tangents: Sequence[jax.Array | None],
    solution: Pair,
    sizes: jax.Array | None,
    *,
    implementation: Implementation,
    **how: Any,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The results and their tangents, given the solution at `stop_gradient(primals)`."""
    both, v = functools.partial(_results_and_tangents, **how), solution[1]
    operands = jax.tree.map(
        lambda x: shard_batch_like(x, jax.typeof(v), v.ndim - 2),
        (primals, tangents, solution, sizes),
    )
    results, derivatives = both(*operands)
    matrix_bytes = v.shape[-1] ** 2 * v.dtype.itemsize
    if in_threads.suits(v, implementation) and matrix_bytes <= LARGEST_BYTES_IN_THREAD:
        name = DERIVATIVE + ("eigh" if how["vectors"] else "eigvalsh")
        derivatives = _in_threads(
            name, lambda *xs: both(*xs)[1], operands, v.ndim - 2, implementation
        )
    return results, derivatives
