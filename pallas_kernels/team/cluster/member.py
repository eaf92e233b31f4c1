"""What a body can do in a cluster, which is some teams with consecutive league ranks.

They exchange values in turns, numbered from zero. A team counts the bytes that reach it in a turn,
so it waits only for those, and no barrier spans the cluster.

A team has a mailbox for the even turns and one for the odd. So nothing may be sent to it until it
has received the turn before last. That holds if each team that is sent anything also sends.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_kernels.team.indexing import ACCESS_BYTES, divide
from pallas_kernels.team.member import Buffer, Member
from pallas_kernels.team.policy import WARPGROUP_SIZE, TeamPolicy, lane_count
from pallas_kernels.team.scratch import Scratch
from pallas_kernels.team.values import Value, length_of, real_part

CLUSTER_SCRATCH = {"mailboxes": Scratch((2,), np.int64)}  # Its policy must have this.


@dataclasses.dataclass(kw_only=True)
class ClusterMember(Member):
    """A cluster of one works on every GPU, with plain stores and barriers."""

    cluster_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cluster_number, self.cluster_rank = divide(self.league_rank, self.cluster_size)

    def send(
        self, turn: Value, rank: Value, buffer: Buffer, index: Value, vector: Value, mask: Value
    ) -> None:
        """Stores whole, aligned chunks in the shared memory of the team of this cluster rank."""
        offsets = range(length_of(real_part(vector)) or 0)
        how: dict[str, Any] = {"offsets": offsets, "width": ACCESS_BYTES // buffer.dtype.itemsize}
        if self.cluster_size == 1:
            self.store(buffer, index, vector, mask, **how)
        else:
            self._send(turn, rank, buffer, index, vector, mask, **how)

    def receive(self, turn: Value, byte_count: Value) -> None:
        """A barrier that also waits for all that is sent to this team in the turn."""
        self.barrier()
        if self.cluster_size > 1:
            self._receive(turn, byte_count)

    @abc.abstractmethod
    def _send(
        self,
        turn: Value,
        rank: Value,
        buffer: Buffer,
        index: Value,
        vector: Value,
        mask: Value,
        *,
        offsets: range,
        width: int,
    ) -> None: ...

    @abc.abstractmethod
    def _receive(self, turn: Value, byte_count: Value) -> None: ...

    @abc.abstractmethod
    def open_mailboxes(self) -> None:
        """Waits until the whole cluster has started, and has empty ones."""

    @abc.abstractmethod
    def close_mailboxes(self) -> None:
        """Waits until the whole cluster has finished, so that none leaves with mail under way."""


def in_cluster(body: Callable[..., None], member: ClusterMember, **buffers: Buffer) -> None:
    if member.cluster_size > 1:
        member.open_mailboxes()
    body(member, **buffers)
    if member.cluster_size > 1:
        member.close_mailboxes()


def check_cluster(policy: TeamPolicy, size: int, largest: int) -> None:
    if size > largest:
        raise ValueError(f"cluster_size={size} can't launch on this GPU; use at most {largest}.")
    if policy.league_size % size or policy.teams_in_flight or lane_count(policy) % WARPGROUP_SIZE:
        raise ValueError(
            f"{policy} can't form clusters of {size}; launch whole clusters of whole warpgroups, "
            "with no teams_in_flight."
        )
