"""The polar decomposition, from the singular value decomposition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.linalg.routines.arithmetic import times_real
from pallas_kernels.linalg.routines.orientation import orientation
from pallas_kernels.linalg.routines.svd import scaled_svd, sum_of_outer_products, with_last_times


def _from_upper_triangle(p: jax.Array) -> jax.Array:
    row, column = np.indices(p.shape)
    return jnp.where(row == column, p.real.astype(p.dtype), jnp.where(row < column, p, p.conj().T))


@functools.partial(jax.jit, static_argnames=("side", "proper"))
def polar(a: jax.Array, *, side: str, proper: bool) -> list[jax.Array]:
    """U and P, where A is U P, or P U if the side is "left". NaN unless A is finite."""
    scale, _, values, (left, right) = scaled_svd(a)
    if proper:
        sign = orientation(left) * orientation(right)
        left, values = with_last_times(left, sign), with_last_times(values, sign)
    one = jnp.where(values[0] == values[0], np.ones((), values.dtype), np.nan)
    axes = right if side == "right" else left
    p = _from_upper_triangle(sum_of_outer_products(times_real(axes, values[:, None]), axes))
    return [sum_of_outer_products(times_real(left, one), right), times_real(p, scale)]
