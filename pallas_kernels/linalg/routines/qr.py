"""QR by Householder's reflections, with LAPACK's signs and in its packed form.

Reflection k is I - tau v vᴴ. Its v is zero above row k and 1 in it, and the rest is its *tail*.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.routines import exponents, limits
from pallas_kernels.linalg.routines.arithmetic import abs_squared, scale_and_reciprocal, times_real
from pallas_kernels.linalg.routines.entries import all_finite, nan_unless


def _reflection(column: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The real entry that is left at the top of the column, the tail, and tau."""
    scale, shrink = scale_and_reciprocal(column)
    scaled = times_real(column, shrink)
    top, length = scaled[0], jnp.sqrt(abs_squared(scaled).sum())
    left = jnp.where(jnp.signbit(top.real), length, -length)  # So that `step` doesn't cancel.
    step = top - left
    if jnp.iscomplexobj(column):
        inverse = times_real(step.conj(), 1 / abs_squared(step))
        reflects = (column[1:] != 0).any() | (column[0].imag != 0)
    else:
        inverse, reflects = 1 / step, (column[1:] != 0).any()
    return (
        jnp.where(reflects, left * scale, column[0].real).astype(column.dtype),
        jnp.where(reflects, scaled[1:] * inverse, 0),
        jnp.where(reflects, times_real(step, -1 / left), 0),
    )


def _reflected(tail: jax.Array, tau: jax.Array, block: jax.Array) -> jax.Array:
    along = tau * (block[:1] + (tail.conj()[:, None] * block[1:]).sum(0))
    return jnp.concatenate([block[:1] - along, block[1:] - tail[:, None] * along])


@jax.jit
def packed_qr(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """R with the tails below its diagonal, and the taus."""
    finished, taus = a[:0], []
    for k in range(min(a.shape)):
        if len(a) == 1 and not jnp.iscomplexobj(a):  # One real number needs no reflection.
            taus.append(jnp.zeros((), a.dtype))
            break
        diagonal, tail, tau = _reflection(a[:, k])
        column = jnp.concatenate([diagonal[None], tail])[:, None]
        a = jnp.concatenate([a[:, :k], column, _reflected(tail, tau.conj(), a[:, k + 1 :])], 1)
        finished, a = jnp.concatenate([finished, a[:1]]), a[1:]
        taus.append(tau)
    return jnp.concatenate([finished, a]), jnp.stack(taus)


@functools.partial(jax.jit, static_argnames="columns")
def form_q(packed: jax.Array, taus: jax.Array, columns: int) -> jax.Array:
    """The leading columns of the reflections' product: at least one for each tau."""
    q = jnp.asarray(np.eye(len(packed) - len(taus), columns - len(taus), dtype=packed.dtype))
    for k in reversed(range(len(taus))):  # From the last, each changes only a trailing block.
        top = np.eye(1, columns - k, dtype=q.dtype)
        q = jnp.concatenate([top, jnp.pad(q, ((0, 0), (1, 0)))])
        q = _reflected(packed[k + 1 :, k], taus[k], q)
    return q


def qr(a: jax.Array, *, full_matrices: bool = False) -> tuple[jax.Array, jax.Array]:
    """Q and R. R's diagonal is real, and of either sign."""
    packed, taus = packed_qr(a)
    inner = len(a) if full_matrices else min(a.shape)
    upper = np.triu(np.ones((inner, a.shape[1]), np.bool_))
    return form_q(packed, taus, inner), jnp.where(upper, packed[:inner], 0)


def with_our_conventions(
    factorise: Callable[..., Sequence[jax.Array]], a: jax.Array, mode: str
) -> list[jax.Array]:
    """R's diagonal is not negative, nothing overflows, and a matrix that is not finite gets NaN.

    Any leading axes are a batch.
    """
    finite, sizes = all_finite(a), exponents.largest(a, -2)
    scaled = times_real(a, scaling.power_of_two(-sizes, a.dtype))
    q, r = factorise(scaled, full_matrices=mode == "complete")
    row, column = (lax.broadcasted_iota(np.int32, r.shape, r.ndim - i) for i in (2, 1))
    is_negative = ((row == column) & (r.real < 0)).any(-1, keepdims=True)
    signs = nan_unless(finite, jnp.where(is_negative, -1, 1).astype(r.real.dtype))
    r = times_real(times_real(r, signs), scaling.power_of_two(sizes, a.dtype))
    r = jnp.where(row <= column, r, 0)
    return [r] if mode == "r" else [times_real(q, signs.mT), r]


def qr_operation(a: jax.Array, *, mode: str) -> list[jax.Array]:
    """For this project's own `qr`."""
    limits.check_fits("qr", a.shape, a.dtype)
    if mode == "complete":
        limits.check_fits("qr", (len(a), len(a)), a.dtype)
    if not a.size:  # The compiler calls no routine whose results are all empty.
        return [jnp.eye(len(a), dtype=a.dtype), a]
    return with_our_conventions(qr, a, mode)
