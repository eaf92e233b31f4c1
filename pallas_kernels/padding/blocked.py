"""Zeroes the padding of one axis of a blocked array, in place.

The plan lists the vectors of an inner block that need a visit, and threads take that list in every
block that holds padding. A vector that is all padding is one store. On the dense route the others
are loaded, masked and stored whole, so that no sector is written in part.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.padding.blocked_plan import Launch
from pallas_kernels.team import Buffer, Member, Value


def zero(launch: Launch, target: team.Target, x: jax.Array) -> jax.Array:
    """`x` holds no float of under 32 bits: pass its bits, which no conversion can change."""
    width, count = launch.width, math.prod(launch.visits)
    index_type = team.index_type(x.size)
    whole_vector = {"offsets": range(width), "width": width}
    bits = [1 << element for element in range(width)]
    in_registers = x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.int32)

    def body(member: Member, starts: Buffer, keeps: Buffer, x: Buffer) -> None:
        def prepare(visit: Value) -> tuple[Value, Value, Value]:
            """A visit's index in x, the vector to store there, and whether there is one."""
            outer, period, vector = team.unravel(jnp.minimum(visit, count - 1), launch.visits)
            period += (outer * launch.extent + launch.extent - 1) * launch.periods
            index = period * launch.period + member.load(starts, vector)
            value = team.constant(0, in_registers)
            if not launch.padding.all():
                keep = member.load(keeps, vector)
                reads = (keep != 0) & (visit < count)
                value = member.load_as(in_registers, x, index, reads, **whole_vector)
                kept = (keep & member.constants(bits, np.dtype(np.int32))) != 0
                value = team.select(kept, value, 0)
            return index, value, visit < count

        first = member.league_rank.astype(index_type) * (launch.steps * member.team_size)
        visits = [
            first + step * member.team_size + member.team_rank for step in range(launch.steps)
        ]
        # All the loads come first, so that they overlap.
        for index, value, wanted in list(map(prepare, visits)):
            member.store_converted(x, index, value, wanted, **whole_vector)

    tables = {
        "starts": jnp.asarray(launch.starts, index_type),
        "keeps": jnp.asarray(~launch.padding @ np.array(bits), np.int32),
    }
    name = f"zero_pad_{launch.route}"
    return team.launch(body, launch.policy, target, name=name, inputs=tables, updated={"x": x})[0]
