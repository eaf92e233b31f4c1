"""The textbook derivative of one tiny decomposition, for a thread whose values are well apart.

A thread keeps only what its results need, so each Hermitian product is finished in one triangle.
"""

import jax
import jax.numpy as jnp

from jaxgpuops.linalg.eigen import cotangents, derivative
from jaxgpuops.linalg.eigen.radius import spectral_radius
from jaxgpuops.linalg.eigen.sizes import leading_square, leading_values
from jaxgpuops.linalg.matrices import (
    adjoint,
    hermitian,
    on_diagonal,
    product,
    row_and_column,
    times_real,
)
from pallas_kernels.team.compiler import quick

# In n ε max|w|. `ties` joins values within 16 ε max|w|, plus 2.25 times the solver's error.
TIE_REACH = 64


def are_apart(w: jax.Array, sizes: jax.Array | None, repeated_within: float | None) -> jax.Array:
    """Whether surely no two values are tied, and each gap and its reciprocal are normal numbers."""
    info, radius = jnp.finfo(w.dtype), spectral_radius(w)
    share = max(TIE_REACH * len(w) * float(info.eps), repeated_within or 0)
    apart = w[1:] - w[:-1] > share * radius + float(info.tiny)
    if sizes is not None:
        apart = leading_values(apart, sizes - 1, True)
    return apart.all() & (radius < 0.25 / float(info.tiny))


def _over_gaps(x: jax.Array, w: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """Above the diagonal, x[i, j] / (w[j] - w[i]). The rest is of no use."""
    gaps = leading_square(jnp.where(on_diagonal(x), 1, w[None, :] - w[:, None]), sizes, 1)
    return times_real(
        x, jnp.stack([*map(quick.reciprocal, jnp.unstack(gaps.ravel()))]).reshape(x.shape)
    )


def in_basis(
    v: jax.Array, da: jax.Array, sizes: jax.Array | None, triangle: str | None
) -> jax.Array:
    """Vᴴ dA V."""
    return product(adjoint(v), product(leading_square(hermitian(da, triangle), sizes), v))


def value_tangents(change: jax.Array, sizes: jax.Array | None) -> jax.Array:
    return leading_values(jnp.stack([change[i, i].real for i in range(len(change))]), sizes)


def vector_tangents(
    w: jax.Array, v: jax.Array, change: jax.Array, sizes: jax.Array | None
) -> jax.Array:
    row, column = row_and_column(v)
    x = _over_gaps(change, w, sizes)
    x = jnp.where(row < column, x, jnp.where(row > column, -adjoint(x), 0))
    return leading_square(derivative.with_real_pivots(v, v, product(v, x)), sizes)


def gradient(
    w: jax.Array,
    v: jax.Array,
    w_bar: jax.Array | None,
    v_bar: jax.Array | None,
    sizes: jax.Array | None,
    *,
    triangle: str | None,
    drops_noise: bool,
) -> jax.Array:
    """With no `v_bar` it is right at any values."""
    w_bar = jnp.zeros_like(w) if w_bar is None else leading_values(w_bar, sizes)
    if v_bar is None:
        left = times_real(v, w_bar[None, :])
    else:
        turn = jax.linear_transpose(lambda dv: derivative.with_real_pivots(v, v, dv), v)
        g = product(adjoint(v), turn(leading_square(v_bar, sizes))[0].conj())
        if drops_noise:
            g = jnp.where(cotangents.is_noise(g), 0, g)
        mixing = _over_gaps(times_real(g - adjoint(g), 0.5), w, sizes)
        middle = jnp.where(on_diagonal(v), w_bar[None, :].astype(v.dtype), mixing)
        left = product(v, hermitian(middle, "U"))
    whole = leading_square(hermitian(product(left, adjoint(v)), "U").conj(), sizes)
    if triangle is None:
        return whole
    return jax.linear_transpose(lambda a: hermitian(a, triangle), v)(whole)[0]
