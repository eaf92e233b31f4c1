"""Launches the kernels of an eigensolver's plan, one after another."""

import functools

import jax

from pallas_kernels import team
from pallas_kernels.linalg.eigen import back_transformation, crew_kernels, reduced, register_jacobi
from pallas_kernels.linalg.eigen.crew_plan import CrewPlan
from pallas_kernels.linalg.eigen.divide import merges, vectors
from pallas_kernels.linalg.eigen.plan import Plan, RegisterPlan, StagedPlan
from pallas_kernels.linalg.eigen.rows import reduction
from pallas_kernels.linalg.eigen.rows.plan import ClusterPlan


# These two are jitted so that a subset and the whole, which a derivative may need side by side,
# lower to the very same calls. XLA then makes them once.
@functools.partial(jax.jit, static_argnames=("plan", "target", "triangle", "vectors"))
def _reduce(
    plan: CrewPlan | ClusterPlan,
    target: team.Target,
    a: jax.Array,
    sizes: jax.Array | None,
    triangle: str | None,
    vectors: bool,
) -> reduced.Reduced:
    if isinstance(plan, CrewPlan):
        return crew_kernels.reduce(plan, target, a, sizes, triangle)
    return reduction.reduce(plan, target, a, sizes, triangle, vectors)


_merge = jax.jit(merges.solve, static_argnames=("plan", "target"))


def _in_stages(
    plan: StagedPlan,
    target: team.Target,
    a: jax.Array,
    sizes: jax.Array | None,
    triangle: str | None,
) -> list[jax.Array]:
    form = _reduce(plan.reduction, target, a, sizes, triangle, len(plan.rest) > 1)
    if len(plan.rest) == 1:
        return [crew_kernels.values(plan.rest[0], target, form, sizes)]
    merging, multiplying, transforming = plan.rest
    w, tree = _merge(merging, target, form, sizes)
    z = vectors.form(multiplying, target, tree, a.dtype)
    return [w, back_transformation.transform(transforming, target, form, z, sizes)]


def eigh(
    plan: Plan, target: team.Target, a: jax.Array, sizes: jax.Array | None, triangle: str | None
) -> list[jax.Array]:
    """All the values, and then the planned vectors. Only a `StagedPlan` can leave some out.

    It reads triangle "L" or "U", or with None the mean of both.
    """
    if isinstance(plan, RegisterPlan):
        return register_jacobi.eigh(plan, target, reduced.present(a=a, sizes=sizes), triangle)
    if isinstance(plan, CrewPlan):
        return crew_kernels.eigh(plan, target, a, sizes, triangle)
    flat = a.reshape(-1, *a.shape[-2:]), None if sizes is None else sizes.ravel()
    results = _in_stages(plan, target, *flat, triangle)
    return [x.reshape(*a.shape[:-2], *x.shape[1:]) for x in results]
