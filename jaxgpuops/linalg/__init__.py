"""Linear algebra on batches of small matrices, in place of `jnp.linalg` and `jax.scipy.linalg`."""

from typing import TYPE_CHECKING

from jaxgpuops._core.absent import namesakes_of
from jaxgpuops.linalg.direct.api import (
    cho_solve,
    cholesky,
    det,
    inv,
    qr,
    slogdet,
    solve,
    solve_triangular,
)
from jaxgpuops.linalg.eigen.api import eigh, eigvalsh
from jaxgpuops.linalg.singular.api import lstsq, pinv, polar, svd, svdvals

__all__ = [
    "cho_solve",
    "cholesky",
    "det",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "pinv",
    "polar",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
]

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = namesakes_of(__name__, "jax.numpy.linalg", "jax.scipy.linalg", "scipy.linalg")
