"""A v = w B v, as the ordinary problem of L⁻¹ A L⁻ᴴ, where L is B's Cholesky factor."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.linalg.routines import limits, ordering
from pallas_kernels.linalg.routines.arithmetic import abs_squared, scale_and_reciprocal, times_real
from pallas_kernels.linalg.routines.cholesky import cholesky_operation
from pallas_kernels.linalg.routines.eigh import eigh
from pallas_kernels.linalg.routines.entries import hermitian
from pallas_kernels.linalg.routines.triangular import solve_triangular


@jax.jit
def _with_positive_pivot(v: jax.Array) -> jax.Array:
    """Turns a vector's phase so that its largest entry is real and positive."""
    if not jnp.iscomplexobj(v):
        (pivot,) = ordering.first_largest([(jnp.abs(x), x) for x in jnp.unstack(v)])[1:]
        return v * jnp.where(pivot < 0, -1, 1).astype(v.dtype)
    scaled, places = times_real(v, scale_and_reciprocal(v)[1]), np.arange(len(v), dtype=np.int32)
    entries = zip(jnp.unstack(abs_squared(scaled)), jnp.unstack(scaled), places, strict=True)
    square, pivot, place = ordering.first_largest(list(entries))
    v *= times_real(pivot.conj(), lax.rsqrt(square))
    return jnp.where(places == place, v.real.astype(v.dtype), v)


def generalised_eigh_operation(
    a: jax.Array,
    b: jax.Array,
    size: jax.Array | None = None,
    *,
    triangle: str | None,
    vectors: bool,
    **_: None,
) -> list[jax.Array]:
    limits.check_eigh_fits(a.shape, a.dtype)
    a = hermitian(a, triangle)
    if size is not None:
        size = size.reshape(())
        inside = np.indices(a.shape, np.int32).max(0) < size
        a, b = jnp.where(inside, a, 0), jnp.where(inside, b, np.eye(len(b), dtype=b.dtype))
    (factor,) = cholesky_operation(b, triangle=triangle, upper=False)
    half_way = solve_triangular(factor, a, lower=True)
    # The upper triangle is the one that needs no other entries of the last solve.
    ordinary = solve_triangular(factor, half_way.T.conj(), lower=True)
    w, *u = eigh(ordinary, size, triangle="U", vectors=vectors)
    if not vectors:
        return [w]
    columns = jnp.unstack(solve_triangular(factor.T.conj(), u[0], lower=False), axis=1)
    v = jnp.stack(list(map(_with_positive_pivot, columns)), 1)
    return [w, v if size is None else jnp.where(inside, v, 0)]
