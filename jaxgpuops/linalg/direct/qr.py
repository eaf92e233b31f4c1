"""The QR primitive. It returns Q and R, or in mode "r" only R."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.choice import Implementation
from jaxgpuops.linalg import operation
from jaxgpuops.linalg.direct.rules import Tangents, lower_part, one_or_nan, upper_part
from jaxgpuops.linalg.direct.solve import solved
from jaxgpuops.linalg.eigen.undefined import undefined
from jaxgpuops.linalg.matrices import adjoint, on_diagonal, row_and_column
from jaxgpuops.linalg.matrices import chained_product as product
from pallas_kernels.linalg.routines.entries import all_finite
from pallas_kernels.linalg.routines.qr import qr_operation, with_our_conventions

_tangents = Tangents("qr")


def _result_types(a: Any, *, mode: str) -> list[jax.ShapeDtypeStruct]:
    *batch, m, n = a.shape
    inner = m if mode == "complete" else jax.core.min_dim(m, n)
    shapes = [(m, inner), (inner, n)][mode == "r" :]
    return [jax.ShapeDtypeStruct((*batch, *shape), a.dtype) for shape in shapes]


def _reference(a: jax.Array, *, mode: str) -> list[jax.Array]:
    if 0 in a.shape:
        types = _result_types(a, mode=mode)
        return [
            jnp.broadcast_to(np.eye(x.shape[-2], x.shape[-1], 0, a.dtype), x.shape) for x in types
        ]
    return with_our_conventions(lax.linalg.qr, a, mode)


@jax.jit
def reflections(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Mode "raw", which is JAX's own but for the NaN."""
    packed, taus = jnp.linalg.qr(a, mode="raw")
    marks = one_or_nan(all_finite(a), a.dtype)
    return packed * marks, taus * marks[..., 0]


def _complement_tangent(q: jax.Array, complement: jax.Array, moved: jax.Array) -> jax.Array:
    """Of the columns that complete Q. Only one real column is fixed by the matrix."""
    if complement.shape[-1] == 1 and not jnp.iscomplexobj(q):
        return -product(q, product(adjoint(moved), complement))
    # The weights keep a row's entries from cancelling, which would hide that the matrix moves.
    weights = 1 / (row_and_column(moved)[1].astype(moved.real.dtype) + np.pi)
    moves = (moved * weights.astype(moved.dtype)).sum(-1, keepdims=True)
    columns = jnp.ones_like(complement[..., 0, :], bool)
    return undefined(columns, jnp.broadcast_to(moves, complement.shape), when="always")


def _factor_tangents(
    q: jax.Array, r: jax.Array, da: jax.Array, *, mode: str, implementation: Implementation
) -> list[jax.Array]:
    """Qᴴ dA R⁻¹ is the skew Qᴴ dQ plus the triangle dR R⁻¹, whose diagonal is real."""
    m, rank = da.shape[-2], min(da.shape[-2:])
    q, complement, r = q[..., :rank], q[..., rank:], upper_part(r[..., :rank, :])
    moved = product(da[..., :rank], solved(r[..., :rank], None, "upper", implementation))
    both = product(adjoint(q), moved)
    below = lower_part(both, diagonal=False)
    turn = below - adjoint(below)
    if jnp.iscomplexobj(q):
        turn += jnp.where(on_diagonal(both), both.imag, 0).astype(q.dtype) * 1j
    dr = upper_part(product(adjoint(q), da) - product(turn, r))
    dr = jnp.where(on_diagonal(dr), dr.real.astype(dr.dtype), dr)
    if mode == "r":
        return [dr]
    dq = moved + product(q, turn - both) if m > rank else product(q, turn)
    if complement.shape[-1]:
        dq = jnp.concatenate([dq, _complement_tangent(q, complement, moved)], -1)
        dr = jnp.pad(dr, [(0, 0)] * (dr.ndim - 2) + [(0, m - rank), (0, 0)])
    return [dq, dr]


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    mode: str,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[Any]]:
    with_q = "reduced" if mode == "r" else mode
    factors = orthogonalising(*primals, mode=with_q, implementation=implementation)
    results, arrays = factors[mode == "r" :], (*factors, *tangents)
    return results, _tangents(_factor_tangents, arrays, results, implementation, mode=mode)


orthogonalising = operation.define(
    "qr", result_types=_result_types, reference=_reference, routine=qr_operation, jvp=_jvp
)
