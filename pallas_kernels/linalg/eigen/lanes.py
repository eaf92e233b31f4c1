"""Moves tiny matrices between a batch and the registers of one thread each."""

from collections.abc import Sequence

import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen.plan import LanePlan
from pallas_kernels.team import Buffer, Member, Value


class Lane:
    def __init__(self, member: Member, plan: LanePlan):
        self.member, self.plan, self._entries = member, plan, plan.order**2
        index_type = team.index_type(plan.batch * self._entries)
        self._first = member.league_rank.astype(index_type) * member.team_size
        self.index = self._first + member.team_rank
        self.live = self.index < plan.batch

    def read(self, batch: Buffer, count: int) -> Value:
        """The thread's `count` entries, as a vector."""
        width = team.access_width(count, batch.dtype.itemsize)
        start = self.index * count
        return self.member.load(batch, start, self.live, offsets=range(count), width=width)

    def write_columns(self, batch: Buffer, columns: list[Value], places: Sequence[Value]) -> None:
        """Through shared memory, which puts the columns in order and coalesces the stores."""
        member, pitch, entries = self.member, self.plan.pitch, self._entries
        matrices, down = member.scratch["matrices"], range(0, entries, self.plan.order)
        for column, place in zip(columns, places, strict=True):
            member.store(matrices, member.team_rank * pitch + place, column, offsets=down)
        member.barrier()
        flat = member.team_rank + member.team_size * member.arange(entries, np.dtype(np.int32))
        values = member.load(
            matrices, 0, offsets=flat + team.divide(flat, entries)[0] * (pitch - entries)
        )
        inside = flat < (self.plan.batch - self._first) * entries
        member.store(batch, self._first * entries, values, inside, offsets=flat)
