"""The replacements of JAX's linear algebra primitives: which calls get a stand-in, and how."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import compat
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import can_launch
from jaxgpuops._core.primitive import OperationPrimitive
from jaxgpuops.acceleration import stand_ins
from jaxgpuops.acceleration.rewriting import Replacement
from jaxgpuops.linalg.kernels import TYPES

Results = list[jax.Array] | None


def _if_it_has_a_kernel(
    stand_in: OperationPrimitive,
    *operands: jax.Array,
    implementation: Implementation,
    **params: Any,
) -> Results:
    if operands[0].dtype.name not in TYPES or not can_launch(operands):
        return None
    # An operation would gather a matrix that is sharded along its rows or its columns.
    if any(any(jax.typeof(x).sharding.spec[-2:]) for x in operands):
        return None
    if stand_in.operation.unsupported(*operands, **params):
        return None
    return stand_in(*operands, implementation=implementation, **params)


def _is_whole(subset: Any, a: jax.Array) -> bool:
    return subset is None or tuple(subset) == (0, jax.core.min_dim(*a.shape[-2:]))


def _eigh(
    a: jax.Array,
    *,
    lower: bool,
    sort_eigenvalues: bool,
    subset_by_index: Any,
    algorithm: Any,
    implementation: Implementation,
) -> Results:
    """Sorted values suit a caller who asked for no order, too."""
    if algorithm is not None or not _is_whole(subset_by_index, a):
        return None
    params = {"triangle": "L" if lower else "U", "vectors": True, "subset": None}
    results = _if_it_has_a_kernel(stand_ins.eigh, a, implementation=implementation, **params)
    return results and results[::-1]


def _svd(
    a: jax.Array, *, compute_uv: bool, subset_by_index: Any, algorithm: Any, **params: Any
) -> Results:
    is_chosen = algorithm not in (None, lax.linalg.SvdAlgorithm.DEFAULT)
    if is_chosen or not _is_whole(subset_by_index, a):
        return None
    return _if_it_has_a_kernel(stand_ins.svd, a, vectors=compute_uv, proper=False, **params)


def _qr(
    a: jax.Array, *, pivoting: bool, full_matrices: bool, implementation: Implementation, **_: Any
) -> Results:
    if pivoting:
        return None
    mode = "complete" if full_matrices else "reduced"
    return _if_it_has_a_kernel(stand_ins.qr, a, mode=mode, implementation=implementation)


def _householder_product(a: jax.Array, taus: jax.Array, **params: Any) -> Results:
    return _if_it_has_a_kernel(stand_ins.householder_product, a, taus[..., None], **params)


def _triangular_solve(a: jax.Array, b: jax.Array, *, left_side: bool, **params: Any) -> Results:
    """JAX's `vmap` makes samples that share a matrix into right sides. This makes them a batch.

    Then they stay sharded, and each gets a thread if the matrix is tiny.
    """
    solve = functools.partial(
        _if_it_has_a_kernel, stand_ins.triangular_solve, left_side=left_side, **params
    )
    axis = 1 if left_side else 0
    if a.ndim > 2 or not can_launch([b]) or b.shape[axis] <= len(a):
        return solve(a, b)
    results = solve(a[None], jnp.expand_dims(jnp.moveaxis(b, axis, 0), 1 + axis))
    return results and [jnp.moveaxis(results[0].squeeze(1 + axis), 0, axis)]


REPLACEMENTS: dict[Any, Replacement] = {
    lax.linalg.cholesky_p: functools.partial(_if_it_has_a_kernel, stand_ins.cholesky),
    lax.linalg.eigh_p: _eigh,
    compat.geqrf_p: functools.partial(_if_it_has_a_kernel, stand_ins.geqrf),
    lax.linalg.householder_product_p: _householder_product,
    lax.linalg.lu_p: functools.partial(_if_it_has_a_kernel, stand_ins.lu),
    lax.linalg.qr_p: _qr,
    lax.linalg.svd_p: _svd,
    lax.linalg.triangular_solve_p: _triangular_solve,
}
