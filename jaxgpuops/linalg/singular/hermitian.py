"""The singular value decomposition of a Hermitian matrix, from its eigendecomposition."""

import jax
import jax.numpy as jnp

from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import ForRules
from jaxgpuops._core.sharding import call_with_auto_axes
from jaxgpuops.linalg.eigen.primitive import eigendecomposition
from jaxgpuops.linalg.matrices import adjoint


def _by_size(w: jax.Array, *vectors: jax.Array) -> list[jax.Array]:
    order = jnp.argsort(-jnp.abs(w), axis=-1)
    w = jnp.take_along_axis(w, order, -1)
    s = jnp.where(w < 0, -w, w)
    if not vectors:
        return [s]
    v = jnp.take_along_axis(vectors[0], order[..., None, :], -1)
    return [s, jnp.where(w[..., None, :] < 0, -v, v), adjoint(v)]


def svd_of_hermitian(
    a: jax.Array, vectors: bool, repeated_within: float | None, implementation: Implementation
) -> list[jax.Array]:
    """[s], or [s, u, vh], of the mean of `a` and its adjoint."""
    solution = eigendecomposition(
        a,
        triangle=None,
        vectors=vectors,
        subset=None,
        repeated_within=ForRules(repeated_within),
        implementation=implementation,
    )
    return call_with_auto_axes(_by_size, a.ndim - 2, *solution)
