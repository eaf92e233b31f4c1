"""The eigendecomposition primitive. It returns the values, and then the vectors if `vectors`.

It takes the matrices and, optionally, their sizes: int32, from 0 to n, of the batch's shape.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import ForRules, Operation
from jaxgpuops._core.primitive import define
from jaxgpuops._core.sharding import shard_like
from jaxgpuops.linalg import in_threads
from jaxgpuops.linalg.eigen import derivative, reference, tiny_derivative
from jaxgpuops.linalg.eigen.slower import why_slower
from pallas_kernels import team
from pallas_kernels.linalg.eigen import householder_ql, plan, register_jacobi
from pallas_kernels.linalg.routines.primitives import eigh_operation


def _result_types(a: Any, *_: Any, vectors: bool, **__: Any) -> list[jax.ShapeDtypeStruct]:
    values = jax.ShapeDtypeStruct(a.shape[:-1], np.finfo(a.dtype).dtype)
    return [values, jax.ShapeDtypeStruct(a.shape, a.dtype)] if vectors else [values]


def _problem(a: Any, *_: Any, vectors: bool, **__: Any) -> tuple[int, int, np.dtype, bool]:
    return math.prod(a.shape[:-2]), a.shape[-1], np.dtype(a.dtype), vectors


def _kernel(
    chosen: plan.RegisterPlan | plan.TeamPlan,
    target: team.Target,
    *operands: jax.Array,
    triangle: str | None,
    **_: Any,
) -> list[jax.Array]:
    inputs = dict(zip(("a", "sizes"), operands, strict=False))
    if isinstance(chosen, plan.RegisterPlan):
        return register_jacobi.eigh(chosen, target, inputs, triangle)
    return householder_ql.eigh(chosen, target, inputs, triangle)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    triangle: str | None,
    vectors: bool,
    repeated_within: ForRules,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    a, *sizes = primals
    w, v = solve_at(a, *sizes, triangle=triangle, implementation=implementation)
    if 0 in a.shape:
        return [w, v][: 1 + vectors], [None] * (1 + vectors)
    a, da = (shard_like(x, jax.typeof(v)) for x in (a, tangents[0]))
    how = {"triangle": triangle, "vectors": vectors, "repeated_within": repeated_within.value}
    if in_threads.suits(a, implementation):
        return tiny_derivative.jvp(a, da, (w, v), *sizes, **how, implementation=implementation)
    return derivative.jvp(a, da, (w, v), *sizes, **how)


def solve_at(
    a: jax.Array,
    sizes: jax.Array | None = None,
    *,
    triangle: str | None = None,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    """The values and vectors, with no derivatives."""
    w, v = eigendecomposition(
        *([lax.stop_gradient(a)] + ([] if sizes is None else [sizes])),
        triangle=triangle,
        vectors=True,
        repeated_within=ForRules(None),
        implementation=implementation,
    )
    return w, v


eigendecomposition = define(
    Operation(
        name="eigh",
        result_types=_result_types,
        axes=lambda a, *_, **__: [axes.Batch()] * (a.ndim - 2),
        reference=reference.eigh,
        plan=lambda target, *operands, **params: plan.choose(
            target.device, *_problem(*operands, **params)
        ),
        kernel=_kernel,
        jvp=_jvp,
        routine=eigh_operation,
        reroute=reference.mind_parts,
        unsupported=lambda a, *_, **__: plan.unsupported(a.shape[-1]),
        slower=lambda device, *operands, **params: why_slower(
            device, *_problem(*operands, **params)
        ),
    )
)
