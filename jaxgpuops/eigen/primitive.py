"""The eigendecomposition primitive. It returns the values, and then the vectors if `vectors`.

It takes the matrices and, optionally, their sizes: int32, from 0 to n, of the batch's shape.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import Operation
from jaxgpuops._core.sharding import shard_like
from jaxgpuops.eigen import derivative, reference
from pallas_kernels import team
from pallas_kernels.eigen import householder_ql, lane_jacobi, plan


def _result_types(a: Any, *_: Any, vectors: bool, **__: Any) -> list[jax.ShapeDtypeStruct]:
    values = jax.ShapeDtypeStruct(a.shape[:-1], np.finfo(a.dtype).dtype)
    return [values, jax.ShapeDtypeStruct(a.shape, a.dtype)] if vectors else [values]


def _problem(a: Any, *_: Any, vectors: bool, **__: Any) -> tuple[int, int, np.dtype, bool]:
    return math.prod(a.shape[:-2]), a.shape[-1], np.dtype(a.dtype), vectors


def _kernel(
    chosen: plan.LanePlan | plan.TeamPlan,
    target: team.Target,
    *operands: jax.Array,
    triangle: str | None,
    vectors: bool,
) -> list[jax.Array]:
    inputs = dict(zip(("a", "sizes"), operands, strict=False))
    if isinstance(chosen, plan.LanePlan):
        return lane_jacobi.eigh(chosen, target, inputs, triangle)
    return householder_ql.eigh(chosen, target, inputs, triangle)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    triangle: str | None,
    vectors: bool,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    a, *sizes = primals
    w, v = eigendecomposition(
        *primals, triangle=triangle, vectors=True, implementation=implementation
    )
    results = [w, v] if vectors else [w]
    if 0 in a.shape:
        return results, [None] * len(results)
    a, da = (shard_like(x, jax.typeof(v)) for x in (a, tangents[0]))
    return results, derivative.tangents(a, da, w, v, *sizes, triangle=triangle, vectors=vectors)


eigendecomposition = Operation(
    name="eigh",
    result_types=_result_types,
    batch_axes=lambda a, *_, **__: range(a.ndim - 2),
    reference=reference.eigh,
    plan=lambda target, *operands, **params: plan.choose(
        target.device, *_problem(*operands, **params)
    ),
    kernel=_kernel,
    jvp=_jvp,
    lax_gathers=lambda a, *_, **__: reference.solves_in_parts(a),
    unsupported=lambda a, *_, **__: plan.unsupported(a.shape[-1]),
    slower=lambda device, *operands, **params: plan.why_slower(
        device, *_problem(*operands, **params)
    ),
)
