"""Operations that stand in for JAX's linear algebra primitives.

A stand-in's kernel is ours. Its reference is JAX's primitive, with nothing added, and its
derivative is that of the reference, accelerated in its turn.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxgpuops._core import axes, compat, rule_primitive, sharding
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import Operation
from jaxgpuops._core.primitive import OperationPrimitive, define
from jaxgpuops.acceleration import rewriting
from jaxgpuops.linalg import operation
from jaxgpuops.linalg.direct import solve
from jaxgpuops.linalg.direct.qr import orthogonalising
from jaxgpuops.linalg.eigen.primitive import eigendecomposition
from jaxgpuops.linalg.operation import Function
from jaxgpuops.linalg.singular.primitives import decomposition
from pallas_kernels.linalg import lu as crew_lu
from pallas_kernels.linalg import packed_qr
from pallas_kernels.linalg.routines import limits
from pallas_kernels.linalg.routines import lu as thread_lu
from pallas_kernels.linalg.routines.primitives import JAX_ROUTINES


def _jvp(
    reference: Function,
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    *,
    implementation: Implementation,
    **params: Any,
) -> tuple[Sequence[jax.Array], Sequence[jax.Array | None]]:
    stock, count = functools.partial(reference, **params), len(primals)

    def rule(*arrays: Any) -> tuple[Sequence[jax.Array], Sequence[jax.Array | None]]:
        results, moved = rule_primitive.partial_jvp(stock, arrays[:count], arrays[count:])
        return results, rule_primitive.nonzero(moved)

    # Some of JAX's rules fail on a mesh with explicit axes.
    return rewriting.call(
        lambda: sharding.call_with_auto_axes(rule, primals[0].ndim - 2, *primals, *tangents),
        implementation,
    )


def _on_kernels_of(ours: Operation, reference: Function) -> OperationPrimitive:
    """For one of our operations whose kernels already keep the contract. It has their params."""
    return define(
        dataclasses.replace(
            ours,
            name=f"lax_{ours.name}",
            reference=reference,
            jvp=functools.partial(_jvp, reference),
            reroute=Operation.reroute,
        )
    )


def _described(name: str, reference: Function, **parts: Any) -> Operation:
    jvp = functools.partial(_jvp, reference)
    return operation.describe(f"lax_{name}", reference=reference, jvp=jvp, **parts)


def _when_only_one_is_used(
    stand_in: OperationPrimitive,
    place: int,
    cheaper: Callable[..., dict[str, Any] | None],
) -> None:
    """JAX has no primitive for eigenvalues alone, or for R alone: it drops the other results.

    `cheaper` takes the params, and gives those that leave only the result at `place`, if any do.
    """

    def rule(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
        if not any(used):
            return [False], None
        is_alone = len(used) > 1 and sum(used) == 1 and used[place]
        if is_alone and (changes := cheaper(**equation.params)):
            kept = [equation.outvars[place]]
            equation = equation.replace(outvars=kept, params=equation.params | changes)
        return [True], equation

    compat.register_dce_rule(stand_in, rule)


def _stock_eigh(a: jax.Array, *, triangle: str, vectors: bool, **_: Any) -> list[jax.Array]:
    v, w = lax.linalg.eigh(a, lower=triangle == "L", symmetrize_input=False)
    return [w, v] if vectors else [w]


def _stock_svd(a: jax.Array, *, full_matrices: bool, vectors: bool, **_: Any) -> list[jax.Array]:
    return lax.linalg.svd_p.bind(
        a, full_matrices=full_matrices, compute_uv=vectors, subset_by_index=None, algorithm=None
    )


def _qr_by(factorise: Callable[..., Any], a: jax.Array, *, mode: str) -> list[jax.Array]:
    return list(factorise(a, pivoting=False, full_matrices=mode == "complete"))[mode == "r" :]


def _lu_in_thread(a: jax.Array) -> list[jax.Array]:
    limits.check_fits("lu", a.shape, a.dtype)
    return list(thread_lu.lu(a, takes_infinity=True))


def _transposed_solve(
    cotangents: Sequence[jax.Array], a: jax.Array, b: Any, *, transpose_a: bool, **params: Any
) -> list[jax.Array | None]:
    (whole,) = triangular_solve(a, *cotangents, transpose_a=not transpose_a, **params)
    return [None, axes.summed_where_shared(whole, b.aval)]


def _type_of_first(a: Any, *_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(a.shape, a.dtype)]


eigh: OperationPrimitive = _on_kernels_of(eigendecomposition.operation, _stock_eigh)
svd: OperationPrimitive = _on_kernels_of(decomposition.operation, _stock_svd)
cholesky: OperationPrimitive = define(
    _described(
        "cholesky",
        lambda a: [lax.linalg.cholesky_p.bind(a)],
        result_types=_type_of_first,
        routine=lambda a: [JAX_ROUTINES["cholesky"](a)],
    )
)
triangular_solve: OperationPrimitive = define(
    _described(
        "triangular_solve",
        lambda a, b, **how: [solve.substituted(a, b, **how)],
        result_types=solve.solving.operation.result_types,
        routine=lambda a, b, **how: [JAX_ROUTINES["triangular_solve"](a, b, **how)],
        transpose=_transposed_solve,
        reroute=solve.mind_shared,
    )
)
lu: OperationPrimitive = define(
    _described("lu", lax.linalg.lu_p.bind, result_types=crew_lu.result_types, routine=_lu_in_thread)
)
qr: OperationPrimitive = define(
    _described(
        "qr",
        functools.partial(_qr_by, lax.linalg.qr),
        result_types=orthogonalising.operation.result_types,
        routine=functools.partial(_qr_by, JAX_ROUTINES["qr"]),
    )
)
geqrf: OperationPrimitive = define(
    _described(
        "geqrf",
        compat.geqrf_p.bind,
        result_types=packed_qr.result_types,
        routine=JAX_ROUTINES["geqrf"],
    )
)
# Its taus are a column, since every operand is a batch of matrices. Its kernel shares neither.
householder_product: OperationPrimitive = define(
    dataclasses.replace(
        _described(
            "householder_product",
            lambda a, taus: [lax.linalg.householder_product(a, taus[..., 0])],
            result_types=_type_of_first,
            routine=lambda a, taus: [JAX_ROUTINES["householder_product"](a, taus[:, 0])],
        ),
        axes=lambda a, _: [axes.Batch()] * (a.ndim - 2),
    )
)

_when_only_one_is_used(eigh, 0, lambda **_: {"vectors": False})
_when_only_one_is_used(svd, 0, lambda **_: {"vectors": False})
_when_only_one_is_used(qr, 1, lambda mode, **_: {"mode": "r"} if mode == "reduced" else None)
