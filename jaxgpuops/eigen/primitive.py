"""The eigendecomposition primitive. It returns the values, and then the vectors if `vectors`."""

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
from pallas_kernels.eigen import lane_jacobi
from pallas_kernels.eigen.plan import Plan, unsupported


def _result_types(a: Any, *, triangle: str | None, vectors: bool) -> list[jax.ShapeDtypeStruct]:
    values = jax.ShapeDtypeStruct(a.shape[:-1], np.finfo(a.dtype).dtype)
    return [values, jax.ShapeDtypeStruct(a.shape, a.dtype)] if vectors else [values]


def _plan(device: team.Device, a: Any, *, triangle: str | None, vectors: bool) -> Plan:
    return Plan(math.prod(a.shape[:-2]), a.shape[-1], np.dtype(a.dtype), vectors)


def _kernel(
    plan: Plan, target: team.Target, a: jax.Array, *, triangle: str | None, vectors: bool
) -> list[jax.Array]:
    return lane_jacobi.eigh(plan, target, a, triangle)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    triangle: str | None,
    vectors: bool,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    (a,), (da,) = primals, tangents
    w, v = eigendecomposition(a, triangle=triangle, vectors=True, implementation=implementation)
    results = [w, v] if vectors else [w]
    if 0 in a.shape:
        return results, [None] * len(results)
    a, da = (shard_like(x, jax.typeof(v)) for x in (a, da))
    return results, derivative.tangents(a, da, w, v, triangle=triangle, vectors=vectors)


eigendecomposition = Operation(
    name="eigh",
    result_types=_result_types,
    batch_axes=lambda a, **_: range(a.ndim - 2),
    reference=reference.eigh,
    plan=_plan,
    kernel=_kernel,
    jvp=_jvp,
    unsupported=lambda a, **_: unsupported(a.shape[-1], a.dtype),
)
