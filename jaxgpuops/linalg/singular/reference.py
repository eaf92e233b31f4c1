"""The operations by `lax.linalg.svd`, with this project's scaling, signs and NaN handling."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.linalg.eigen.reference import in_parts
from jaxgpuops.linalg.matrices import adjoint, hermitian, is_largest, on_diagonal, product
from jaxgpuops.linalg.singular import shapes
from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.routines.arithmetic import abs_squared, times_real


def _solve(a: jax.Array, full_matrices: bool, vectors: bool) -> Any:
    solve = functools.partial(lax.linalg.svd, full_matrices=full_matrices, compute_uv=vectors)
    return in_parts(solve, a)


def _scale_and_reciprocal(x: jax.Array, axes: Any) -> tuple[jax.Array, jax.Array]:
    """Powers of two, by which scaling is exact. The first is NaN unless x is finite."""
    sizes = jnp.where(jnp.isfinite(x), jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)), np.inf)
    return scaling.scale_and_reciprocal(scaling.power_below(sizes.max(axes, keepdims=True)))


class _Scaled(NamedTuple):
    """The decomposition of `shrink` times a matrix. `s` is a row, and all have two matrix axes."""

    scale: jax.Array
    shrink: jax.Array
    s: jax.Array
    u: jax.Array
    v: jax.Array


def _near_one(a: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    scale, shrink = _scale_and_reciprocal(a, (-2, -1))
    return scale, shrink, jnp.where(scale > 0, times_real(a, shrink), 0)


def _scaled(a: jax.Array, full_matrices: bool = False) -> _Scaled:
    scale, shrink, a = _near_one(a)
    u, s, vh = _solve(a, full_matrices, True)
    factors = (jnp.where(scale > 0, x, np.nan) for x in (s[..., None, :], u, adjoint(vh)))
    return _Scaled(scale, shrink, *factors)


def _with_last_column_times(x: jax.Array, sign: jax.Array) -> jax.Array:
    return jnp.concatenate([x[..., :-1], x[..., -1:] * sign], -1)


def _orientation(q: jax.Array) -> jax.Array:
    return jnp.sign(jnp.linalg.det(q))[..., None, None]


def _with_positive_pivots(u: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    pivots = is_largest(jnp.abs(v))
    phases = jnp.sign(jnp.where(pivots, v, 0).sum(-2, keepdims=True)).conj()
    paired, v = min(u.shape[-1], v.shape[-1]), v * phases
    u = jnp.concatenate([u[..., :paired] * phases[..., :paired], u[..., paired:]], -1)
    return u, jnp.where(pivots, v.real.astype(v.dtype), v)


def _zeros(types: list[jax.ShapeDtypeStruct]) -> list[jax.Array]:
    return [jnp.zeros(x.shape, x.dtype) for x in types]


def svd(
    a: jax.Array, *, full_matrices: bool, vectors: bool, proper: bool, **_: Any
) -> list[jax.Array]:
    if 0 in a.shape:
        s, *factors = _zeros(shapes.svd(a, full_matrices=full_matrices, vectors=vectors))
        return [s, *(jnp.where(on_diagonal(x), 1, x) for x in factors)]
    if not vectors and not proper:
        scale, _shrink, a = _near_one(a)
        return [_solve(a, False, False) * scale[..., 0]]
    scale, _shrink, s, u, v = _scaled(a, full_matrices)
    u, v = _with_positive_pivots(u, v)
    if proper:
        of_u, of_v = _orientation(u), _orientation(v)
        s, u, v = map(_with_last_column_times, (s, u, v), (of_u * of_v, of_u, of_v))
    return [(s * scale)[..., 0, :], u, adjoint(v)][: 3 if vectors else 1]


def polar(a: jax.Array, *, side: str, proper: bool) -> list[jax.Array]:
    if 0 in a.shape:
        return _zeros(shapes.polar(a, side=side))
    scale, _, s, u, v = _scaled(a)
    if proper:
        sign = _orientation(u) * _orientation(v)
        s, u = _with_last_column_times(s, sign), _with_last_column_times(u, sign)
    axes = v if side == "right" else u
    p = hermitian(product(times_real(axes, s), adjoint(axes)), "U")
    return [product(u, adjoint(v)), times_real(p, scale)]


def _reciprocals(s: jax.Array, kept: jax.Array) -> jax.Array:
    return jnp.where(kept, 1 / s, 0)


def pinv(a: jax.Array, rtol: jax.Array) -> list[jax.Array]:
    if 0 in a.shape:
        return _zeros(shapes.pinv(a, rtol))
    _, shrink, s, u, v = _scaled(a)
    weights = _reciprocals(s, (s > 0) & (s > rtol * s[..., :1]))
    return [times_real(product(times_real(v, weights), adjoint(u)), shrink)]


def lstsq(a: jax.Array, b: jax.Array, rcond: jax.Array) -> list[jax.Array]:
    if 0 in a.shape:
        x, residuals, rank, s = _zeros(shapes.lstsq(a, b, rcond))
        return [x, residuals + abs_squared(b).sum(-2), rank, s]
    scale, shrink, s, u, v = _scaled(a)
    of_b, shrink_b = _scale_and_reciprocal(b, -2)
    b, kept = times_real(b, shrink_b), (s > 0) & (s >= rcond * s[..., :1])
    along = product(adjoint(u), b)
    x = product(times_real(v, _reciprocals(s, kept)), along)
    # The ratio of the scales may be out of range, but then only a zero solution is in range.
    ratios = of_b * shrink
    x = jnp.where((x == 0) & (ratios == np.inf), x, times_real(x, ratios))
    missed = b - product(u, jnp.where(kept.mT, along, 0))
    residuals = abs_squared(missed).sum(-2, keepdims=True) * of_b * of_b
    results = x, residuals[..., 0, :], kept.sum((-2, -1), np.int32), (s * scale)[..., 0, :]
    types = shapes.lstsq(a, b, rcond)
    return [jnp.broadcast_to(y, like.shape) for y, like in zip(results, types, strict=True)]
