"""`eigh` and `eigvalsh`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import as_array, check_choice
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops._core.compat import EighResult
from jaxgpuops.eigen.primitive import eigendecomposition


def eigh(
    a: Any,
    UPLO: Literal["L", "U"] | None = None,
    symmetrize_input: bool = True,
    *,
    implementation: Implementation = "auto",
) -> EighResult:
    """Eigenvalues and eigenvectors of a batch of symmetric or Hermitian matrices.

    A matrix that holds NaN or infinity gets NaN, and has no effect on the others.

    Args:
        a: An array of shape `(..., n, n)`. Integers become floats.
        UPLO: With `symmetrize_input=False`, the triangle to read: "L" (the default) or "U".
        symmetrize_input: Whether to decompose the mean of `a` and its conjugate transpose.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        `jnp.linalg.eigh`'s named tuple: ascending `eigenvalues`, and `eigenvectors` in columns,
        each with its largest entry real and positive.
    """
    return EighResult(*_decompose(a, UPLO, symmetrize_input, True, implementation))


def eigvalsh(
    a: Any,
    UPLO: Literal["L", "U"] | None = None,
    symmetrize_input: bool = True,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The ascending eigenvalues alone. The arguments are `eigh`'s."""
    return _decompose(a, UPLO, symmetrize_input, False, implementation)[0]


def _decompose(
    a: Any, uplo: str | None, symmetrize: bool, vectors: bool, implementation: Implementation
) -> list[jax.Array]:
    check_choice("UPLO", uplo, ["L", "U", None])
    check_implementation(implementation)
    if not isinstance(symmetrize, int | np.bool_):
        raise TypeError(
            f"symmetrize_input={symmetrize!r} must be True or False, and static under jit."
        )
    a = as_array("a", a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a has shape {a.shape}; pass square matrices, of shape (..., n, n).")
    if not jnp.issubdtype(a.dtype, np.inexact):
        a = a.astype(np.float64 if a.dtype.itemsize == 8 else np.float32)
    if a.dtype.itemsize < 4:
        raise TypeError(
            f"a has dtype {a.dtype}, which is too coarse to decompose; convert it to float32."
        )
    triangle = None if symmetrize else uplo or "L"
    return eigendecomposition(a, triangle=triangle, vectors=vectors, implementation=implementation)
