"""`cholesky`, `qr`, the solves, the inverse and the determinants."""

import reprlib
from typing import Any, Literal

import jax
import numpy as np

from jaxgpuops._core import eager
from jaxgpuops._core.arguments import check_choice, is_readable
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops._core.compat import QRResult, SlogdetResult
from jaxgpuops._core.sharding import call_with_auto_axes
from jaxgpuops.linalg.arguments import as_flag, as_matrices, as_square_matrices, as_system
from jaxgpuops.linalg.direct.cholesky import factorising
from jaxgpuops.linalg.direct.determinant import determining
from jaxgpuops.linalg.direct.qr import orthogonalising, reflections
from jaxgpuops.linalg.direct.solve import solved

_STRUCTURES = {"gen": "general", "pos": "positive"}


@eager.cached(a=eager.array)
def cholesky(
    a: Any,
    *,
    upper: bool = False,
    symmetrize_input: bool = True,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The Cholesky factors of a batch of symmetric or Hermitian, positive definite matrices.

    A matrix that is not finite and positive definite gets NaN throughout its triangle, and has no
    effect on the others.

    Args:
        a: An array of shape `(..., n, n)`. Integers become floats.
        upper: Whether to return `U` with `a = Uᴴ U`, and not `L` with `a = L Lᴴ`.
        symmetrize_input: Whether to factor the mean of `a` and its conjugate transpose. If not,
            only the lower triangle is read, whatever `upper` is.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        Triangular matrices of `a`'s shape, with real and positive diagonals.
    """
    check_implementation(implementation)
    return factorising(
        as_square_matrices("a", a),
        triangle=None if as_flag("symmetrize_input", symmetrize_input) else "L",
        upper=as_flag("upper", upper),
        implementation=implementation,
    )[0]


@eager.cached(a=eager.array, b=eager.array)
def solve(
    a: Any,
    b: Any,
    *,
    assume_a: Literal["gen", "pos"] = "gen",
    implementation: Implementation = "auto",
) -> jax.Array:
    """The solutions `x` of a batch of linear systems `a @ x = b`.

    A matrix that holds NaN or infinity gets NaN, and has no effect on the others. One whose
    elimination meets an exactly zero pivot gets a result that is not finite.

    Args:
        a: An array of shape `(..., n, n)`.
        b: Right sides of shape `(..., n, k)`, whose batch broadcasts against `a`'s. It is a vector
            only if it has one axis, so pass a batch of vectors as `b[..., None]`.
        assume_a: "gen" eliminates with partial pivoting. "pos" uses the Cholesky factor of the mean
            of `a` and its conjugate transpose, and gives NaN unless that is positive definite.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        An array of shape `(..., n, k)`, or `(..., n)` if `b` is a vector.
    """
    check_choice("assume_a", assume_a, list(_STRUCTURES))
    return _solve("a", a, b, _STRUCTURES[assume_a], implementation)


@eager.cached(a=eager.array)
def inv(a: Any, *, implementation: Implementation = "auto") -> jax.Array:
    """The inverses of a batch of matrices, of shape `(..., n, n)`, with partial pivoting.

    A bad matrix gets what it does from `solve`.
    """
    check_implementation(implementation)
    return solved(as_square_matrices("a", a), None, "general", implementation)


@eager.cached(a=eager.array, b=eager.array)
def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The solutions `x` of `a @ x = b`, for a batch of triangular matrices.

    A matrix gets NaN if an entry that is read is NaN or infinity. A zero on its diagonal gives a
    result that is not finite.

    Args:
        a: An array of shape `(..., n, n)`, of which one triangle is read.
        b: Right sides, as for `solve`.
        trans: 0 or "N" solves with `a`, 1 or "T" with its transpose, and 2 or "C" with its
            conjugate transpose.
        lower: Whether to read the lower triangle, and not the upper.
        unit_diagonal: Whether to take the diagonal to be ones, and not read it.
        overwrite_b: Ignored, as it is by JAX.
        debug: Ignored.
        check_finite: Ignored.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        An array of shape `(..., n, k)`, or `(..., n)` if `b` is a vector.
    """
    if not isinstance(trans, int | np.integer | str) or trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans={trans!r} is not supported; use one of 0, 1, 2, 'N', 'T', 'C'.")
    return _solve(
        "a",
        a,
        b,
        "lower" if as_flag("lower", lower) else "upper",
        implementation,
        transposed=trans not in (0, "N"),
        conjugated=trans in (2, "C"),
        unit_diagonal=as_flag("unit_diagonal", unit_diagonal),
    )


def cho_solve(
    c_and_lower: tuple[Any, bool],
    b: Any,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The solutions `x` of `a @ x = b`, given the Cholesky factors of a batch of matrices `a`.

    A bad factor gets what it does from `solve_triangular`.

    Args:
        c_and_lower: `(L, True)` with `a = L Lᴴ`, or `(U, False)` with `a = Uᴴ U`. The factor has
            shape `(..., n, n)`, and only its own triangle is read.
        b: Right sides, as for `solve`.
        overwrite_b: Ignored, as it is by JAX.
        check_finite: Ignored.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        An array of shape `(..., n, k)`, or `(..., n)` if `b` is a vector.
    """
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise TypeError(
            f"c_and_lower={reprlib.repr(c_and_lower)} is not a pair; pass (factor, lower), such as "
            "(cholesky(a), True)."
        )
    c, lower = c_and_lower
    if isinstance(lower, jax.Array) and is_readable(lower) and not lower.shape:
        lower = bool(lower)  # As a jitted `cho_factor` returns it.
    return _cho_solve(c, b, as_flag("lower", lower), implementation)


@eager.cached(c=eager.array, b=eager.array)
def _cho_solve(c: Any, b: Any, lower: bool, implementation: Implementation) -> jax.Array:
    return _solve("c", c, b, "lower factor" if lower else "upper factor", implementation)


def _solve(
    name: str, a: Any, b: Any, structure: str, implementation: Implementation, **how: bool
) -> jax.Array:
    check_implementation(implementation)
    a, b, is_vector = as_system(name, a, b, as_square_matrices)
    x = solved(a, b, structure, implementation, **how)
    return x[..., 0] if is_vector else x


@eager.cached(a=eager.array)
def det(a: Any, *, implementation: Implementation = "auto") -> jax.Array:
    """The determinants of a batch of matrices, of shape `(..., n, n)`, with partial pivoting.

    The product of the pivots overflows or underflows only if the determinant does. A matrix that
    holds NaN or infinity gets NaN. A singular one has its true gradient, the matrix of cofactors.
    """
    check_implementation(implementation)
    a = as_square_matrices("a", a)
    return determining(a, logarithm=False, implementation=implementation)[0]


@eager.cached(a=eager.array)
def slogdet(
    a: Any, *, method: str | None = None, implementation: Implementation = "auto"
) -> SlogdetResult:
    """The signs of a batch of determinants, and the natural logarithms of their sizes.

    A matrix that holds NaN or infinity gets NaN. One whose elimination meets an exactly zero pivot
    gets `(0, -inf)`.

    Args:
        a: An array of shape `(..., n, n)`. Integers become floats.
        method: None, "lu" or "qr", as in JAX. Each is computed by pivoted elimination.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        `jnp.linalg.slogdet`'s named tuple: `sign`, which is a phase if `a` is complex, and
        `logabsdet`.
    """
    check_implementation(implementation)
    check_choice("method", method, [None, "lu", "qr"])
    a = as_square_matrices("a", a)
    return SlogdetResult(*determining(a, logarithm=True, implementation=implementation))


@eager.cached(a=eager.array)
def qr(
    a: Any, mode: str = "reduced", *, implementation: Implementation = "auto"
) -> QRResult | jax.Array:
    """The QR factorisations of a batch of matrices, by Householder's reflections.

    `Q` is orthonormal for any rank, and `R`'s diagonal is real and not negative. A matrix that
    holds NaN or infinity gets NaN, and has no effect on the others. Derivatives need the first
    `k = min(m, n)` columns to be independent.

    Args:
        a: An array of shape `(..., m, n)`. Integers become floats.
        mode: "reduced" gives `Q` `k` columns and `R` `k` rows, and "r" gives that `R` alone.
            "complete" makes `Q` square. Its further columns are one choice among many, so their
            derivatives are NaN, unless there is only one and it is real. "raw" gives LAPACK's
            packed reflections, with LAPACK's signs. It has no kernel and no derivative.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        `jnp.linalg.qr`'s named tuple of `Q` and `R`, or in mode "r" an array.
    """
    check_implementation(implementation)
    mode = "reduced" if isinstance(mode, str) and mode == "full" else mode  # JAX's old name.
    check_choice("mode", mode, ["reduced", "complete", "r", "raw"])
    a = as_matrices("a", a)
    if mode != "raw":
        results = orthogonalising(a, mode=mode, implementation=implementation)
        return results[0] if mode == "r" else QRResult(*results)
    if implementation in ("pallas", "interpret"):
        raise ValueError(
            f'qr can\'t use implementation="{implementation}": mode="raw" has no kernel. '
            'Use implementation="auto".'
        )
    return QRResult(*call_with_auto_axes(reflections, a.ndim - 2, a))
