"""Solves a linear system, by the method that its structure allows."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.linalg.routines import limits
from pallas_kernels.linalg.routines.cholesky import cholesky_operation
from pallas_kernels.linalg.routines.entries import all_finite, nan_unless
from pallas_kernels.linalg.routines.lu import lu
from pallas_kernels.linalg.routines.triangular import solve_triangular


def _by_elimination(a: jax.Array, b: jax.Array | None) -> jax.Array:
    n = len(a)
    if b is None:
        factors, _, origins = lu(a)
        permutation = (origins[:, None] == np.arange(n, dtype=np.int32)[None]).astype(a.dtype)
        y = solve_triangular(factors, permutation, lower=True, unit_diagonal=True)
    else:  # The right sides go through the elimination too, so L need not be kept.
        factors, y = jnp.split(lu(jnp.concatenate([a, b], 1))[0], [n], 1)
    return solve_triangular(factors, y, lower=False)


def solve_operation(
    a: jax.Array,
    b: jax.Array | None = None,
    *,
    structure: str,
    transposed: bool,
    conjugated: bool,
    unit_diagonal: bool,
) -> list[jax.Array]:
    """Without `b`, the inverse."""
    limits.check_fits("solve", a.shape, a.dtype)
    if structure == "general":
        a = a.conj() if conjugated else a
        return [nan_unless(all_finite(a), _by_elimination(a.T if transposed else a, b))]
    x = jnp.eye(len(a), dtype=a.dtype) if b is None else b
    if structure == "positive":
        (a,), structure = cholesky_operation(a, triangle=None, upper=False), "lower factor"
    lower = structure.startswith("lower")
    read = np.tri(len(a), k=-unit_diagonal, dtype=bool)
    finite = all_finite(jnp.where(read if lower else read.T, a, 0))
    if structure.endswith("factor"):
        factor = a if lower else a.T.conj()
        if transposed != conjugated:  # The transpose of a Hermitian matrix is its conjugate.
            factor = factor.conj()
        x = solve_triangular(factor.T.conj(), solve_triangular(factor, x, lower=True), lower=False)
    else:
        a = a.conj() if conjugated else a
        how = {"lower": lower != transposed, "unit_diagonal": unit_diagonal}
        x = solve_triangular(a.T if transposed else a, x, **how)
    return [nan_unless(finite, x)]
