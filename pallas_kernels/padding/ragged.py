"""Fills each row of a ragged batch past its length, in place, and never reads the array.

Threads take aligned 16-byte vectors of the flat array. A vector that is all padding is one store,
one with none is skipped, and the few that straddle an edge go element by element.
"""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.padding.ragged_plan import STEPS, Plan
from pallas_kernels.team import Buffer, Member, Value


def mask(
    plan: Plan, target: team.Target, x: jax.Array, lengths: jax.Array, fill: jax.Array
) -> jax.Array:
    """`lengths` and `fill` each have a prefix of x's shape."""
    row_size, width = plan.positions * plan.depth, plan.width
    index_type = team.index_type(x.size)

    def body(member: Member, lengths: Buffer, fill: Buffer, x: Buffer) -> None:
        def look_up(index: Value) -> tuple[Value, Value, Value]:
            """The element's place in its row, where that row's padding starts, and its fill."""
            row, place = team.divide(jnp.minimum(index, x.size - 1), row_size)
            length, value = (
                member.load(buffer, team.divide(row, plan.rows // buffer.size)[0])
                for buffer in (lengths, fill)
            )
            length = length.astype(np.promote_types(length.dtype, index_type))
            length = jnp.minimum(jnp.maximum(length, 0), plan.positions).astype(index_type)
            return place, length * plan.depth, value

        def fill_element(index: Value, _: None) -> None:
            place, padding_start, value = look_up(index)
            member.store(x, index, value, place >= padding_start)

        team_start = member.league_rank.astype(index_type) * (STEPS * member.team_size)
        starts = [
            (team_start + step * member.team_size + member.team_rank) * width
            for step in range(STEPS)
        ]
        # All the look-ups come first, so that their loads overlap.
        vectors = [(start, *look_up(start)) for start in starts]
        for start, place, padding_start, value in vectors:
            all_padding = (place >= padding_start) & (place + width <= row_size) & (start < x.size)
            member.store(x, start, value, all_padding, offsets=range(width), width=width)
            straddles = ~all_padding & (place + width > padding_start)
            end = jnp.where(straddles, jnp.minimum(start + width, x.size), start)
            member.loop(start, end, 1, fill_element, None)

    inputs = {"lengths": lengths, "fill": fill}
    return team.launch(
        body, plan.policy, target, name="mask_ragged", inputs=inputs, updated={"x": x}
    )[0]
