"""The primitive that solves M x = b, or inverts M if there is no b.

M comes from `a` by the structure: "general", "positive" (the mean of both triangles), "lower" or
"upper" (that triangle), and "lower factor" or "upper factor" (L Lᴴ or Uᴴ U from that triangle). It
is then `transposed` and `conjugated`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import rule_primitive
from jaxgpuops._core.axes import summed_where_shared
from jaxgpuops._core.choice import Implementation, Setting
from jaxgpuops._core.operation import Lax, Route
from jaxgpuops.linalg import operation
from jaxgpuops.linalg.direct.rules import Tangents, lower_part, upper_part
from jaxgpuops.linalg.matrices import adjoint, hermitian, on_diagonal, product
from pallas_kernels.linalg.routines.entries import all_finite, nan_unless
from pallas_kernels.linalg.routines.solve import solve_operation

_tangents = Tangents("solve")


def solved(
    a: jax.Array,
    b: jax.Array | None,
    structure: str,
    implementation: Implementation,
    *,
    transposed: bool = False,
    conjugated: bool = False,
    unit_diagonal: bool = False,
) -> jax.Array:
    return solving(
        *([a] if b is None else [a, b]),
        structure=structure,
        transposed=transposed,
        conjugated=conjugated and jnp.iscomplexobj(a),
        unit_diagonal=unit_diagonal,
        implementation=implementation,
    )[0]


def _result_types(*operands: Any, **_: Any) -> list[jax.ShapeDtypeStruct]:
    shape = *operation.batch_shape(operands), *operands[-1].shape[-2:]
    return [jax.ShapeDtypeStruct(shape, operands[0].dtype)]


def _as_read(a: jax.Array, structure: str, unit_diagonal: bool) -> jax.Array:
    """With zeros in place of a unit diagonal."""
    if structure in ("general", "positive"):
        return a if structure == "general" else hermitian(a, None)
    return (lower_part if structure.startswith("lower") else upper_part)(a, not unit_diagonal)


def _turned(m: jax.Array, transposed: bool, conjugated: bool) -> jax.Array:
    m = m.conj() if conjugated else m
    return m.mT if transposed else m


def substituted(triangle: jax.Array, b: jax.Array, **how: bool) -> jax.Array:
    """`vmap` turns the samples that share a triangle into its right sides, and so copies none."""
    if triangle.shape[:-2] == b.shape[:-2]:
        return lax.linalg.triangular_solve(triangle, b, **how)
    axis = next(i for i, size in enumerate(b.shape) if size != triangle.shape[i])
    if b.shape[axis] == 1:
        return jax.vmap(lambda a: substituted(a, b.squeeze(axis), **how), axis, axis)(triangle)
    return jax.vmap(lambda b: substituted(triangle.squeeze(axis), b, **how), axis, axis)(b)


def reference(
    a: jax.Array,
    b: jax.Array | None = None,
    *,
    structure: str,
    transposed: bool = False,
    conjugated: bool = False,
    unit_diagonal: bool = False,
) -> list[jax.Array]:
    b = on_diagonal(a).astype(a.dtype) if b is None else b
    (like,) = _result_types(a, b)
    if 0 in like.shape:
        return [jnp.zeros(like.shape, like.dtype)]
    a = _as_read(a, structure, unit_diagonal)
    good = all_finite(a)
    if structure == "general":
        a, _, origins = lax.linalg.lu(_turned(a, transposed, conjugated))
        b = jnp.take_along_axis(b, origins[..., None], -2, mode="clip")
        steps = [(a, True, True), (a, False, False)]
    elif structure in ("lower", "upper"):
        is_lower = (structure == "lower") != transposed
        steps = [(_turned(a, transposed, conjugated), is_lower, unit_diagonal)]
    else:
        if structure == "positive":
            a = lax.linalg.cholesky(a, symmetrize_input=False)
            good &= all_finite(a)
        factor = adjoint(a) if structure == "upper factor" else a
        factor = factor.conj() if transposed != conjugated else factor
        steps = [(factor, True, False), (adjoint(factor), False, False)]
    if not unit_diagonal:  # BLAS may skip a division of zero by zero.
        good &= ~(on_diagonal(a) & (a == 0)).any((-2, -1), keepdims=True)
    x = jnp.broadcast_to(b, like.shape)
    for triangle, lower, unit in steps:
        x = substituted(triangle, x, left_side=True, lower=lower, unit_diagonal=unit)
    return [nan_unless(good, x)]


def _by_triangles(
    a: jax.Array,
    b: jax.Array | None = None,
    *,
    structure: str,
    transposed: bool,
    conjugated: bool,
    implementation: Implementation,
) -> jax.Array:
    """The solve with a factor, in its two steps."""
    triangle, flips = structure.removesuffix(" factor"), transposed != conjugated
    for is_adjoint in (triangle == "upper", triangle == "lower"):
        turn = {"transposed": is_adjoint, "conjugated": is_adjoint != flips}
        b = solved(a, b, triangle, implementation, **turn)
    return jnp.asarray(b)


def _solution_tangent(
    a: jax.Array,
    b: jax.Array | None,
    x: jax.Array,
    da: jax.Array | None,
    db: jax.Array | None,
    *,
    structure: str,
    unit_diagonal: bool,
    implementation: Implementation,
    **turn: Any,
) -> list[jax.Array]:
    solve = functools.partial(
        solved, a, structure=structure, implementation=implementation, unit_diagonal=unit_diagonal
    )
    if da is None:
        return [solve(db, **turn)]
    if structure.endswith("factor"):  # The tangent of L Lᴴ would square the condition number.
        steps = functools.partial(
            _by_triangles, structure=structure, implementation=implementation, **turn
        )
        primals = [a] if b is None else [a, b]
        return [rule_primitive.partial_jvp(steps, primals, (da, db))[1]]
    change = -product(_turned(_as_read(da, structure, unit_diagonal), **turn), x)
    if b is None:
        return [product(x, change)]
    return [solve(change if db is None else change + db, **turn)]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[list[jax.Array], list[Any]]:
    results = solving(*primals, **params)
    (a, b), (da, db) = ([*xs, None][:2] for xs in (primals, tangents))
    return results, _tangents(_solution_tangent, (a, b, results[0], da, db), results, **params)


def _transpose(
    cotangents: Sequence[jax.Array], a: jax.Array, b: Any, *, transposed: bool, **params: Any
) -> list[jax.Array | None]:
    (whole,) = solving(a, *cotangents, transposed=not transposed, **params)
    return [None, summed_where_shared(whole, b.aval)]


def mind_shared(route: Route, setting: Setting, a: Any, *b: Any, **_: Any) -> Route:
    """The compiler would gather the samples that the reference makes into right sides."""
    if isinstance(route, Lax):
        return dataclasses.replace(route, gathers=a.shape[:-2] != operation.batch_shape([a, *b]))
    return route


solving = operation.define(
    "solve",
    result_types=_result_types,
    reference=reference,
    routine=solve_operation,
    jvp=_jvp,
    transpose=_transpose,
    reroute=mind_shared,
)
