"""The crews' kernel for `svd`. It gives the vectors their phases, and writes them in order."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import team
from pallas_kernels.linalg.panels import moving, phases
from pallas_kernels.linalg.panels.crew import Crew, Matrix
from pallas_kernels.linalg.panels.jobs import Jobs
from pallas_kernels.linalg.panels.moving import Entries
from pallas_kernels.linalg.panels.plan import Plan
from pallas_kernels.linalg.singular import decomposition
from pallas_kernels.linalg.singular.decomposition import SIGNS, Decomposition, stored_values
from pallas_kernels.team import Buffer, Member, Value


def plan(device: team.Device, a: Any, *, full_matrices: bool, vectors: bool, **_: Any) -> Plan:
    return decomposition.plan(device, a, math.prod(a.shape[:-2]), {}, vectors, full_matrices)


def _turn_pairs(found: Decomposition, right_vectors: int) -> None:
    """Makes each right vector's largest entry real and positive. Of rotations, the last may not."""
    crew, member, n = found.crew, found.crew.member, found.count

    def turn(j: Value, flips: Value) -> Value:
        phase = phases.turn(crew, found.v, j)
        sign = stored_values(crew).get(j, SIGNS, j < n)
        member.when(j < n, lambda _: phases.multiply(crew, found.u, j, phase * sign), None)
        return flips ^ (team.real_part(phase) < 0)

    flips = member.loop(crew.rank, right_vectors, crew.size, turn, jnp.bool_(False))
    crew.barrier()
    if found.right_is_improper is not None:
        is_improper = found.right_is_improper ^ decomposition.is_odd(crew, member.stack([flips]))

        def flip_last(_: None) -> None:
            for side in found.u, found.v:
                phases.multiply(crew, side, crew["order"].get(n - 1), -1)

        member.when(is_improper & crew.leads, flip_last, None)
        crew.barrier()


def _in_order(found: Decomposition, vectors: Matrix, at: Entries) -> Value:
    has_value = at.columns < found.count
    columns = jnp.where(has_value, found.crew["order"].get(at.columns, 0, has_value), at.columns)
    return moving.nan_unless(found.good, moving.stored(vectors, at._replace(columns=columns)))


def launch(
    plan: Plan,
    target: team.Target,
    a: jax.Array,
    *,
    full_matrices: bool,
    vectors: bool,
    proper: bool,
    **_: Any,
) -> list[jax.Array]:
    """The values, and then U and Vᴴ if they are wanted."""
    *batch, m, n = a.shape
    jobs, (left, right) = Jobs.each_of(batch), (m, n) if full_matrices else (min(m, n),) * 2
    outputs = {"s": jax.ShapeDtypeStruct((*batch, min(m, n)), team.part_type(a.dtype))}
    if vectors:
        outputs["u"] = jax.ShapeDtypeStruct((*batch, m, left), a.dtype)
        outputs["vh"] = jax.ShapeDtypeStruct((*batch, right, n), a.dtype)

    def body(member: Member, given: Buffer, s: Buffer, **factors: Buffer) -> None:
        crew = Crew(member, plan)
        found = decomposition.decompose(crew, jobs, given, a.shape, proper)
        found.write_values(s, jobs.start(crew, s, outputs["s"].shape))
        if vectors:
            _turn_pairs(found, right)
            window = jobs.matrix(crew, factors["u"], outputs["u"].shape)
            moving.write(crew, window, lambda at: _in_order(found, found.u, at))
            window = jobs.matrix(crew, factors["vh"], outputs["vh"].shape, transposed=True)
            moving.write(crew, window, lambda at: team.conjugate(_in_order(found, found.v, at)))

    return team.launch(
        body, plan.policy, target, name="svd_bidiagonal_qr", inputs={"given": a}, outputs=outputs
    )
