"""`svd`, `svdvals`, `polar`, `pinv` and `lstsq`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxgpuops._core import eager
from jaxgpuops._core.arguments import as_array, as_result_type, check_choice
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops._core.compat import SVDResult
from jaxgpuops._core.operation import ForRules
from jaxgpuops.linalg import matrices
from jaxgpuops.linalg.arguments import (
    as_flag,
    as_matrices,
    as_relative_gap,
    as_subset,
    as_system,
    over_batch,
)
from jaxgpuops.linalg.singular import primitives, shapes
from jaxgpuops.linalg.singular.hermitian import svd_of_hermitian


@eager.cached(a=eager.array)
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
    *,
    proper: bool = False,
    repeated_within: float | None = None,
    implementation: Implementation = "auto",
) -> Any:
    """The singular value decomposition `a = U diag(S) Vh` of each matrix in a batch.

    `U` and `Vh` are orthonormal at any rank. A matrix that holds NaN or infinity gets NaN, and has
    no effect on the others.

    Args:
        a: An array of shape `(..., m, n)`. Integers become floats.
        full_matrices: Whether `U` and `Vh` are square. Otherwise each has `min(m, n)` vectors. The
            extra vectors are one basis among many, so a derivative that uses them is NaN.
        compute_uv: Whether to return the vectors too.
        hermitian: Whether to decompose the mean of `a` and its conjugate transpose, by `eigh`.
        subset_by_index: `(start, stop)`, to return only that half-open range of the values and
            their vectors, counted from the largest. It needs `full_matrices=False`.
        proper: For real square matrices, whether to make `U` and `Vh` rotations. Both then have
            determinant 1, and the last value has the sign of the determinant of `a`.
        repeated_within: A promise that the caller's function doesn't change when the left and right
            vectors of values within this times `S[0]` of each other turn together. Derivatives
            then leave that turning out. Without it, a derivative at repeated values is NaN unless
            it is known to be true.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        `jnp.linalg.svd`'s named tuple `(U, S, Vh)`, or `S` alone. The values descend. Each right
        vector has its largest entry real and positive, but `proper` sets the last one's sign.
    """
    check_implementation(implementation)
    a, vectors = as_matrices("a", a), as_flag("compute_uv", compute_uv)
    is_full = as_flag("full_matrices", full_matrices) and vectors
    count = shapes.shorter_side(a)
    wanted = None if subset_by_index is None else as_subset(subset_by_index, count, "values")
    if wanted == slice(0, count):
        wanted = None
    if wanted and is_full:
        raise ValueError(
            f"subset_by_index={subset_by_index!r} can't go with full_matrices=True; pass "
            "full_matrices=False."
        )
    proper, gap = _as_proper(proper, a), as_relative_gap(repeated_within)
    if hermitian := _as_hermitian(hermitian, a):
        a = matrices.hermitian(a, None) if proper else a
    if hermitian and not proper:
        s, *factors = svd_of_hermitian(a, vectors, gap, implementation)
    else:
        s, *factors = primitives.decomposition(
            a,
            full_matrices=is_full and a.shape[-2] != a.shape[-1],
            vectors=vectors,
            proper=proper,
            repeated_within=ForRules(gap),
            implementation=implementation,
        )
    if not vectors:
        return s[..., wanted] if wanted else s
    u, vh = factors
    return (
        SVDResult(u[..., wanted], s[..., wanted], vh[..., wanted, :])
        if wanted
        else SVDResult(u, s, vh)
    )


@eager.cached(x=eager.array)
def svdvals(
    x: Any,
    /,
    *,
    proper: bool = False,
    repeated_within: float | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The descending singular values alone. The arguments are `svd`'s."""
    options: dict[str, Any] = {"proper": proper, "repeated_within": repeated_within}
    return svd(as_matrices("x", x), compute_uv=False, **options, implementation=implementation)


@eager.cached(a=eager.array)
def polar(
    a: Any,
    side: Literal["right", "left"] = "right",
    *,
    method: Literal["qdwh", "svd"] = "qdwh",
    eps: float | None = None,
    max_iterations: int | None = None,
    proper: bool = False,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """The polar decomposition of each matrix in a batch: `a = u p`, or `a = p u` on the left.

    Derivatives are true at repeated singular values. They are NaN where `u` is not unique, as where
    `a` is flat in two directions. A matrix that holds NaN or infinity gets NaN.

    Args:
        a: An array of shape `(..., m, n)`. Integers become floats.
        side: The side of `u` that `p` is on: "right" or "left".
        method: "qdwh" or "svd", as in JAX. Both compute an SVD, to full accuracy and for any shape.
        eps: Accepted as in JAX, and unused.
        max_iterations: Accepted as in JAX, and unused.
        proper: For real square matrices, whether `u` is the nearest rotation, and never a
            reflection. Where the determinant of `a` is negative, so is one eigenvalue of `p`.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        `u`, of the shape of `a`, with orthonormal columns or rows at any rank; and `p`, which is
        Hermitian and positive semidefinite.
    """
    check_implementation(implementation)
    check_choice("side", side, ["right", "left"])
    check_choice("method", method, ["qdwh", "svd"])
    a = as_matrices("a", a)
    u, p = primitives.polar_decomposition(
        a, side=side, proper=_as_proper(proper, a), implementation=implementation
    )
    return u, p


@eager.cached(a=eager.array, rtol=eager.array, rcond=eager.array)
def pinv(
    a: Any,
    rtol: Any = None,
    hermitian: bool = False,
    *,
    rcond: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The Moore-Penrose pseudo-inverse of each matrix in a batch.

    Derivatives are those at constant rank. A matrix that holds NaN or infinity gets NaN.

    Args:
        a: An array of shape `(..., m, n)`. Integers become floats.
        rtol: Singular values up to this times the largest count as zero: one number, or one for
            each matrix. The default is `10 max(m, n) ε`.
        hermitian: Whether to invert the mean of `a` and its conjugate transpose.
        rcond: Another name for `rtol`.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        An array of shape `(..., n, m)`.
    """
    check_implementation(implementation)
    if rtol is not None and rcond is not None:
        raise ValueError("rtol and rcond are two names for one argument; pass only rtol.")
    a = as_matrices("a", a)
    if _as_hermitian(hermitian, a):
        a = matrices.hermitian(a, None)
    name, given = ("rtol", rtol) if rcond is None else ("rcond", rcond)
    rtol = as_array(name, 10 * _rounding(a) if given is None else given)
    if a.ndim == 2:  # One matrix may have several.
        a = jnp.broadcast_to(a, (*rtol.shape, *a.shape))
    rtol = _as_tolerance(name, rtol, a, a.shape[:-2])
    return primitives.pseudo_inverse(a, rtol, implementation=implementation)[0]


@eager.cached(a=eager.array, b=eager.array, rcond=eager.array)
def lstsq(
    a: Any,
    b: Any,
    rcond: Any = None,
    *,
    numpy_resid: bool = False,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The shortest `x` that makes `a x` nearest to `b`, for each matrix in a batch.

    Derivatives are those at constant rank. A matrix that holds NaN or infinity gets NaN and rank 0,
    and such a column of `b` gets NaN in its own results.

    Args:
        a: An array of shape `(..., m, n)`. Integers become floats.
        b: One vector of shape `(m,)`, or matrices `(..., m, k)` whose batch broadcasts with `a`'s.
        rcond: Singular values under this times the largest count as zero: one number, or one for
            each problem. The default is `max(m, n) ε`, and a negative number means `ε`.
        numpy_resid: Whether the residuals are empty, as NumPy's, unless `m > n` and every matrix
            has full rank. That needs the ranks' values, so it doesn't work under `jit`.
        implementation: "auto", "pallas", "interpret" or "reference".

    Returns:
        `x`, of shape `(..., n)` or `(..., n, k)`; the square of each column's residual; the ranks;
        and the descending singular values of `a`.
    """
    check_implementation(implementation)
    numpy_resid = as_flag("numpy_resid", numpy_resid)
    a, b, is_vector = as_system("a", a, b, as_matrices)
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    cutoff = _as_tolerance("rcond", _rounding(a) if rcond is None else rcond, a, batch)
    if rcond is not None:
        cutoff = jnp.where(cutoff < 0, float(jnp.finfo(a.dtype).eps), cutoff)
    x, residuals, rank, s = primitives.least_squares(a, b, cutoff, implementation=implementation)
    if numpy_resid and not _has_numpy_residuals(a, rank):
        residuals = residuals[..., :0]
    return x[..., 0] if is_vector else x, residuals, rank.astype(as_result_type(int)), s


def _as_proper(value: Any, a: jax.Array) -> bool:
    proper = as_flag("proper", value)
    if proper and (jnp.iscomplexobj(a) or a.shape[-2] != a.shape[-1]):
        raise ValueError(
            f"proper=True needs real square matrices, and a has dtype {a.dtype} and shape "
            f"{a.shape}; leave it out."
        )
    return proper


def _as_hermitian(value: Any, a: jax.Array) -> bool:
    hermitian = as_flag("hermitian", value)
    if hermitian and a.shape[-2] != a.shape[-1]:
        raise ValueError(
            f"hermitian=True needs square matrices, and a has shape {a.shape}; leave it out."
        )
    return hermitian


def _rounding(a: jax.Array) -> Any:
    """max(m, n) ε"""
    return jax.core.max_dim(*a.shape[-2:]) * float(jnp.finfo(a.dtype).eps)


def _as_tolerance(name: str, value: Any, a: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    tolerance = as_array(name, value)
    if jnp.iscomplexobj(tolerance):
        raise TypeError(f"{name} has dtype {tolerance.dtype}; pass real numbers.")
    return over_batch(name, tolerance.astype(jnp.finfo(a.dtype).dtype), batch)[..., None, None]


def _has_numpy_residuals(a: jax.Array, rank: jax.Array) -> bool:
    m, n = a.shape[-2:]
    try:
        return m > n and bool((rank == n).all())
    except jax.errors.ConcretizationTypeError:
        raise TypeError(
            "numpy_resid=True makes the residuals' shape depend on the ranks, which are traced "
            "here; leave it out."
        ) from None
