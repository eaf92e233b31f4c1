"""The routines in place of JAX's primitives, whose operands, params and conventions they keep."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from pallas_kernels.linalg.routines import limits, lu, qr
from pallas_kernels.linalg.routines.cholesky import cholesky
from pallas_kernels.linalg.routines.eigh import eigh
from pallas_kernels.linalg.routines.svd import svd
from pallas_kernels.linalg.routines.triangular import solve_triangular


def _each(
    routine: Callable[..., Any], batch: Sequence[int], *operands: jax.Array, loops: bool = False
) -> Any:
    """Over the leading axes that a sample has of its own, with one copy of the routine's steps."""
    if not batch:
        return routine(*operands)
    flat = [x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in operands]
    # A thread has no loop under vmap.
    results = lax.map(lambda xs: routine(*xs), flat) if loops else jax.vmap(routine)(*flat)
    return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[1:]), results)


def _check_whole_spectrum(name: str, a: jax.Array, subset: Sequence[int] | None) -> None:
    if subset is not None and tuple(subset) != (0, min(a.shape[-2:])):
        raise NotImplementedError(f"`{name}` with `subset_by_index`")


def eigh_operation(
    a: jax.Array, *sizes: jax.Array, triangle: str | None, vectors: bool, **_: Any
) -> list[jax.Array]:
    """For this project's own `eigh`."""
    limits.check_eigh_fits(a.shape, a.dtype)
    routine = functools.partial(eigh, triangle=triangle, vectors=vectors)
    return _each(routine, a.shape[:-2], a, *sizes, loops=True)


def _eigh(a: jax.Array, *, lower: bool, subset_by_index: Any, **_: Any) -> list[jax.Array]:
    _check_whole_spectrum("eigh", a, subset_by_index)
    return eigh_operation(a, triangle="L" if lower else "U", vectors=True)[::-1]


def _identities(a: jax.Array, rows: int, columns: int) -> jax.Array:
    return jnp.broadcast_to(np.eye(rows, columns, dtype=a.dtype), (*a.shape[:-2], rows, columns))


def _svd(
    a: jax.Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, **_: Any
) -> list[jax.Array]:
    _check_whole_spectrum("svd", a, subset_by_index)
    *batch, m, n = a.shape
    limits.check_svd_fits(a.shape, a.dtype)
    if full_matrices and compute_uv:
        limits.check_fits("svd", (*batch, max(m, n), max(m, n)), a.dtype)
    if not a.size:  # The compiler calls no routine whose results are all empty.
        return [jnp.zeros((*batch, 0), a.real.dtype), _identities(a, m, m), _identities(a, n, n)]
    routine = functools.partial(svd, full_matrices=full_matrices, vectors=compute_uv)
    return _each(routine, batch, a, loops=True)


def _cholesky(a: jax.Array) -> jax.Array:
    limits.check_fits("cholesky", a.shape, a.dtype)
    return _each(cholesky, a.shape[:-2], a)


def _permutation(pivots: jax.Array, *, permutation_size: int) -> jax.Array:
    limits.check_fits("lu", (*pivots.shape, 1), np.dtype(np.float32))
    routine = functools.partial(lu.permutation, size=permutation_size)
    return _each(routine, pivots.shape[:-1], pivots)


def _lu(a: jax.Array) -> Sequence[jax.Array]:
    limits.check_fits("lu", a.shape, a.dtype)
    if not a.size:
        pivots = jnp.zeros((*a.shape[:-2], 0), np.int32)
        return a, pivots, _permutation(pivots, permutation_size=a.shape[-2])
    return _each(lu.lu, a.shape[:-2], a)


def _qr(a: jax.Array, *, pivoting: bool, full_matrices: bool, **_: Any) -> Sequence[jax.Array]:
    if pivoting:
        raise NotImplementedError("`qr` with pivoting")
    *batch, m, _n = a.shape
    limits.check_fits("qr", a.shape, a.dtype)
    if full_matrices:
        limits.check_fits("qr", (*batch, m, m), a.dtype)
    if not a.size:
        return _identities(a, m, m), a
    return _each(functools.partial(qr.qr, full_matrices=full_matrices), batch, a)


def _geqrf(a: jax.Array) -> Sequence[jax.Array]:
    limits.check_fits("qr", a.shape, a.dtype)
    return _each(qr.packed_qr, a.shape[:-2], a)


def _householder_product(a: jax.Array, taus: jax.Array) -> jax.Array:
    limits.check_fits("householder_product", a.shape, a.dtype)
    return _each(functools.partial(qr.form_q, columns=a.shape[-1]), a.shape[:-2], a, taus)


def _triangular_solve(
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> jax.Array:
    limits.check_fits("triangular_solve", a.shape, a.dtype)
    if conjugate_a:
        a = a.conj()
    if transpose_a == left_side:  # x a = b is aᵀ xᵀ = bᵀ.
        a, lower = a.mT, not lower
    routine = functools.partial(solve_triangular, lower=lower, unit_diagonal=unit_diagonal)
    x = _each(routine, a.shape[:-2], a, b if left_side else b.mT)
    return x if left_side else x.mT


def _custom_linear_solve(*operands: jax.Array, const_lengths: Any, jaxprs: Any) -> Any:
    """Runs the solver. The other three functions serve only derivatives."""
    first = const_lengths.matvec + const_lengths.vecmat
    constants, b = operands[first : first + const_lengths.solve], operands[sum(const_lengths) :]
    return jaxpr_as_fun(jaxprs.solve)(*constants, *b)


JAX_ROUTINES: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "custom_linear_solve": _custom_linear_solve,
    "eigh": _eigh,
    "geqrf": _geqrf,
    "householder_product": _householder_product,
    "lu": _lu,
    "lu_pivots_to_permutation": _permutation,
    "qr": _qr,
    "svd": _svd,
    "triangular_solve": _triangular_solve,
}
