"""The crews' kernel for QR. It writes R out, and then forms Q in the same place."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.linalg.panels import householder, moving
from pallas_kernels.linalg.panels.crew import Crew
from pallas_kernels.linalg.panels.jobs import Jobs
from pallas_kernels.linalg.panels.moving import Entries
from pallas_kernels.linalg.panels.plan import Array, Plan, crew_size, padded, panel_width, seat
from pallas_kernels.team import Buffer, Member, Value


def plan(device: team.Device, a: Any, *, mode: str) -> Plan:
    m, n = (padded(size, a.dtype) for size in a.shape[-2:])
    columns, side = max(m, n) if mode == "complete" else n, panel_width(a.dtype)
    arrays = {
        "matrix": Array(m, columns, a.dtype),
        "taus": Array(min(m, n), 1, a.dtype, is_packed=True),
        "signs": Array(min(m, n), 1, team.part_type(a.dtype), is_packed=True),
        "heads": Array(side, side, a.dtype),
        **householder.arrays(m, a.dtype),
    }
    size = crew_size(m, columns, a.dtype)
    return seat(device, Plan("panel_householder", math.prod(a.shape[:-2]), a.dtype, arrays, size))


def launch(
    plan: Plan, target: team.Target, a: jax.Array, *, mode: str, as_lapack: bool = False
) -> list[jax.Array]:
    """Q and R, or in mode "r" only R. Its diagonal is not negative, or else has LAPACK's signs."""
    form = householder.form_as_lapack if as_lapack else householder.form
    *batch, m, n = a.shape
    jobs, inner = Jobs.each_of(batch), m if mode == "complete" else min(m, n)
    shapes = {"q": (*batch, m, inner)} if mode != "r" else {}
    shapes["r"] = *batch, inner, n

    def body(member: Member, given: Buffer, r: Buffer, q: Buffer | None = None) -> None:
        crew = Crew(member, plan)
        matrix, signs = crew["matrix"], crew["signs"]
        own = matrix.from_column(0, padded(n, a.dtype))
        scale = moving.read_scaled(crew, jobs.matrix(crew, given, a.shape), own)
        householder.triangularise(crew, own, crew["taus"], crew["heads"], form)

        def keep_sign(k: Value) -> None:
            is_negative = team.real_part(matrix.get(k, k)) < 0
            signs.set(k, 0, moving.signs(crew, is_negative))

        def turned(at: Entries, k: Value) -> Value:
            """Row k of R and column k of Q change sign together."""
            if as_lapack:
                return moving.stored(matrix, at)
            sign = signs.get(k, 0, at.exist & (k < signs.rows))
            return moving.stored(matrix, at) * jnp.where(sign == 0, 1, sign)

        def upper_triangle(at: Entries) -> Value:
            return team.select(at.rows <= at.columns, turned(at, at.rows) * scale, 0)

        if not as_lapack:
            crew.each_own(0, signs.rows, keep_sign)
            crew.barrier()
        moving.write(crew, jobs.matrix(crew, r, shapes["r"]), upper_triangle)
        if q is not None:
            crew.barrier()
            householder.multiply_out(crew, matrix, crew["taus"], inner)
            window = jobs.matrix(crew, q, shapes["q"])
            moving.write(
                crew, window, lambda at: moving.nan_unless(scale > 0, turned(at, at.columns))
            )

    outputs = {name: jax.ShapeDtypeStruct(shape, a.dtype) for name, shape in shapes.items()}
    return team.launch(
        body, plan.policy, target, name="panel_householder_qr", inputs={"given": a}, outputs=outputs
    )
