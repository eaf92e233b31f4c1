"""Adds the partial sums of threads that split a convolution's taps.

XLA's own reduction would do, but its tuner may pick another order of sums in another process.
"""

import jax
import numpy as np

from pallas_kernels import team
from pallas_kernels.team import Buffer, Member, Value

LOADS_IN_FLIGHT = 8


def add_up(parts: jax.Array, dtype: np.dtype, target: team.Target) -> jax.Array:
    """The sum of the rows of `parts`. A team has some columns, and `lanes` threads on each."""
    rows, size = parts.shape
    if rows == 1:
        return parts[0].astype(dtype)
    lanes = min(1 << (team.ceil_div(rows, LOADS_IN_FLIGHT) - 1).bit_length(), 64)
    # A warp's loads are whole lines only with 32 columns, and few columns need more teams.
    many = size >= 64 * target.device.sm_count
    team_size = min(max((32 if many else 8) * lanes, 256), target.device.max_team_size)
    columns, index_type = team_size // lanes, team.index_type(parts.size + team_size * size)
    turn = range(0, LOADS_IN_FLIGHT * lanes, lanes)

    def body(member: Member, parts: Buffer, out: Buffer) -> None:
        lane, place = team.divide(member.team_rank, columns)
        column = member.league_rank.astype(index_type) * columns + place

        def add_rows(row: Value, sums: Value) -> Value:
            mask = (row + member.constants(turn, index_type) < rows) & (column < size)
            offsets = [step * size for step in turn]
            return sums + member.load(parts, row * size + column, mask, offsets=offsets)

        sums = member.zeros(len(turn), parts.dtype)
        sums = member.loop(lane.astype(index_type), rows, turn.stop, add_rows, sums)
        totals = member.scratch["totals"]
        member.store(totals, member.team_rank, member.fold(sums))
        member.barrier()
        writes = (lane == 0) & (column < size)
        sums = member.load(totals, place, writes, offsets=range(0, team_size, columns))
        member.store(out, column, team.convert(member.fold(sums), dtype), writes)

    scratch = {"totals": team.Scratch((team_size,), parts.dtype)}
    return team.launch(
        body,
        team.TeamPolicy(team.ceil_div(size, columns), team_size, scratch=scratch),
        target,
        name="conv_add_up",
        inputs={"parts": parts},
        outputs={"out": jax.ShapeDtypeStruct((size,), dtype)},
    )[0]
