"""The derivative of an eigendecomposition: the true one, or NaN where tied values have none.

Tied values form blocks, and the vectors of a block are followed as a basis of its subspace, which
is smooth. That is all that a simple value or its vector needs, to any order. The vectors' turning
within a block is left to `cotangents` in reverse mode, and is otherwise `undefined`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops.linalg.eigen import cotangents, ties
from jaxgpuops.linalg.eigen.followed import followed
from jaxgpuops.linalg.eigen.mixing import Pair, mixing
from jaxgpuops.linalg.eigen.radius import spectral_radius
from jaxgpuops.linalg.eigen.sizes import leading_square, leading_values
from jaxgpuops.linalg.eigen.undefined import undefined
from jaxgpuops.linalg.matrices import adjoint, hermitian, is_largest, on_diagonal, product


def _overlap(v: jax.Array, v0: jax.Array) -> jax.Array:
    return product(adjoint(v0), v)


def _mixing(
    a: jax.Array, moved: jax.Array, v: jax.Array, w0: jax.Array, v0: jax.Array, blocks: jax.Array
) -> Pair:
    """X and N with dV = V0 X and dM = N, where A V = V M, M is in blocks, and `moved` is dA V."""
    return mixing(
        product(adjoint(v0), moved),
        functools.partial(product, product(adjoint(v0), product(a, v0))),
        jnp.where(blocks, product(adjoint(v), product(a, v)), 0),
        _overlap(v, v0),
        w0[..., None, :] - w0[..., :, None],
        blocks,
    )


def _value_tangents(v: jax.Array, moved: jax.Array) -> jax.Array:
    return (v.conj() * moved).sum(-2).real


def with_real_pivots(v: jax.Array, v0: jax.Array, dv: jax.Array) -> jax.Array:
    """Turns each vector's phase in `dv`, so that its largest entry stays real."""
    if not jnp.iscomplexobj(v):
        return dv
    # Among entries of one size, that is the one with the largest real part.
    pivots = is_largest(v0.real)
    drift, size = (jnp.where(pivots, y, 0).sum(-2, keepdims=True) for y in (dv.imag, v.real))
    return dv - v * (drift / jnp.where(size == 0, 1, size)).astype(v.dtype) * 1j


def _vector_tangents(v: jax.Array, v0: jax.Array, x: jax.Array) -> jax.Array:
    return with_real_pivots(v, v0, product(v0, x))


def _smooth_tangents(
    a: jax.Array, da: jax.Array, solution: Pair, w0: jax.Array, v0: jax.Array, blocks: jax.Array
) -> Pair:
    _, v = solution
    moved = product(da, v)
    x, _ = _mixing(a, moved, v, w0, v0, blocks)
    return _value_tangents(v, moved), _vector_tangents(v, v0, x)


def followed_pairs(
    a: jax.Array, w0: jax.Array, v0: jax.Array, blocks: jax.Array
) -> list[jax.Array]:
    """(w0, v0) as a smooth function of `a`, in which the vectors of a block don't mix."""
    return followed(_smooth_tangents, a, (w0, v0), w0, v0, blocks)


def with_first_derivatives_only(
    w: jax.Array, v: jax.Array, columns: jax.Array, watched: jax.Array
) -> Pair:
    """A tied value has only a first derivative, so an outer one finds NaN."""
    marks = undefined(columns, watched, when="moved")
    return w - marks[..., 0, :].real, v - marks


class Ties(NamedTuple):
    columns: jax.Array  # Whether each value is tied to another.
    coupling: jax.Array  # The tangent, between tied vectors.
    moved: jax.Array  # dA V.
    watched: jax.Array  # A V0, whose derivative tells which vectors an outer derivative disturbs.


class Motion(NamedTuple):
    """A decomposition and its tangents, with no NaN yet.

    Do any product with the vectors before `finished`, or its transpose would spread their NaN.
    """

    w: jax.Array
    v: jax.Array
    dw: jax.Array
    dv: jax.Array
    ties: Ties | None  # None if the caller has vouched for them.

    def finished(self, sizes: jax.Array | None, vectors: bool) -> tuple[list[Any], list[Any]]:
        """The results and their tangents: of the values, and then of the vectors if asked."""
        w, v, dw, dv, tied = self
        if tied is not None:
            w, v = with_first_derivatives_only(w, v, tied.columns, tied.watched)
            in_tangent = undefined(tied.columns, tied.moved, tied.watched, when="moved")
            dw -= in_tangent[..., 0, :].real
            dv -= undefined(tied.columns, tied.coupling, when="forward")
        count = 1 + vectors
        return [w, v][:count], [leading_values(dw, sizes), leading_square(dv, sizes)][:count]


def blocks_of(
    w: jax.Array, tied: jax.Array, sizes: jax.Array | None, repeated_within: float | None
) -> jax.Array:
    if repeated_within is not None:
        reach = repeated_within * spectral_radius(w)[..., None, None]
        tied |= jnp.abs(w[..., None, :] - w[..., :, None]) <= reach
    # The padding is zero, so it mixes with nothing, and may equal a real value.
    return leading_square(tied, sizes, True)


def motion(
    a: jax.Array,
    da: jax.Array,
    solution: Pair,
    tied: jax.Array,
    sizes: jax.Array | None,
    repeated_within: float | None,
) -> Motion:
    """`a` and `da` are Hermitian, and zero past the sizes. The rest must have no derivatives."""
    w0, v0 = solution
    blocks = blocks_of(w0, tied, sizes, repeated_within)
    w, v = followed_pairs(a, w0, v0, blocks)
    moved = product(da, v)
    dw, (x, n) = _value_tangents(v, moved), _mixing(a, moved, v, w0, v0, blocks)
    if repeated_within is not None:
        return Motion(w, v, dw, _vector_tangents(v, v0, x), None)
    dw, x = cotangents.judged_in_reverse(dw, x, n, _overlap(v, v0), w0, tied)
    tied &= ~on_diagonal(v0)
    found = Ties(tied.any(-2), jnp.where(tied, n, 0), moved, product(a, v0))
    return Motion(w, v, dw, _vector_tangents(v, v0, x), found)


@functools.partial(jax.jit, static_argnames=("triangle", "vectors", "repeated_within"))
def jvp(
    a: jax.Array,
    da: jax.Array,
    solution: Pair,
    sizes: jax.Array | None = None,
    *,
    triangle: str | None,
    vectors: bool,
    repeated_within: float | None,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    """Of the ordinary problem, given its solution at `stop_gradient(a)`."""
    a, da = (leading_square(hermitian(x, triangle), sizes) for x in (a, da))
    tied = ties.tied_pairs(*solution, sizes, lax.stop_gradient(a))
    return motion(a, da, solution, tied, sizes, repeated_within).finished(sizes, vectors)


def results(
    a: jax.Array,
    solution: Pair,
    sizes: jax.Array | None = None,
    *,
    triangle: str | None,
    repeated_within: float | None,
) -> Pair:
    """The values and vectors that `jvp` returns: `solution`, ready for an outer derivative."""
    (w0, v0), a = solution, leading_square(hermitian(a, triangle), sizes)
    tied = ties.tied_pairs(w0, v0, sizes, lax.stop_gradient(a))
    w, v = followed_pairs(a, w0, v0, blocks_of(w0, tied, sizes, repeated_within))
    if repeated_within is not None:
        return w, v
    return with_first_derivatives_only(w, v, (tied & ~on_diagonal(v0)).any(-2), product(a, v0))
