"""The crews' kernel for Cholesky's factorisation."""

import math
from typing import Any

import jax
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.panels import cholesky, moving
from pallas_kernels.linalg.panels.crew import Crew
from pallas_kernels.linalg.panels.jobs import Jobs
from pallas_kernels.linalg.panels.moving import Entries
from pallas_kernels.linalg.panels.plan import Array, Plan, crew_size, padded, seat
from pallas_kernels.team import Buffer, Member, Value


def plan(device: team.Device, a: Any, **_: Any) -> Plan:
    n, jobs = padded(a.shape[-1], a.dtype), math.prod(a.shape[:-2])
    arrays = {"matrix": Array(n, n, a.dtype)}
    return seat(device, Plan("panel_cholesky", jobs, a.dtype, arrays, crew_size(n, n, a.dtype)))


def launch(
    plan: Plan,
    target: team.Target,
    a: jax.Array,
    *,
    triangle: str | None,
    upper: bool,
    as_lapack: bool = False,
) -> list[jax.Array]:
    """`as_lapack` gives an infinite entry on the diagonal its root, and not the matrix NaN."""
    jobs = Jobs.each_of(a.shape[:-2])

    def body(member: Member, given: Buffer, factor: Buffer) -> None:
        crew = Crew(member, plan)
        matrix = crew["matrix"]
        good = moving.read_hermitian(crew, jobs.matrix(crew, given, a.shape), matrix, triangle)
        is_definite = cholesky.factorise(crew, matrix, takes_infinity=as_lapack)
        good = is_definite if as_lapack else good & is_definite

        def entries(at: Entries) -> Value:
            u = team.real_where(at.on_diagonal, moving.stored(matrix, at))
            if as_lapack:
                is_number = team.real_part(u) == team.real_part(u)
                u = team.select(is_number, u, team.constant(np.inf, crew.dtype))
            u = moving.nan_unless(good, u if upper else team.conjugate(u))
            return team.select(at.rows <= at.columns, u, 0)

        moving.write(crew, jobs.matrix(crew, factor, a.shape, transposed=not upper), entries)

    outputs = {"factor": jax.ShapeDtypeStruct(a.shape, a.dtype)}
    return team.launch(
        body, plan.policy, target, name=plan.kernel, inputs={"given": a}, outputs=outputs
    )
