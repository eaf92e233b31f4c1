"""The kernels in which a team holds several matrices in scratch, with a crew for each.

`eigh` does it all for small ones: each is scaled, reduced to tridiagonal form, and diagonalised by
QL, whose rotations turn the reduction's basis into the vectors. `reduce` and `values` are stages of
a longer route. No sum's order depends on the batch, and no thread's arithmetic on another matrix.
"""

import dataclasses

import jax

from pallas_kernels import team
from pallas_kernels.linalg.eigen import (
    bisection,
    hermitian,
    householder,
    ql,
    reduced,
    results,
    tridiagonal,
)
from pallas_kernels.linalg.eigen.crew import SquareCrew
from pallas_kernels.linalg.eigen.crew_plan import CrewPlan, ValuePlan
from pallas_kernels.linalg.eigen.reduced import Reduced
from pallas_kernels.team import Buffer, Member


def eigh(
    plan: CrewPlan, target: team.Target, a: jax.Array, sizes: jax.Array | None, triangle: str | None
) -> list[jax.Array]:
    def body(member: Member, a: Buffer, w: Buffer, v: Buffer, sizes: Buffer | None = None) -> None:
        crew = SquareCrew(member, plan.layout, plan.batch, sizes)
        scale = hermitian.read_scaled(crew, a, triangle)
        householder.tridiagonalise(crew)
        householder.form_basis(crew)
        ql.diagonalise(crew)
        values, ranks, converged = results.sort(crew)
        good = converged & (scale > 0)
        results.write_values(crew, w, values * scale, ranks, good)
        results.write_vectors(crew, v, ranks, good)

    inputs = reduced.present(a=a, sizes=sizes)
    outputs = {
        "w": jax.ShapeDtypeStruct(a.shape[:-1], team.part_type(a.dtype)),
        "v": jax.ShapeDtypeStruct(a.shape, a.dtype),
    }
    return team.launch(
        body, plan.policy, target, name="eigh_householder_ql", inputs=inputs, outputs=outputs
    )


def reduce(
    plan: CrewPlan, target: team.Target, a: jax.Array, sizes: jax.Array | None, triangle: str | None
) -> Reduced:
    def body(member: Member, a: Buffer, pairs: Buffer, scales: Buffer, **more: Buffer) -> None:
        crew = SquareCrew(member, plan.layout, plan.batch, more.get("sizes"))
        scale = hermitian.read_scaled(crew, a, triangle)
        householder.tridiagonalise(crew)
        tridiagonal.save(crew, pairs)
        member.store(scales, crew.index, scale, crew.live & (crew.rank == 0))
        if "taus" in more:
            householder.save_reflections(crew, more["reflectors"], more["taus"])

    (batch, n, _), real = a.shape, team.part_type(a.dtype)
    outputs = {
        "pairs": jax.ShapeDtypeStruct((batch, n, 2), real),
        "scales": jax.ShapeDtypeStruct((batch,), real),
    }
    if plan.leaves == "reflectors":
        outputs["reflectors"] = jax.ShapeDtypeStruct((batch, *[reduced.pitch(n)] * 2), a.dtype)
        outputs["taus"] = jax.ShapeDtypeStruct((batch, n), a.dtype)
    inputs = reduced.present(a=a, sizes=sizes)
    return Reduced(
        *team.launch(
            body, plan.policy, target, name="eigh_householder", inputs=inputs, outputs=outputs
        )
    )


def values(
    plan: ValuePlan, target: team.Target, form: Reduced, sizes: jax.Array | None
) -> jax.Array:
    def body(
        member: Member, pairs: Buffer, scales: Buffer, w: Buffer, sizes: Buffer | None = None
    ) -> None:
        rank, part = team.divide(member.league_rank, plan.parts)
        member = dataclasses.replace(member, league_rank=rank)
        crew = SquareCrew(member, plan.layout, plan.batch, sizes)
        scale = member.load(scales, crew.index, crew.live)
        tridiagonal.restore(crew, pairs)
        if plan.method == "bisection":
            (values, ranks, found), converged = bisection.eigenvalues(crew, part, plan.parts), True
            crew.live &= found
        else:
            ql.diagonalise(crew)
            values, ranks, converged = results.sort(crew)
        results.write_values(crew, w, values * scale, ranks, converged & (scale > 0))

    inputs = reduced.present(pairs=form.pairs, scales=form.scales, sizes=sizes)
    outputs = {"w": jax.ShapeDtypeStruct((plan.batch, plan.order), plan.dtype)}
    return team.launch(
        body, plan.policy, target, name=f"eigh_{plan.method}", inputs=inputs, outputs=outputs
    )[0]
