"""Singular vectors as the eigenvectors Z = [U; V] of H = [[0, A], [Aᴴ, 0]], which is never formed.

H's other vectors are [U; -V], whose values are -s, and those that the longer side leaves out, whose
values are zero. So the coordinates of dZ are in three parts, one above the other: how U and V turn
together, how they turn apart, and how the longer one leaves its span. A square A has no third.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops.linalg.eigen.mixing import Pair, mixing, with_rows
from jaxgpuops.linalg.matrices import adjoint, on_diagonal, product
from jaxgpuops.linalg.singular.factors import Factors
from pallas_kernels.linalg.routines.arithmetic import times_real


def stacked(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate(parts, -2)


@dataclasses.dataclass(frozen=True)
class Basis:
    factors: Factors

    @property
    def z(self) -> jax.Array:
        return stacked(self.factors.u, self.factors.v)

    @property
    def _longer(self) -> int | None:
        """0 for U and 1 for V."""
        m, n = self.factors.u.shape[-2], self.factors.vh.shape[-1]
        return None if m == n else int(n > m)

    def sides(self, z: jax.Array) -> Pair:
        m = self.factors.u.shape[-2]
        u, v = lax.split(z, [m, z.shape[-2] - m], z.ndim - 2)
        return u, v

    def parts(self, x: jax.Array) -> list[jax.Array]:
        k = self.factors.s.shape[-1]
        sizes = [k, k] if self._longer is None else [k, k, x.shape[-2] - 2 * k]
        return list(lax.split(x, sizes, x.ndim - 2))

    def times(self, a: jax.Array, z: jax.Array) -> jax.Array:
        """H Z, for the H of any `a`."""
        u, v = self.sides(z)
        return stacked(product(a, v), product(adjoint(a), u))

    def coordinates(self, z: jax.Array) -> jax.Array:
        own, given = (self.factors.u, self.factors.v), self.sides(z)
        left, right = along = [product(adjoint(q), y) for q, y in zip(own, given, strict=True)]
        x = [times_real(left + right, 0.5), times_real(left - right, 0.5)]
        if (i := self._longer) is not None:  # Scaled to weigh in a length as the others do.
            x.append(times_real(given[i] - product(own[i], along[i]), 0.5**0.5))
        return stacked(*x)

    def vectors(self, x: jax.Array) -> jax.Array:
        together, apart, *outside = self.parts(x)
        z = [product(self.factors.u, together + apart), product(self.factors.v, together - apart)]
        if (i := self._longer) is not None:
            z[i] += times_real(outside[0], 2**0.5)
        return stacked(*z)

    def gaps(self) -> jax.Array:
        """Each singular value less H's value for each coordinate."""
        s, u, vh = self.factors
        values = [s, -s]
        if self._longer is not None:
            values.append(jnp.zeros_like(vh[..., 0, :] if self._longer else u[..., 0]).real)
        return s[..., None, :] - jnp.concatenate(values, -1)[..., :, None]

    def mixing(
        self,
        a: jax.Array,
        moved: jax.Array,
        m: jax.Array,
        z: jax.Array,
        blocks: jax.Array,
        frozen: jax.Array,
    ) -> Pair:
        """The coordinates of dZ, and dM, where H Z = Z M and `moved` is dH Z.

        M is Hermitian and in blocks. The `frozen` vectors have no derivative, and get zero.
        """
        held, k = z, z.shape[-1]
        if not jnp.iscomplexobj(z):
            # A real pair can't turn apart from itself. A small value would magnify that rounding.
            u, v = self.sides(z)
            held = jnp.concatenate([z, stacked(u, -v)], -1)
            blocks = stacked(blocks, jnp.zeros_like(blocks) | on_diagonal(blocks))
        gaps = self.gaps()
        is_held = with_rows(blocks, gaps.shape[-2])
        x, n = mixing(
            self.coordinates(moved),
            lambda x: self.coordinates(self.times(a, self.vectors(x))),
            m,
            self.coordinates(held),
            jnp.where(frozen[..., None, :] & ~is_held, np.inf, gaps),
            blocks,
        )
        return x, with_rows(n, k)
