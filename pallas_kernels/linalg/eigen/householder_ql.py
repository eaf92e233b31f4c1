"""Eigendecomposition of matrices past one thread's registers: several to a team, in scratch.

Each is scaled, reduced to tridiagonal form, and diagonalised by QL, whose rotations turn the
reduction's basis into the vectors. No sum's order depends on the batch, and no thread's arithmetic
on another matrix.

Values alone take two launches. The second holds only tridiagonal matrices, so far more at a time.
"""

import jax

from pallas_kernels import team
from pallas_kernels.linalg.eigen import bisection, hermitian, householder, ql, results, tridiagonal
from pallas_kernels.linalg.eigen.crew import SquareCrew
from pallas_kernels.linalg.eigen.plan import TeamPlan
from pallas_kernels.team import Buffer, Member


def eigh(
    plan: TeamPlan, target: team.Target, inputs: dict[str, jax.Array], triangle: str | None
) -> list[jax.Array]:
    """Values, then vectors if planned, of the inputs "a" and, if it is there, "sizes".

    Reads triangle "L" or "U", or with None the mean of both.
    """
    if plan.solver:
        return _solve_tridiagonal(plan, target, _reduce(plan, target, inputs, triangle))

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

    a = inputs["a"]
    outputs = {
        "w": jax.ShapeDtypeStruct(a.shape[:-1], team.part_type(a.dtype)),
        "v": jax.ShapeDtypeStruct(a.shape, a.dtype),
    }
    return team.launch(
        body, plan.policy, target, name="eigh_householder_ql", inputs=inputs, outputs=outputs
    )


def _reduce(
    plan: TeamPlan, target: team.Target, inputs: dict[str, jax.Array], triangle: str | None
) -> dict[str, jax.Array]:
    """The inputs, with "a" replaced by its scaled tridiagonal form and the scale."""

    def body(
        member: Member, a: Buffer, pairs: Buffer, scales: Buffer, sizes: Buffer | None = None
    ) -> None:
        crew = SquareCrew(member, plan.layout, plan.batch, sizes)
        scale = hermitian.read_scaled(crew, a, triangle)
        householder.tridiagonalise(crew)
        tridiagonal.save(crew, pairs)
        member.store(scales, crew.index, scale, crew.live & (crew.rank == 0))

    rest = dict(inputs)
    a = rest.pop("a")
    outputs = {
        "pairs": jax.ShapeDtypeStruct((*a.shape[:-1], 2), team.part_type(a.dtype)),
        "scales": jax.ShapeDtypeStruct(a.shape[:-2], team.part_type(a.dtype)),
    }
    reduced = team.launch(
        body, plan.policy, target, name="eigh_householder", inputs=inputs, outputs=outputs
    )
    return {**dict(zip(outputs, reduced, strict=True)), **rest}


def _solve_tridiagonal(
    plan: TeamPlan, target: team.Target, inputs: dict[str, jax.Array]
) -> list[jax.Array]:
    layout, policy = plan.solver_layout, plan.solver_policy

    def body(
        member: Member, pairs: Buffer, scales: Buffer, w: Buffer, sizes: Buffer | None = None
    ) -> None:
        crew = SquareCrew(member, layout, plan.batch, sizes)
        scale = member.load(scales, crew.index, crew.live)
        tridiagonal.restore(crew, pairs)
        if plan.solver == "bisection":
            (values, ranks), converged = bisection.eigenvalues(crew), True
        else:
            ql.diagonalise(crew)
            values, ranks, converged = results.sort(crew)
        results.write_values(crew, w, values * scale, ranks, converged & (scale > 0))

    outputs = {"w": jax.ShapeDtypeStruct(inputs["pairs"].shape[:-1], layout.dtype)}
    return team.launch(
        body, policy, target, name=f"eigh_{plan.solver}", inputs=inputs, outputs=outputs
    )
