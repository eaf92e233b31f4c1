"""The first derivative of one tiny decomposition, as a thread computes it.

It equals `derivative`'s, but looks for ties, and so reads the matrix, only if values are close. A
thread keeps only what its results need, so each Hermitian product is finished in one triangle.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.linalg.eigen import cotangents, derivative, ties
from jaxgpuops.linalg.eigen.radius import spectral_radius
from jaxgpuops.linalg.eigen.sizes import leading_square, leading_values
from jaxgpuops.linalg.matrices import (
    adjoint,
    hermitian,
    on_diagonal,
    over_real,
    product,
    row_and_column,
)
from pallas_kernels.linalg.routines.arithmetic import times_real
from pallas_kernels.team.compiler import quick

# In n ε max|w|. `ties` joins values within 16 ε max|w|, plus 2.25 times the solver's error.
TIE_REACH = 64


@dataclasses.dataclass(frozen=True)
class Decomposition:
    a: jax.Array
    w: jax.Array
    v: jax.Array
    sizes: jax.Array | None
    triangle: str | None
    repeated_within: float | None

    def _as_read(self, a: jax.Array) -> jax.Array:
        return leading_square(hermitian(a, self.triangle), self.sizes)

    def _is_spread_out(self) -> jax.Array:
        """Whether surely no values are tied, and each gap and its reciprocal are normal numbers."""
        w, info, radius = self.w, jnp.finfo(self.w.dtype), spectral_radius(self.w)
        share = max(TIE_REACH * len(w) * float(info.eps), self.repeated_within or 0)
        apart = w[1:] - w[:-1] > share * radius + float(info.tiny)
        if self.sizes is not None:
            apart = leading_values(apart, self.sizes - 1, True)
        return apart.all() & (radius < 0.25 / float(info.tiny))

    def _gaps(self) -> jax.Array:
        return self.w[None, :] - self.w[:, None]

    def _over_wide_gaps(self, x: jax.Array) -> jax.Array:
        gaps = leading_square(jnp.where(on_diagonal(x), 1, self._gaps()), self.sizes, 1)
        reciprocals = jnp.stack(list(map(quick.reciprocal, jnp.unstack(gaps.ravel()))))
        return times_real(x, reciprocals.reshape(x.shape))

    def _tied(self) -> jax.Array:
        return ties.tied_pairs(self.w, self.v, self.sizes, self._as_read(self.a))

    def _between_blocks(self, x: jax.Array, tied: jax.Array) -> jax.Array:
        blocks = derivative.blocks_of(self.w, tied, self.sizes, self.repeated_within)
        return jnp.where(blocks, 0, over_real(x, jnp.where(blocks, 1, self._gaps())))

    def tangents(self, da: jax.Array, vectors: bool) -> tuple[jax.Array, jax.Array | None]:
        v = self.v
        change = hermitian(product(adjoint(v), product(self._as_read(da), v)), "U")
        dw = leading_values(jnp.stack([change[i, i].real for i in range(len(v))]), self.sizes)
        if not vectors:
            return dw, None
        none_coupled = jnp.zeros(len(v), bool)

        def near_ties() -> tuple[jax.Array, jax.Array]:
            tied = self._tied()
            coupled = (tied & ~on_diagonal(v) & (change != 0)).any(0)
            vouched = self.repeated_within is not None
            return _above(self._between_blocks(change, tied)), none_coupled if vouched else coupled

        x, coupled = lax.cond(
            self._is_spread_out(),
            lambda: (_above(self._over_wide_gaps(change)), none_coupled),
            near_ties,
        )
        x = jnp.where(jnp.less(*row_and_column(v)), x, -adjoint(x))
        dv = derivative.with_real_pivots(v, v, product(v, x))
        return dw, leading_square(jnp.where(coupled[None, :], np.nan, dv), self.sizes)

    def _mixing(self, w_bar: jax.Array, v_bar: jax.Array, uses_values: bool) -> jax.Array:
        """What the vectors add to the gradient, in their own basis and above the diagonal."""
        v, is_judged = self.v, self.repeated_within is None
        turn = jax.linear_transpose(lambda dv: derivative.with_real_pivots(v, v, dv), v)
        g = product(adjoint(v), turn(leading_square(v_bar, self.sizes))[0].conj())

        def spread_out() -> jax.Array:
            kept = jnp.where(cotangents.is_noise(g), 0, g) if is_judged and not uses_values else g
            return _above(self._over_wide_gaps(_skew(kept)))

        def near_ties() -> jax.Array:
            tied = self._tied()
            if not is_judged:
                return _above(self._between_blocks(_skew(g), tied))
            _, kept, within = cotangents.judge(w_bar, g, self.w, tied, uses_values=uses_values)
            within = times_real(within + adjoint(within), 0.5)
            return _above(jnp.where(tied, within, self._between_blocks(_skew(kept), tied)))

        return lax.cond(self._is_spread_out(), spread_out, near_ties)

    def gradient(self, w_bar: jax.Array | None, v_bar: jax.Array | None) -> jax.Array:
        v, uses_values = self.v, w_bar is not None
        w_bar = jnp.zeros_like(self.w) if w_bar is None else leading_values(w_bar, self.sizes)
        if v_bar is None:
            left = times_real(v, w_bar[None, :])
        else:
            mixing = hermitian(self._mixing(w_bar, v_bar, uses_values), "U")
            left = product(v, jnp.where(on_diagonal(v), w_bar[None, :].astype(v.dtype), mixing))
        whole = leading_square(hermitian(product(left, adjoint(v)), "U").conj(), self.sizes)
        if self.triangle is None:
            return whole
        return jax.linear_transpose(lambda a: hermitian(a, self.triangle), v)(whole)[0]


def _skew(x: jax.Array) -> jax.Array:
    return times_real(x - adjoint(x), 0.5)


def _above(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.less(*row_and_column(x)), x, 0)
