"""The crews' kernels for QR in LAPACK's packed form: R with the tails under it, and the taus."""

from typing import Any

import jax

from pallas_kernels import team
from pallas_kernels.linalg import qr
from pallas_kernels.linalg.panels import householder, moving
from pallas_kernels.linalg.panels.crew import Crew
from pallas_kernels.linalg.panels.jobs import Jobs
from pallas_kernels.linalg.panels.moving import Entries
from pallas_kernels.linalg.panels.plan import Plan
from pallas_kernels.team import Buffer, Member, Value


def result_types(a: Any) -> list[jax.ShapeDtypeStruct]:
    shapes = a.shape, (*a.shape[:-2], min(a.shape[-2:]))
    return [jax.ShapeDtypeStruct(shape, a.dtype) for shape in shapes]


def plan(device: team.Device, a: Any, *_: Any) -> Plan:
    return qr.plan(device, a, mode="reduced")


def factorise(plan: Plan, target: team.Target, a: jax.Array) -> list[jax.Array]:
    jobs = Jobs.each_of(a.shape[:-2])
    outputs = dict(zip(("packed", "column"), result_types(a), strict=True))

    def body(member: Member, given: Buffer, packed: Buffer, column: Buffer) -> None:
        crew = Crew(member, plan)
        matrix, taus = crew["matrix"], crew["taus"]
        scale = moving.read_scaled(crew, jobs.matrix(crew, given, a.shape), matrix)
        householder.triangularise(crew, matrix, taus, crew["heads"], householder.form_as_lapack)

        def entries(at: Entries) -> Value:
            x = moving.nan_unless(scale > 0, moving.stored(matrix, at))
            return team.select(at.rows <= at.columns, x * scale, x)

        moving.write(crew, jobs.matrix(crew, packed, a.shape), entries)
        window = jobs.matrix(crew, column, (*outputs["column"].shape, 1))
        moving.write(crew, window, lambda at: moving.nan_unless(scale > 0, moving.stored(taus, at)))

    return team.launch(
        body, plan.policy, target, name="panel_packed_qr", inputs={"given": a}, outputs=outputs
    )


def multiply_out(plan: Plan, target: team.Target, a: jax.Array, taus: jax.Array) -> list[jax.Array]:
    """The leading columns of the reflections' product, given a column of their taus."""
    jobs, count = Jobs.each_of(a.shape[:-2]), taus.shape[-2]

    def body(member: Member, packed: Buffer, column: Buffer, q: Buffer) -> None:
        crew = Crew(member, plan)
        matrix, window = crew["matrix"], jobs.matrix(crew, packed, a.shape)
        moving.read(crew, window, matrix, lambda x, at: team.select(at.columns < count, x, 0))
        moving.read(crew, jobs.matrix(crew, column, taus.shape), crew["taus"])
        householder.multiply_out(crew, matrix, crew["taus"], a.shape[-1])
        moving.write(crew, jobs.matrix(crew, q, a.shape), lambda at: moving.stored(matrix, at))

    inputs, outputs = {"packed": a, "column": taus}, {"q": jax.ShapeDtypeStruct(a.shape, a.dtype)}
    return team.launch(
        body, plan.policy, target, name="panel_reflections", inputs=inputs, outputs=outputs
    )
