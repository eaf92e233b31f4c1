"""A decomposition that has no derivatives, and what rounding can't tell about its values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops.linalg.eigen import ties
from jaxgpuops.linalg.matrices import adjoint, on_diagonal, product
from pallas_kernels.linalg.routines.arithmetic import abs_squared

LARGEST_TURN = 1 / 16  # By which the solver may have missed a pair of vectors.


class Factors(NamedTuple):
    """As `svd` returns them, with a vector on each side for each value."""

    s: jax.Array
    u: jax.Array
    vh: jax.Array

    @property
    def v(self) -> jax.Array:
        return adjoint(self.vh)


def _estimates(a: jax.Array, factors: Factors) -> ties.Estimates:
    (s, a), u, v = ties.near_one(factors.s, lax.stop_gradient(a)), factors.u, factors.v
    form, variance = ties.forms(u, a, v)
    square = (abs_squared(u).sum(-2) + abs_squared(v).sum(-2)) / 2
    return ties.Estimates.of(s, variance, form - s * square)


def tied_pairs(a: jax.Array, factors: Factors) -> jax.Array:
    """Each value is tied to itself too."""
    return ties.in_runs(_estimates(a, factors).overlaps())


def _unresolved_pairs(a: jax.Array, factors: Factors) -> jax.Array:
    """Those that are still coupled. A solver may lose small values that the entries do fix."""
    s, a = ties.near_one(factors.s, lax.stop_gradient(a))
    left = product(adjoint(factors.u), product(a, factors.v))
    sums = jnp.abs(s[..., :, None] + s[..., None, :])
    return jnp.abs(left - adjoint(left)) > LARGEST_TURN * sums


def vanishing_sums(a: jax.Array, factors: Factors, proper: bool) -> jax.Array:
    """Marks each value that adds up to zero with another, or with itself unless `proper`."""
    found = _estimates(a, factors)
    # Rounding in any of the directions that the vectors leave out lifts a zero value.
    spread = (abs(a.shape[-2] - a.shape[-1]) + 1) ** 0.5
    sums = found._replace(quotient_errors=found.quotient_errors * spread).overlaps(-1)
    sums |= _unresolved_pairs(a, factors)
    return (sums & ~on_diagonal(sums) if proper else sums).any(-1)
