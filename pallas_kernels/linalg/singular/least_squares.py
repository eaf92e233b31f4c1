"""The crews' kernel for `lstsq`. It takes each kept left vector out of a right side in turn."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg import scaling
from pallas_kernels.linalg.panels import moving, passes
from pallas_kernels.linalg.panels.crew import Crew
from pallas_kernels.linalg.panels.jobs import Jobs, Window
from pallas_kernels.linalg.panels.passes import Column
from pallas_kernels.linalg.panels.plan import INDEX, Array, Plan, padded
from pallas_kernels.linalg.panels.substitution import Divisor
from pallas_kernels.linalg.singular import decomposition
from pallas_kernels.linalg.singular.decomposition import SIGNS, VALUES, Decomposition, stored_values
from pallas_kernels.team import Buffer, Member, Value

MOST_SIDES_BYTES = 64 * team.KIB  # Of a job's right sides and solutions.
MOST_SIDES = 128


def _jobs(a: Any, b: Any, rcond: Any) -> Jobs:
    own = jnp.broadcast_shapes(a.shape[:-2], rcond.shape[:-2])
    room = MOST_SIDES_BYTES // (sum(a.shape[-2:]) * a.dtype.itemsize)
    most_sides = max(min(room, MOST_SIDES, 4 * max(min(a.shape[-2:]), 8)), 1)
    return Jobs(jnp.broadcast_shapes(own, b.shape[:-2]), own, b.shape[-1], most_sides)


def plan(device: team.Device, a: Any, b: Any, rcond: Any) -> Plan:
    jobs = _jobs(a, b, rcond)
    sides, solutions = (Array(padded(n, a.dtype), jobs.block_sides, a.dtype) for n in a.shape[-2:])
    return decomposition.plan(device, a, jobs.count, {"sides": sides, "solutions": solutions})


def _solve(found: Decomposition, residuals: Window) -> None:
    """A value that is not kept must have a sign of zero."""
    crew, member, side = found.crew, found.crew.member, found.crew.panel
    sides, solutions, stored = crew["sides"], crew["solutions"], stored_values(crew)

    def solve(column: Column) -> None:
        def step(k: Value, _: None) -> None:
            u, v = (vectors.from_column(k, side) for vectors in (found.u, found.v))
            signs, values = stored.load(k, SIGNS, side), stored.load(k, VALUES, side)
            along = team.select(signs != 0, passes.products(crew, u, sides, column, 0, u.rows), 0)
            passes.update(crew, u, -along, sides, column, 0, u.rows)
            divisor = Divisor.of(member, jnp.where(signs != 0, values * signs, 1))
            exponent = scaling.exponent_of(divisor.power) - scaling.exponent_of(found.scale)
            first, second = scaling.powers_of_two(exponent, crew.dtype)
            factors = along * divisor.near_one * first * second
            passes.update(crew, v, factors, solutions, column, 0, v.rows)

        crew.each_step(stored.rows, side, step, None)
        rest = sides.from_column(column.index, 1)
        square = member.fold(
            team.real_part(passes.products(crew, rest, sides, column, 0, rest.rows))
        )
        place = residuals.start + residuals.column_start(column.index)
        wanted = crew.live & (column.lane == 0) & (column.index < residuals.columns_left)
        member.store(residuals.buffer, place, moving.nan_unless(found.good, square), wanted)

    moving.fill(crew, solutions, lambda at: member.zeros(len(at.rows), crew.dtype))
    lanes = passes.lanes_for(crew, max(sides.rows, solutions.rows), sides.columns)
    passes.each_column(crew, 0, sides.columns, lanes, solve)
    crew.barrier()


def launch(
    plan: Plan, target: team.Target, a: jax.Array, b: jax.Array, rcond: jax.Array
) -> list[jax.Array]:
    """The solutions, their residuals' squares, the rank and the singular values."""
    jobs, real = _jobs(a, b, rcond), team.part_type(a.dtype)
    outputs = {
        "x": jax.ShapeDtypeStruct((*jobs.batch, a.shape[-1], jobs.sides), a.dtype),
        "residuals": jax.ShapeDtypeStruct((*jobs.batch, 1, jobs.sides), real),
        "rank": jax.ShapeDtypeStruct(jobs.own, np.int32),
        "s": jax.ShapeDtypeStruct((*jobs.own, min(a.shape[-2:])), real),
    }

    def body(
        member: Member, given: Buffer, right: Buffer, tolerances: Buffer, **out: Buffer
    ) -> None:
        crew = Crew(member, plan)
        found, stored = decomposition.decompose(crew, jobs, given, a.shape), stored_values(crew)
        least = found.largest * member.load(tolerances, jobs.start(crew, tolerances, rcond.shape))
        rows, kept = crew.own_rows(stored.rows), (found.values > 0) & (found.values >= least)
        stored.set(rows, SIGNS, jnp.where(kept, found.signs, 0), rows < stored.rows)
        moving.read(crew, jobs.right_sides(crew, right, b.shape), crew["sides"])
        x, residuals = (
            jobs.right_sides(crew, out[key], outputs[key].shape) for key in ("x", "residuals")
        )
        _solve(found, residuals)
        solutions = crew["solutions"]
        moving.write(
            crew, x, lambda at: moving.nan_unless(found.good, moving.stored(solutions, at))
        )

        rank = jnp.where(found.good, crew.join(member.fold(kept.astype(INDEX))), 0)
        crew.live &= jobs.first_side(crew) == 0  # One of a matrix's jobs writes the rest.
        member.store(
            out["rank"], jobs.start(crew, out["rank"], jobs.own), rank, crew.live & crew.leads
        )
        found.write_values(out["s"], jobs.start(crew, out["s"], outputs["s"].shape))

    inputs = {"given": a, "right": b, "tolerances": rcond}
    x, residuals, rank, s = team.launch(
        body, plan.policy, target, name="lstsq_bidiagonal_qr", inputs=inputs, outputs=outputs
    )
    s = jnp.broadcast_to(s, (*jobs.batch, s.shape[-1]))
    return [x, residuals[..., 0, :], jnp.broadcast_to(rank, jobs.batch), s]
