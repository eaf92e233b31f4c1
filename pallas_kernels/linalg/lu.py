"""The crews' kernel for LU factors, with LAPACK's pivots."""

import math
from typing import Any

import jax

from pallas_kernels import team
from pallas_kernels.linalg.panels import lu, moving
from pallas_kernels.linalg.panels.crew import Crew
from pallas_kernels.linalg.panels.jobs import Jobs
from pallas_kernels.linalg.panels.plan import INDEX, Array, Plan, crew_size, padded, seat
from pallas_kernels.team import Buffer, Member, Value


def result_types(a: Any) -> list[jax.ShapeDtypeStruct]:
    """Of L and U in one matrix, the pivots, and the permutation p with a[p] = L @ U."""
    *batch, m, n = a.shape
    indices = (jax.ShapeDtypeStruct((*batch, size), INDEX) for size in (min(m, n), m))
    return [jax.ShapeDtypeStruct(a.shape, a.dtype), *indices]


def plan(device: team.Device, a: Any) -> Plan:
    m, n = (padded(size, a.dtype) for size in a.shape[-2:])
    arrays = {"matrix": Array(m, n, a.dtype), **lu.arrays(a.dtype)}
    jobs = math.prod(a.shape[:-2])
    return seat(device, Plan("panel_lu", jobs, a.dtype, arrays, crew_size(m, n, a.dtype)))


def launch(plan: Plan, target: team.Target, a: jax.Array) -> list[jax.Array]:
    *batch, m, n = a.shape
    jobs = Jobs.each_of(batch)
    outputs = dict(zip(("factors", "pivots", "origins"), result_types(a), strict=True))

    def body(
        member: Member, given: Buffer, factors: Buffer, pivots: Buffer, origins: Buffer
    ) -> None:
        crew = Crew(member, plan)
        matrix, first_pivot = crew["matrix"], jobs.start(crew, pivots, outputs["pivots"].shape)

        def record(k: Value, pivot: Value) -> None:
            mask = crew.live & crew.leads & (k < min(m, n))
            member.store(pivots, first_pivot + k.astype(first_pivot.dtype), pivot, mask)

        moving.read(crew, jobs.matrix(crew, given, a.shape), matrix)
        places, rows = lu.factorise(crew, matrix, record), crew.own_rows(matrix.rows)
        first_origin = jobs.start(crew, origins, outputs["origins"].shape)
        member.store(origins, first_origin, rows, crew.live & (rows < m), offsets=places)
        window = jobs.matrix(crew, factors, a.shape)
        moving.write(crew, window, lambda at: moving.stored(matrix, at))

    return team.launch(
        body, plan.policy, target, name="panel_lu_factors", inputs={"given": a}, outputs=outputs
    )
