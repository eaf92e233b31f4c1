"""Adds the partial sums of threads that split a filter's or a layer's taps.

XLA's own reduction would do, but its tuner may pick another order of sums in another process.
"""

from collections.abc import Sequence

import jax

from pallas_kernels import team
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.team import Buffer, Member, Value

LOADS_IN_FLIGHT = 8


def add_up(parts: jax.Array, epilogue: Epilogue, target: team.Target) -> jax.Array:
    """The one result, from what a kernel with this epilogue stored: a row for each split."""
    return all_results([parts], epilogue, target)[0]


def all_results(
    stored: Sequence[jax.Array], epilogue: Epilogue, target: team.Target
) -> list[jax.Array]:
    """The same, for an epilogue whose activation may give several.

    A team has some columns, and several threads share the rows of each.
    """
    rows, size = (parts := stored[0]).shape
    if rows == 1:  # They are finished, though perhaps stored in a wider type.
        return [each[0].astype(epilogue.result_type) for each in stored]
    sharers = min(1 << (team.ceil_div(rows, LOADS_IN_FLIGHT) - 1).bit_length(), 64)
    # A warp's loads are whole lines only with 32 columns, and few columns need more teams.
    many = size >= 64 * target.device.sm_count
    team_size = min(max((32 if many else 8) * sharers, 256), target.device.max_team_size)
    columns, index_type = team_size // sharers, team.index_type(parts.size + team_size * size)
    turn = range(0, LOADS_IN_FLIGHT * sharers, sharers)

    def body(member: Member, parts: Buffer, **results: Buffer) -> None:
        first_row, place = team.divide(member.team_rank, columns)
        column = member.league_rank.astype(index_type) * columns + place

        def add_rows(row: Value, sums: Value) -> Value:
            mask = (row + member.constants(turn, index_type) < rows) & (column < size)
            offsets = [step * size for step in turn]
            return sums + member.load(parts, row * size + column, mask, offsets=offsets)

        sums = member.zeros(len(turn), parts.dtype)
        sums = member.loop(first_row.astype(index_type), rows, turn.stop, add_rows, sums)
        totals = member.scratch["totals"]
        member.store(totals, member.team_rank, member.fold(sums))
        member.barrier()
        writes = (first_row == 0) & (column < size)
        sums = member.load(totals, place, writes, offsets=range(0, team_size, columns))
        values = epilogue.results(member, member.fold(sums))
        for out, value in zip(results.values(), values, strict=True):
            member.store(out, column, team.convert(value, out.dtype), writes)

    result = jax.ShapeDtypeStruct((size,), epilogue.result_type)
    scratch = {"totals": team.Scratch((team_size,), parts.dtype)}
    return team.launch(
        body,
        team.TeamPolicy(team.ceil_div(size, columns), team_size, scratch=scratch),
        target,
        name="conv_add_up",
        inputs={"parts": parts},
        outputs=dict.fromkeys(epilogue.result_names, result),
    )
