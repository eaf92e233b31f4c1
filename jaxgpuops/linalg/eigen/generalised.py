"""A v = w B v, as the ordinary problem of X A Xᴴ, where X is the inverse of B's Cholesky factor.

One kernel does it all. The reference, the derivatives and matrices that are too large for that
kernel take the steps one by one.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core import rule_primitive
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import ForRules, can_launch
from jaxgpuops._core.sharding import call_with_auto_axes
from jaxgpuops.linalg import kernels, operation
from jaxgpuops.linalg.direct.cholesky import factorising
from jaxgpuops.linalg.direct.solve import solved
from jaxgpuops.linalg.eigen import derivative, ties
from jaxgpuops.linalg.eigen.primitive import eigendecomposition, solve_at
from jaxgpuops.linalg.eigen.sizes import leading_square
from jaxgpuops.linalg.matrices import adjoint, hermitian, on_diagonal, product, with_positive_pivots
from pallas_kernels.linalg.routines.generalised_eigh import generalised_eigh_operation


@functools.partial(jax.jit, static_argnames=("triangle", "implementation"))
def _to_ordinary(
    a: jax.Array,
    b: jax.Array,
    sizes: jax.Array | None,
    triangle: str | None,
    implementation: Implementation,
) -> tuple[jax.Array, ...]:
    """The ordinary problem, X, A and B. X holds NaN unless B is finite and positive definite."""

    def reduce(a: jax.Array, b: jax.Array, sizes: jax.Array | None) -> tuple[jax.Array, ...]:
        a, b = leading_square(hermitian(a, triangle), sizes), hermitian(b, triangle)
        b = leading_square(b, sizes, on_diagonal(b).astype(b.dtype))
        (factor,) = factorising(b, triangle="L", upper=False, implementation=implementation)
        x = solved(factor, None, "lower", implementation)
        return product(product(x, a), adjoint(x)), x, a, b

    return call_with_auto_axes(reduce, a.ndim - 2, a, b, sizes)


@jax.jit
def _original_vectors(v: jax.Array, x: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """With vᴴ B v = 1."""
    return leading_square(with_positive_pivots(product(adjoint(x), v)), sizes)


class _Options(NamedTuple):
    vectors: bool
    repeated_within: ForRules
    implementation: Implementation


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve_reduced(
    options: _Options, reduced: tuple[jax.Array, ...], sizes: jax.Array | None
) -> list[jax.Array]:
    """It has its own rule, since A and B set the values' errors, and X must meet no NaN."""
    ordinary, x, _, _ = reduced
    operands = [ordinary] if sizes is None else [ordinary, sizes]
    w, *v = eigendecomposition(*operands, triangle=None, **options._asdict())
    return [w, _original_vectors(v[0], x, sizes)] if v else [w]


def _tied_pairs(
    w: jax.Array, v: jax.Array, sizes: jax.Array | None, x: jax.Array, a: jax.Array, b: jax.Array
) -> jax.Array:
    diagonal = jnp.where(on_diagonal(b), b.real, 0).sum(-2, keepdims=True)
    scales = lax.rsqrt(diagonal).astype(b.dtype)
    a, b = (m * scales * scales.mT for m in (a, b))
    return ties.tied_pairs(w, product(adjoint(x / scales), v), sizes, a, b)


@functools.partial(jax.jit, static_argnames="options")
def _tangents(
    options: _Options,
    reduced: tuple[jax.Array, ...],
    d_reduced: tuple[jax.Array, ...],
    solution: derivative.Pair,
    sizes: jax.Array | None,
) -> tuple[list[jax.Array], list[jax.Array]]:
    ordinary, d_ordinary = (hermitian(m[0], None) for m in (reduced, d_reduced))
    tied = _tied_pairs(*solution, sizes, *lax.stop_gradient(reduced[1:]))
    within = options.repeated_within.value
    motion = derivative.motion(ordinary, d_ordinary, solution, tied, sizes, within)
    v, dv = jax.jvp(
        functools.partial(_original_vectors, sizes=sizes),
        (motion.v, reduced[1]),
        (motion.dv, d_reduced[1]),
    )
    return motion._replace(v=v, dv=dv).finished(sizes, options.vectors)


@_solve_reduced.defjvp
def _solve_reduced_jvp(options: _Options, primals: Any, tangents: Any) -> Any:
    reduced, sizes = primals
    solution = solve_at(reduced[0], sizes, implementation=options.implementation)
    return _tangents(options, reduced, tangents[0], solution, sizes)


def _in_steps(
    a: jax.Array,
    b: jax.Array,
    sizes: jax.Array | None = None,
    *,
    triangle: str | None,
    factor_by: Implementation,
    **options: Any,
) -> list[jax.Array]:
    """The operands are the primitive's. The options are `eigendecomposition`'s."""
    if sizes is not None:
        sizes = jnp.broadcast_to(sizes[..., 0, 0], operation.batch_shape([a, b, sizes]))
    reduced = _to_ordinary(a, b, sizes, triangle, factor_by)
    if 0 in reduced[0].shape:
        return eigendecomposition(reduced[0], triangle=None, **options)
    return _solve_reduced(_Options(**options), reduced, sizes)


def _result_types(*operands: Any, vectors: bool, **_: Any) -> list[jax.ShapeDtypeStruct]:
    a = operands[0]
    shape = *operation.batch_shape(operands), *a.shape[-2:]
    values = jax.ShapeDtypeStruct(shape[:-1], np.finfo(a.dtype).dtype)
    return [values, jax.ShapeDtypeStruct(shape, a.dtype)] if vectors else [values]


def _reference(
    *operands: jax.Array, triangle: str | None, vectors: bool, **_: Any
) -> list[jax.Array]:
    options = _Options(vectors, ForRules(None), "reference")._asdict()
    return _in_steps(*operands, triangle=triangle, factor_by="reference", **options)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    steps = functools.partial(_in_steps, factor_by=params["implementation"], **params)
    return rule_primitive.partial_jvp(steps, primals, tangents)


_decomposing = operation.define(
    "generalised_eigh",
    result_types=_result_types,
    reference=_reference,
    routine=generalised_eigh_operation,
    jvp=_jvp,
)


def solve(a: jax.Array, b: jax.Array, sizes: jax.Array | None, **params: Any) -> list[jax.Array]:
    """The values, and then the vectors if asked. The params are `eigendecomposition`'s."""
    operands = [a, b] if sizes is None else [a, b, sizes[..., None, None]]
    how = {"triangle": params["triangle"], "vectors": params["vectors"]}
    if can_launch(operands) and kernels.unsupported("generalised_eigh", *operands, **how):
        factor_by: Implementation = (
            "reference" if params["implementation"] == "reference" else "auto"
        )
        return _in_steps(*operands, factor_by=factor_by, **params)
    return _decomposing(*operands, **params)
