"""Each primitive for one matrix in one thread: its routine, once the matrix is known to fit."""

from typing import Any

import jax

from jaxgpuops.linalg.singular import reference, shapes
from pallas_kernels.linalg.routines import least_squares, limits
from pallas_kernels.linalg.routines import polar as polar_routine
from pallas_kernels.linalg.routines import svd as svd_routine


def _check_fit(name: str, a: jax.Array, results: list[jax.ShapeDtypeStruct]) -> None:
    limits.check_svd_fits(a.shape, a.dtype)
    for result in results:
        limits.check_fits(name, result.shape, result.dtype)


def svd(
    a: jax.Array, *, full_matrices: bool, vectors: bool, proper: bool, **_: Any
) -> list[jax.Array]:
    options = {"full_matrices": full_matrices, "vectors": vectors, "proper": proper}
    _check_fit("svd", a, shapes.svd(a, **options))
    return svd_routine.svd(a, **options) if a.size else reference.svd(a, **options)


def polar(a: jax.Array, *, side: str, proper: bool) -> list[jax.Array]:
    _check_fit("polar", a, shapes.polar(a, side=side))
    return (polar_routine.polar if a.size else reference.polar)(a, side=side, proper=proper)


def pinv(a: jax.Array, rtol: jax.Array) -> list[jax.Array]:
    limits.check_svd_fits(a.shape, a.dtype)
    return least_squares.pinv(a, rtol) if a.size else reference.pinv(a, rtol)


def lstsq(a: jax.Array, b: jax.Array, rcond: jax.Array) -> list[jax.Array]:
    (m, n), k = a.shape, b.shape[1]
    held = min(m, n)  # The other rows of a tall matrix only pass through.
    limits.check_svd_fits((held, n), a.dtype)
    limits.check_fits("lstsq", (n, held + k), a.dtype)
    return least_squares.lstsq(a, b, rcond) if a.size else reference.lstsq(a, b, rcond)
