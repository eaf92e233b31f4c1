"""Zeroes the padding of one axis of a blocked array, in place.

The plan lists the vectors of an inner block that need a visit, and threads take that list in every
block that holds padding. Most are plain stores of zeros. On the dense route, those in a sector that
also holds data are masked and stored whole, so that no sector is written in part.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.padding.blocked_plan import Launch
from pallas_kernels.team import Buffer, Member, Value

MASKED = 1 << team.ACCESS_BYTES  # Beside a bit for each element that a vector keeps.


def zero(launch: Launch, target: team.Target, x: jax.Array) -> jax.Array:
    """`x` holds no float of under 32 bits: pass its bits, which no conversion can change."""
    width, count = launch.width, math.prod(launch.visits)
    index_type = team.index_type(x.size)
    whole_vector: dict[str, Any] = {"offsets": range(width), "width": width}
    bits = [1 << element for element in range(width)]
    in_registers = x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.int32)

    def body(member: Member, starts: Buffer, flags: Buffer, x: Buffer) -> None:
        def locate(step: int) -> tuple[Value, Value, Value]:
            """A visit's index in x, its flags, and whether there is such a visit."""
            turn = member.league_rank.astype(index_type) * launch.steps + step
            visit = turn * member.team_size + member.team_rank
            outer, period, vector = team.unravel(jnp.minimum(visit, count - 1), launch.visits)
            period += (outer * launch.extent + launch.extent - 1) * launch.periods
            index = period * launch.period + member.load(starts, vector)
            return index, member.load(flags, vector) if launch.masked.any() else 0, visit < count

        visits = list(map(locate, range(launch.steps)))
        # Zeros go first. A load brings in the next sector too, unless the cache already has it.
        for index, flag, wanted in visits if not launch.masked.all() else []:
            zeros = team.constant(0, in_registers)
            member.store_converted(x, index, zeros, wanted & (flag == 0), **whole_vector)
        if not launch.masked.any():
            return
        # All the loads come before their stores, so that they overlap.
        loaded = [
            member.load_as(in_registers, x, index, wanted & (flag > MASKED), **whole_vector)
            for index, flag, wanted in visits
        ]
        for (index, flag, wanted), values in zip(visits, loaded, strict=True):
            kept = team.select((flag & member.constants(bits, np.dtype(np.int32))) != 0, values, 0)
            member.store_converted(x, index, kept, wanted & (flag != 0), **whole_vector)

    tables = {
        "starts": jnp.asarray(launch.starts, index_type),
        "flags": jnp.asarray(~launch.padding @ np.array(bits) + MASKED * launch.masked, np.int32),
    }
    name = f"zero_pad_{launch.route}"
    return team.launch(body, launch.policy, target, name=name, inputs=tables, updated={"x": x})[0]
