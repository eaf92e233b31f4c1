"""A v = w B v, as the ordinary problem of X A Xᴴ, where X is the inverse of B's Cholesky factor.

One primitive does it all. The reference, and matrices that are too large for its kernels, take the
steps one by one. The operands are A, B and optionally the sizes, with two more axes of size one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import ForRules, can_launch
from jaxgpuops._core.sharding import call_with_auto_axes
from jaxgpuops.linalg import kernels, operation
from jaxgpuops.linalg.direct import cholesky, solve
from jaxgpuops.linalg.eigen import generalised_derivative, subsets
from jaxgpuops.linalg.eigen.primitive import eigendecomposition, result_types
from jaxgpuops.linalg.eigen.sizes import leading_square
from jaxgpuops.linalg.matrices import (
    adjoint,
    hermitian,
    on_diagonal,
    product,
    row_and_column,
    with_positive_pivots,
)
from pallas_kernels import team
from pallas_kernels.linalg.routines.generalised_eigh import generalised_eigh_operation

LARGEST_PAIR_BYTES = 210 * team.KIB  # Past shared memory, cuBLAS reduces the problem faster.


def _sizes_in(operands: Sequence[jax.Array]) -> jax.Array | None:
    """Of the whole batch."""
    if len(operands) < 3:
        return None
    return jnp.broadcast_to(operands[2][..., 0, 0], operation.batch_shape(operands))


@functools.partial(jax.jit, static_argnames="triangle")
def _to_ordinary(
    a: jax.Array, b: jax.Array, sizes: jax.Array | None, triangle: str | None
) -> tuple[jax.Array, jax.Array]:
    """The ordinary problem, and X, which holds NaN unless B is finite and positive definite."""

    def reduce(a: jax.Array, b: jax.Array, sizes: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        a = leading_square(hermitian(a, triangle), sizes)
        b = leading_square(b, sizes, on_diagonal(b).astype(b.dtype))
        (factor,) = cholesky.reference(b, triangle=triangle, upper=False)
        (x,) = solve.reference(factor, structure="lower")
        return product(product(x, a), adjoint(x)), x

    return call_with_auto_axes(reduce, a.ndim - 2, a, b, sizes)


@functools.partial(jax.jit, static_argnames="first")
def _original_vectors(v: jax.Array, x: jax.Array, sizes: jax.Array | None, first: int) -> jax.Array:
    """With vᴴ B v = 1. They are those from number `first`."""
    v = with_positive_pivots(product(adjoint(x), v))
    if sizes is None:
        return v
    row, column = row_and_column(v)
    return jnp.where(jnp.maximum(row, column + first) < sizes[..., None, None], v, 0)


def _in_steps(*operands: jax.Array, triangle: str | None, **options: Any) -> list[jax.Array]:
    sizes = _sizes_in(operands)
    ordinary, x = _to_ordinary(operands[0], operands[1], sizes, triangle)
    given = [ordinary] if sizes is None else [ordinary, sizes]
    w, *v = eigendecomposition(*given, triangle=None, **options)
    first = options["subset"].start if options["subset"] else 0
    return [w, _original_vectors(v[0], x, sizes, first)] if v and ordinary.size != 0 else [w, *v]


def _result_types(*operands: Any, **params: Any) -> list[jax.ShapeDtypeStruct]:
    a = operands[0]
    shape = *operation.batch_shape(operands), *a.shape[-2:]
    return result_types(jax.ShapeDtypeStruct(shape, a.dtype), **params)


def _whole_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    vectors: bool,
    repeated_within: ForRules,
    **how: Any,
) -> tuple[list[jax.Array], list[Any]]:
    (a, b), fixed = primals[:2], map(lax.stop_gradient, primals)
    w, v = _decompose(*fixed, vectors=True, subset=None, repeated_within=ForRules(None), **how)
    if 0 in v.shape:
        return [w, v][: 1 + vectors], [jnp.zeros_like(w), jnp.zeros_like(v)][: 1 + vectors]
    how |= {"vectors": vectors, "repeated_within": repeated_within.value}
    return generalised_derivative.jvp((a, b), tangents[:2], (w, v), _sizes_in(primals), **how)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, subset: range | None, **how: Any
) -> tuple[list[jax.Array], list[Any]]:
    def whole_rule(moved: Sequence[Any]) -> tuple[list[jax.Array], list[Any]]:
        return _whole_jvp(primals, moved, **how)

    if subset is None:
        return whole_rule(tangents)
    alone: dict[str, Any] = how | {
        "vectors": True,
        "subset": subset,
        "repeated_within": ForRules(None),
    }
    solution, sizes = _decompose(*map(lax.stop_gradient, primals), **alone), _sizes_in(primals)
    return subsets.jvp(
        whole_rule, tangents[:2], solution, sizes, subset=subset, triangle=how["triangle"]
    )


_decomposing = operation.define(
    "generalised_eigh",
    result_types=_result_types,
    reference=functools.partial(_in_steps, implementation="reference"),
    routine=generalised_eigh_operation,
    jvp=_jvp,
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _too_large(params: tuple[tuple[str, Any], ...], *operands: jax.Array) -> list[jax.Array]:
    return _in_steps(*operands, **dict(params))


_too_large.defjvp(lambda params, primals, tangents: _jvp(primals, tangents, **dict(params)))


def _pair_bytes(a: jax.Array) -> int:
    return 2 * a.shape[-1] ** 2 * a.dtype.itemsize


def _decompose(
    *operands: jax.Array, implementation: Implementation, **params: Any
) -> list[jax.Array]:
    if can_launch(operands) and (
        kernels.unsupported("generalised_eigh", *operands, **params)
        or (implementation == "auto" and _pair_bytes(operands[0]) > LARGEST_PAIR_BYTES)
    ):
        return _too_large((*params.items(), ("implementation", implementation)), *operands)
    return _decomposing(*operands, implementation=implementation, **params)


def decompose(
    a: jax.Array, b: jax.Array, sizes: jax.Array | None, **params: Any
) -> list[jax.Array]:
    """The values, and then the vectors if asked. The params are `eigendecomposition`'s."""
    return _decompose(a, b, *([] if sizes is None else [sizes[..., None, None]]), **params)
