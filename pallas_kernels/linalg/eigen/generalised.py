"""The crews' kernels on either side of `eigh`, for A v = w B v.

With B = Uᴴ U, the values are those of U⁻ᴴ A U⁻¹, and the vectors are U⁻¹ times its vectors.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.linalg.eigen import plan as eigen_plan
from pallas_kernels.linalg.eigen import solver
from pallas_kernels.linalg.panels import cholesky, moving, phases, substitution
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.jobs import Jobs
from pallas_kernels.linalg.panels.moving import Entries
from pallas_kernels.linalg.panels.plan import Array, Plan, crew_size, padded, seat
from pallas_kernels.linalg.solve import System
from pallas_kernels.team import Buffer, Member, Value


@dataclasses.dataclass(frozen=True)
class GeneralisedPlan:
    reduction: Plan  # It also serves for the vectors' way back.
    ordinary: eigen_plan.Plan

    @property
    def kernel(self) -> str:
        return self.ordinary.kernel

    @property
    def reason(self) -> str:
        return f"after a reduction by Cholesky, {self.ordinary.reason}"

    def __str__(self) -> str:
        return f"{self.reduction}; then {self.ordinary}"


def _jobs(a: Any, b: Any, *sizes: Any) -> Jobs:
    return Jobs.each_of(jnp.broadcast_shapes(*(x.shape[:-2] for x in (a, b, *sizes))))


def plan(
    device: team.Device, a: Any, *others: Any, vectors: bool, subset: range | None, **_: Any
) -> GeneralisedPlan:
    """It uses no clusters, which only the very largest of its matrices would gain from."""
    wanted = (subset or range(a.shape[-1])) if vectors else None
    n, count = padded(a.shape[-1], a.dtype), math.prod(_jobs(a, *others).batch)
    arrays, size = {"pair": Array(n, 2 * n, a.dtype)}, crew_size(n, 2 * n, a.dtype)
    return GeneralisedPlan(
        seat(device, Plan("panel_cholesky", count, a.dtype, arrays, size)),
        eigen_plan.choose(team.Target(device, portable=True), count, a.shape[-1], a.dtype, wanted),
    )


def _halves(crew: Crew) -> tuple[Matrix, Matrix]:
    pair = crew["pair"]
    return pair.from_column(0, pair.rows), pair.from_column(pair.rows, pair.rows)


def _reduce(
    plan: Plan,
    target: team.Target,
    inputs: dict[str, jax.Array],
    triangle: str | None,
    vectors: bool,
) -> list[jax.Array]:
    """The ordinary problem, which is NaN unless B is positive definite; and U for the vectors."""
    jobs, like = _jobs(*inputs.values()), inputs["a"]
    shape = *jobs.batch, *like.shape[-2:]

    def body(
        member: Member, ordinary: Buffer, factor: Buffer | None = None, **given: Buffer
    ) -> None:
        crew = Crew(member, plan)
        (u, a), size, good = _halves(crew), None, True
        if sizes := given.get("sizes"):
            size = member.load(sizes, jobs.start(crew, sizes, inputs["sizes"].shape))
        for name, square in ("b", u), ("a", a):
            window = jobs.matrix(crew, given[name], inputs[name].shape)
            good &= moving.read_hermitian(crew, window, square, triangle, size)
        good &= cholesky.factorise(crew, crew["pair"])
        moving.with_adjoint(crew, a, lambda _, adjoint: adjoint)
        substitution.solve_adjoint(crew, u, a)
        window = jobs.matrix(crew, ordinary, shape)
        moving.write(crew, window, lambda at: moving.nan_unless(good, moving.stored(a, at)))
        if factor:
            moving.write(crew, jobs.matrix(crew, factor, shape), lambda at: moving.stored(u, at))

    names = ("ordinary", "factor") if vectors else ("ordinary",)
    outputs = {name: jax.ShapeDtypeStruct(shape, like.dtype) for name in names}
    return team.launch(
        body, plan.policy, target, name="eigh_reduction", inputs=inputs, outputs=outputs
    )


def _original_vectors(
    plan: Plan,
    target: team.Target,
    factors: jax.Array,
    v: jax.Array,
    sized: dict[str, jax.Array],
    first: int,
) -> list[jax.Array]:
    """Those from number `first`."""
    jobs = Jobs.each_of(v.shape[:-2])

    def body(
        member: Member, factor: Buffer, given: Buffer, vectors: Buffer, sizes: Buffer | None = None
    ) -> None:
        crew = Crew(member, plan)
        u, x = _halves(crew)
        System("upper").read(crew, jobs.matrix(crew, factor, factors.shape), u)
        moving.read(crew, jobs.matrix(crew, given, v.shape), x)
        substitution.solve_upper(crew, u, x)
        crew.each_own(0, v.shape[-1], lambda j: phases.turn(crew, x, j))
        crew.barrier()
        size = member.load(sizes, crew.job) if sizes else v.shape[-2]

        def inside(at: Entries) -> Value:
            return team.select(
                (at.rows < size) & (at.columns + first < size), moving.stored(x, at), 0
            )

        moving.write(crew, jobs.matrix(crew, vectors, v.shape), inside)

    inputs, outputs = (
        {"factor": factors, "given": v, **sized},
        {"vectors": jax.ShapeDtypeStruct(v.shape, v.dtype)},
    )
    return team.launch(
        body, plan.policy, target, name="eigh_vectors", inputs=inputs, outputs=outputs
    )


def launch(
    plan: GeneralisedPlan,
    target: team.Target,
    a: jax.Array,
    b: jax.Array,
    *sizes: jax.Array,
    triangle: str | None,
    vectors: bool,
    subset: range | None,
    **_: Any,
) -> list[jax.Array]:
    batch = _jobs(a, b, *sizes).batch
    sized = {"sizes": jnp.broadcast_to(sizes[0], (*batch, 1, 1))} if sizes else {}
    ordinary, *factors = _reduce(
        plan.reduction, target, {"a": a, "b": b, **sized}, triangle, vectors
    )
    w, *v = solver.eigh(plan.ordinary, target, ordinary, sized.get("sizes"), None)
    subset = subset or range(a.shape[-1])
    if v:
        v = _original_vectors(plan.reduction, target, factors[0], v[0], sized, subset.start)
    return [w[..., subset.start : subset.stop], *v]
