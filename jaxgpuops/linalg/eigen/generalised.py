"""A v = w B v, as the ordinary problem of X A Xᴴ, where X is the inverse of B's Cholesky factor."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import ForRules
from jaxgpuops._core.sharding import call_with_auto_axes
from jaxgpuops.linalg.eigen import derivative, ties
from jaxgpuops.linalg.eigen.primitive import eigendecomposition, solve_at
from jaxgpuops.linalg.eigen.sizes import leading_square
from jaxgpuops.linalg.matrices import (
    adjoint,
    hermitian,
    on_diagonal,
    product,
    row_and_column,
    with_positive_pivots,
)

# Elimination takes a pass through memory for each column, so past here it is cuSOLVER's job.
ELIMINATED_ORDER = 8


def _eliminate(b: jax.Array, identity: jax.Array) -> jax.Array:
    """X by the row operations that make B triangular, in elementwise work that fuses."""
    row, _ = row_and_column(b)
    x = identity
    for j in range(b.shape[-1]):
        pivot = b[..., j : j + 1, j : j + 1].real
        factor = lax.rsqrt(jnp.where(pivot > 0, pivot, -1)).astype(b.dtype)
        below = jnp.where(row > j, b[..., :, j : j + 1] * factor, 0)
        finished = x[..., j : j + 1, :] * factor
        b, x = b - below * adjoint(below), jnp.where(row == j, finished, x - below * finished)
    return x


def _inverse_factor(b: jax.Array) -> jax.Array:
    identity = on_diagonal(b).astype(b.dtype)
    if isinstance(b.shape[-1], int) and b.shape[-1] <= ELIMINATED_ORDER:
        x = _eliminate(b, identity)
    else:
        factor = lax.linalg.cholesky(b, symmetrize_input=False)
        x = lax.linalg.triangular_solve(
            factor, identity + jnp.zeros_like(b), left_side=True, lower=True
        )
    finite = jnp.isfinite(b).all((-2, -1), keepdims=True)
    # A NaN constant would trip jax_debug_nans, so here as in elimination it is the root of -1.
    nan = jnp.sqrt(jnp.where(finite, 1, -1).astype(np.finfo(b.dtype).dtype))
    return jnp.where(finite, x, nan.astype(x.dtype))


@functools.partial(jax.jit, static_argnames="triangle")
def _to_ordinary(
    a: jax.Array, b: jax.Array, sizes: jax.Array | None, triangle: str | None
) -> tuple[jax.Array, ...]:
    """The ordinary problem, X, A and B. X holds NaN unless B is finite and positive definite."""

    def reduce(a: jax.Array, b: jax.Array, sizes: jax.Array | None) -> tuple[jax.Array, ...]:
        a, b = leading_square(hermitian(a, triangle), sizes), hermitian(b, triangle)
        b = leading_square(b, sizes, on_diagonal(b).astype(b.dtype))
        x = _inverse_factor(b)
        return product(product(x, a), adjoint(x)), x, a, b

    return call_with_auto_axes(reduce, a.ndim - 2, a, b, sizes)


@jax.jit
def _original_vectors(v: jax.Array, x: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """With vᴴ B v = 1."""
    return leading_square(with_positive_pivots(product(adjoint(x), v)), sizes)


class _Options(NamedTuple):
    vectors: bool
    repeated_within: ForRules
    implementation: Implementation


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve_reduced(
    options: _Options, reduced: tuple[jax.Array, ...], sizes: jax.Array | None
) -> list[jax.Array]:
    """It has its own rule, since A and B set the values' errors, and X must meet no NaN."""
    ordinary, x, _, _ = reduced
    operands = [ordinary] if sizes is None else [ordinary, sizes]
    w, *v = eigendecomposition(*operands, triangle=None, **options._asdict())
    return [w, _original_vectors(v[0], x, sizes)] if v else [w]


def _tied_pairs(
    w: jax.Array, v: jax.Array, sizes: jax.Array | None, x: jax.Array, a: jax.Array, b: jax.Array
) -> jax.Array:
    diagonal = jnp.where(on_diagonal(b), b.real, 0).sum(-2, keepdims=True)
    scales = lax.rsqrt(diagonal).astype(b.dtype)
    a, b = (m * scales * scales.mT for m in (a, b))
    return ties.tied_pairs(w, product(adjoint(x / scales), v), sizes, a, b)


@functools.partial(jax.jit, static_argnames="options")
def _tangents(
    options: _Options,
    reduced: tuple[jax.Array, ...],
    d_reduced: tuple[jax.Array, ...],
    solution: derivative.Pair,
    sizes: jax.Array | None,
) -> tuple[list[jax.Array], list[jax.Array]]:
    ordinary, d_ordinary = (hermitian(m[0], None) for m in (reduced, d_reduced))
    tied = _tied_pairs(*solution, sizes, *lax.stop_gradient(reduced[1:]))
    within = options.repeated_within.value
    motion = derivative.motion(ordinary, d_ordinary, solution, tied, sizes, within)
    v, dv = jax.jvp(
        functools.partial(_original_vectors, sizes=sizes),
        (motion.v, reduced[1]),
        (motion.dv, d_reduced[1]),
    )
    return motion._replace(v=v, dv=dv).finished(sizes, options.vectors)


@_solve_reduced.defjvp
def _solve_reduced_jvp(options: _Options, primals: Any, tangents: Any) -> Any:
    reduced, sizes = primals
    solution = solve_at(reduced[0], sizes, implementation=options.implementation)
    return _tangents(options, reduced, tangents[0], solution, sizes)


def solve(
    a: jax.Array, b: jax.Array, sizes: jax.Array | None, triangle: str | None, **options: Any
) -> list[jax.Array]:
    """The values, and then the vectors if asked. The options are `eigendecomposition`'s."""
    reduced = _to_ordinary(a, b, sizes, triangle)
    if 0 in reduced[0].shape:
        return eigendecomposition(reduced[0], triangle=None, **options)
    return _solve_reduced(_Options(**options), reduced, sizes)
