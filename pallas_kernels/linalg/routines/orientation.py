"""Tells a rotation from a reflection."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.team.compiler import quick


def _sign(x: jax.Array) -> jax.Array:
    one = np.ones((), x.dtype)
    return jnp.where(x < 0, -one, one)


def orientation(q: jax.Array) -> jax.Array:
    """The determinant of a real orthogonal matrix: exactly 1 or -1."""
    if len(q) == 1:
        return _sign(q[0, 0])
    if len(q) == 2:
        return _sign(q[0, 0] * q[1, 1] - q[0, 1] * q[1, 0])
    if len(q) == 3:
        return _sign((q[0] * jnp.cross(q[1], q[2])).sum())
    # What Householder's reflection of the first column leaves. The divisor is at least 1 in size.
    sign = _sign(q[0, 0])
    return sign * orientation(
        q[1:, 1:] - q[1:, :1] * (q[:1, 1:] * quick.reciprocal(q[0, 0] + sign))
    )
