"""What a body can do in a cluster, which is some teams with consecutive league ranks.

They exchange values in turns, numbered from zero. A team counts the bytes that reach it in a turn,
so it waits only for those, and no barrier spans the cluster.

A team has a mailbox for the even turns and one for the odd. So nothing may be sent to it until it
has received the turn before last. That holds if each team that is sent anything also sends.
"""

import abc
import dataclasses
from collections.abc import Callable

import numpy as np

from pallas_kernels.team.indexing import ACCESS_BYTES, divide
from pallas_kernels.team.member import Buffer, Member
from pallas_kernels.team.policy import WARPGROUP_SIZE, TeamPolicy, lane_count
from pallas_kernels.team.scratch import Scratch
from pallas_kernels.team.values import Value

CLUSTER_SCRATCH = {"mailboxes": Scratch((2,), np.int64)}  # Its policy must have this.


@dataclasses.dataclass(kw_only=True)
class ClusterMember(Member):
    """A cluster of one works on every GPU, with plain stores and barriers."""

    cluster_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cluster_number, self.cluster_rank = divide(self.league_rank, self.cluster_size)

    def send(
        self, turn: Value, rank: Value, buffer: Buffer, index: Value, chunk: Value, mask: Value
    ) -> None:
        """Stores an aligned 16 bytes in the shared memory of the team of this cluster rank."""
        if self.cluster_size == 1:
            self._store_chunk(buffer, index, chunk, mask)
        else:
            self._send(turn, rank, buffer, index, chunk, mask)

    def receive(self, turn: Value, byte_count: Value) -> None:
        """A barrier that also waits for all that is sent to this team in the turn."""
        self.barrier()
        if self.cluster_size > 1:
            self._receive(turn, byte_count)

    def _store_chunk(self, buffer: Buffer, index: Value, chunk: Value, mask: Value) -> None:
        width = ACCESS_BYTES // buffer.dtype.itemsize
        self.store(buffer, index, chunk, mask, offsets=range(width), width=width)

    @abc.abstractmethod
    def _send(
        self, turn: Value, rank: Value, buffer: Buffer, index: Value, chunk: Value, mask: Value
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
