"""The eigendecomposition primitive. It returns the values, and then the vectors if `vectors`.

It takes the matrices and, optionally, their sizes: int32, from 0 to n, of the batch's shape.
A `subset` is a range of the pairs, and is given only where that saves work.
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
from jaxgpuops.linalg.eigen import derivative, reference, subsets, tiny_derivative
from jaxgpuops.linalg.eigen.slower import why_slower
from pallas_kernels import team
from pallas_kernels.linalg.eigen import plan, solver
from pallas_kernels.linalg.routines.primitives import eigh_operation


def result_types(
    a: Any, *_: Any, vectors: bool, subset: range | None, **__: Any
) -> list[jax.ShapeDtypeStruct]:
    shape = *a.shape[:-1], len(subset) if subset else a.shape[-1]
    values = jax.ShapeDtypeStruct((*shape[:-2], shape[-1]), np.finfo(a.dtype).dtype)
    return [values, jax.ShapeDtypeStruct(shape, a.dtype)] if vectors else [values]


def _plan(
    target: team.Target, a: Any, *_: Any, vectors: bool, subset: range | None, **__: Any
) -> plan.Plan:
    n = a.shape[-1]
    wanted = (subset or range(n)) if vectors else None
    return plan.choose(target, math.prod(a.shape[:-2]), n, np.dtype(a.dtype), wanted)


def _kernel(
    chosen: plan.Plan,
    target: team.Target,
    a: jax.Array,
    sizes: jax.Array | None = None,
    *,
    triangle: str | None,
    subset: range | None,
    **_: Any,
) -> list[jax.Array]:
    w, *v = solver.eigh(chosen, target, a, sizes, triangle)
    return [subsets.picked(w, subset), *v]


def _whole_jvp(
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


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, subset: range | None, **how: Any
) -> tuple[Sequence[jax.Array], Sequence[jax.Array | None]]:
    if subset is None:
        return _whole_jvp(primals, tangents, **how)
    a, sizes = primals[0], primals[1] if len(primals) > 1 else None
    which = {"subset": subset, "triangle": how["triangle"]}
    solution = solve_at(a, sizes, **which, implementation=how["implementation"])
    return subsets.jvp(
        lambda moved: _whole_jvp(primals, moved, **how), tangents[:1], solution, sizes, **which
    )


def solve_at(
    a: jax.Array,
    sizes: jax.Array | None = None,
    *,
    subset: range | None = None,
    triangle: str | None = None,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    """The values and vectors, with no derivatives."""
    w, v = eigendecomposition(
        *([lax.stop_gradient(a)] + ([] if sizes is None else [sizes])),
        triangle=triangle,
        vectors=True,
        subset=subset,
        repeated_within=ForRules(None),
        implementation=implementation,
    )
    return w, v


eigendecomposition = define(
    Operation(
        name="eigh",
        result_types=result_types,
        axes=lambda a, *_, **__: [axes.Batch()] * (a.ndim - 2),
        reference=reference.eigh,
        plan=_plan,
        kernel=_kernel,
        jvp=_jvp,
        routine=eigh_operation,
        reroute=reference.mind_parts,
        unsupported=lambda a, *_, **__: plan.unsupported(a.shape[-1]),
        slower=lambda device, a, *_, vectors, **__: why_slower(
            device, math.prod(a.shape[:-2]), a.shape[-1], np.dtype(a.dtype), vectors
        ),
    )
)
