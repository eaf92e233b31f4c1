"""One matrix to a thread: moves tiny matrices between a batch and a thread's registers."""

from collections.abc import Sequence

import numpy as np

from pallas_kernels import team
from pallas_kernels.team import Buffer, Member, Value

TEAM_SIZE = team.WARPGROUP_SIZE


def _pitch(entries: int) -> int:
    """Between matrices in shared memory. Odd, so that threads fall in different banks."""
    return entries | 1


def writing_scratch(entries: int, dtype: np.dtype) -> dict[str, team.Scratch]:
    """What a team needs to write matrices of up to so many entries."""
    return {"matrices": team.Scratch((TEAM_SIZE, _pitch(entries)), dtype)}


def policy(batch: int, scratch: dict[str, team.Scratch]) -> team.TeamPolicy:
    return team.TeamPolicy(team.ceil_div(batch, TEAM_SIZE), TEAM_SIZE, scratch=scratch)


class Thread:
    """A thread's place in a batch, none of whose matrices has more than `most_entries`."""

    def __init__(self, member: Member, batch: int, most_entries: int):
        self.member, self._batch = member, batch
        index_type = team.index_type(batch * most_entries)
        self._first = member.league_rank.astype(index_type) * member.team_size
        self.index = self._first + member.team_rank
        self.live = self.index < batch

    def read(self, batch: Buffer, entries: int) -> list[Value]:
        """Row by row, and zero past the end of the batch."""
        start, width = self.index * entries, team.access_width(entries, batch.dtype.itemsize)
        matrix = self.member.load(batch, start, self.live, offsets=range(entries), width=width)
        return self.member.unstack(matrix)

    def write_columns(
        self, batch: Buffer, rows: int, columns: list[Value], places: Sequence[Value]
    ) -> None:
        """Through shared memory, which puts the columns in order and coalesces the stores.

        The whole team must reach it, and between two writes there must be a barrier.
        """
        member, entries = self.member, rows * len(columns)
        matrices, pitch = member.scratch["matrices"], _pitch(entries)
        down = range(0, entries, len(columns))
        for column, place in zip(columns, places, strict=True):
            member.store(matrices, member.team_rank * pitch + place, column, offsets=down)
        member.barrier()
        flat = member.team_rank + member.team_size * member.arange(entries, np.dtype(np.int32))
        values = member.load(
            matrices, 0, offsets=flat + team.divide(flat, entries)[0] * (pitch - entries)
        )
        inside = flat < (self._batch - self._first) * entries
        member.store(batch, self._first * entries, values, inside, offsets=flat)
