"""`eigh` and `eigvalsh`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import eager
from jaxgpuops._core.arguments import check_choice
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops._core.compat import EighResult
from jaxgpuops._core.operation import ForRules
from jaxgpuops.linalg.arguments import as_flag, as_relative_gap, as_square_matrices, as_subset
from jaxgpuops.linalg.eigen import generalised, subsets
from jaxgpuops.linalg.eigen.primitive import eigendecomposition
from jaxgpuops.linalg.eigen.sizes import as_sizes


@eager.cached(a=eager.array, b=eager.array, sizes=eager.counts)
def eigh(
    a: Any,
    UPLO: Literal["L", "U"] | None = None,
    symmetrize_input: bool = True,
    *,
    b: Any = None,
    sizes: Any = None,
    subset_by_index: tuple[int, int] | None = None,
    repeated_within: float | None = None,
    implementation: Implementation = "auto",
) -> EighResult:
    """Eigenvalues and eigenvectors of a batch of symmetric or Hermitian matrices.

    A matrix that holds NaN or infinity gets NaN, and has no effect on the others.

    Args:
        a: An array of shape `(..., n, n)`. Integers become floats.
        UPLO: With `symmetrize_input=False`, the triangle to read: "L" (the default) or "U".
        symmetrize_input: Whether to decompose the mean of `a` and its conjugate transpose.
        b: Positive definite matrices, for the generalised problem `a v = w b v` with
            `vᴴ b v = 1`. They broadcast against `a`, and are read as it is.
        sizes: Integers of the batch's shape. Only the leading `sizes[i]` square of matrix `i` is
            read. Its eigenpairs come first, and everything after them is zero.
        subset_by_index: `(start, stop)`, to compute only that half-open range of the pairs.
        repeated_within: A promise that the caller's function depends only on the subspace of values
            within this times `max|w|` of each other. Their vectors then don't mix in derivatives.
            Without it, a derivative at repeated values is NaN unless it is known to be true.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        `jnp.linalg.eigh`'s named tuple: ascending `eigenvalues`, and `eigenvectors` in columns,
        each with its largest entry real and positive.
    """
    triangle = _triangle(UPLO, symmetrize_input)
    options = triangle, True, repeated_within, implementation
    return EighResult(*_decompose(a, b, sizes, subset_by_index, *options))


@eager.cached(a=eager.array, b=eager.array, sizes=eager.counts)
def eigvalsh(
    a: Any,
    UPLO: Literal["L", "U"] | None = None,
    symmetrize_input: bool = True,
    *,
    b: Any = None,
    sizes: Any = None,
    subset_by_index: tuple[int, int] | None = None,
    repeated_within: float | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The ascending eigenvalues alone, which cost less. The arguments are `eigh`'s."""
    triangle = _triangle(UPLO, symmetrize_input)
    options = triangle, False, repeated_within, implementation
    return _decompose(a, b, sizes, subset_by_index, *options)[0]


def _triangle(uplo: str | None, symmetrize: bool) -> str | None:
    check_choice("UPLO", uplo, ["L", "U", None])
    return None if as_flag("symmetrize_input", symmetrize) else uplo or "L"


def _as_pair(a: jax.Array, b: Any) -> tuple[jax.Array, jax.Array]:
    """With one type and as many axes, but not broadcast: a shared `b` is not copied."""
    b = as_square_matrices("b", b)
    pairs = zip(a.shape[::-1], b.shape[::-1], strict=False)
    if a.shape[-1] != b.shape[-1] or any(i != j and 1 not in (i, j) for i, j in pairs):
        raise ValueError(
            f"b has shape {b.shape} and a has shape {a.shape}; pass matrices of one size, in "
            "batches that broadcast."
        )
    dtype, ndim = np.promote_types(a.dtype, b.dtype), max(a.ndim, b.ndim)
    a, b = (jnp.expand_dims(x.astype(dtype), tuple(range(ndim - x.ndim))) for x in (a, b))
    return a, b


def _decompose(
    a: Any,
    b: Any,
    sizes: Any,
    subset: Any,
    triangle: str | None,
    vectors: bool,
    repeated_within: Any,
    implementation: Implementation,
) -> list[jax.Array]:
    check_implementation(implementation)
    a = as_square_matrices("a", a)
    wanted = None if subset is None else as_subset(subset, a.shape[-1], "eigenvalues")
    if b is not None:
        a, b = _as_pair(a, b)
    saves_work = wanted and subsets.saves_work(a)
    options: dict[str, Any] = {
        "vectors": vectors,
        "subset": range(wanted.start, wanted.stop) if wanted and saves_work else None,
        "repeated_within": ForRules(as_relative_gap(repeated_within)),
        "implementation": implementation,
    }
    if b is None:
        sizes = as_sizes(sizes, a.shape)
        operands = [a] if sizes is None else [a, sizes]
        results = eigendecomposition(*operands, triangle=triangle, **options)
    else:
        sizes = as_sizes(sizes, jnp.broadcast_shapes(a.shape, b.shape))
        results = generalised.decompose(a, b, sizes, triangle=triangle, **options)
    return [x[..., wanted] for x in results] if wanted and not saves_work else results
