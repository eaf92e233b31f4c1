"""A ring of stages in shared memory, which one warp fills ahead of the warpgroups that read it.

Both sides count their own turns. Each stage has a barrier for "full" and one for "empty".
"""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from pallas_kernels.team.hopper.member import HopperMember
from pallas_kernels.team.indexing import divide
from pallas_kernels.team.policy import WARPGROUP_WARPS
from pallas_kernels.team.scratch import Scratch
from pallas_kernels.team.values import Value

BARRIER_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Ring:
    member: HopperMember
    memory: Value
    barriers: Value
    stages: int
    stage_bytes: int
    resident: bool  # It is filled once, and read over and over.

    def _barriers(self, stage: Value) -> tuple[Value, Value]:
        full = self.barriers + stage * (2 * BARRIER_BYTES)
        return full, full + BARRIER_BYTES

    def create(self, warpgroups: int) -> None:
        for stage in range(self.stages):
            full, empty = self._barriers(stage)
            self.member.create_barrier(full, 1)
            self.member.create_barrier(empty, warpgroups * WARPGROUP_WARPS)

    def fill(self, turn: Value, count: int) -> tuple[Value, Value]:
        """Waits for a free stage. Returns its address, and the barrier for `count` bytes."""
        lap, stage = divide(turn, self.stages)
        full, empty = self._barriers(stage)
        self.member.wait(empty, (lap + 1) & 1)
        self.member.expect_bytes(full, count)
        return self.memory + stage * self.stage_bytes, full

    def read(self, turn: Value) -> Value:
        """Waits for a full stage, and returns its address."""
        lap, stage = divide(turn, self.stages)
        self.member.wait(self._barriers(stage)[0], 0 if self.resident else lap & 1)
        return self.memory + stage * self.stage_bytes

    def fence_loads(self) -> None:
        """A warp that read a stage with ordinary loads needs this before it releases the stage."""
        self.member.publish_shared()
        self.member.warp_barrier()

    def release(self, turn: Value, mask: Value) -> None:
        """Where the mask is on. A stage is free once every reading warp has released it."""
        if not self.resident:
            self.member.arrive(self._barriers(divide(turn, self.stages)[1])[1], mask)


def ring_scratch(rings: Mapping[str, tuple[int, int]], **others: Scratch) -> dict[str, Scratch]:
    """A policy's scratch, given each ring's stages and a stage's bytes. Barriers add 1 KiB."""
    stages = sum(count for count, _ in rings.values())
    memory = {name: Scratch(shape, np.int8) for name, shape in rings.items()}
    return {**memory, **others, "barriers": Scratch((stages, 2 * BARRIER_BYTES), np.int8)}


def open_rings(
    member: HopperMember, warpgroups: int, *names: str, resident: Collection[str] = ()
) -> list[Ring]:
    """These rings of `ring_scratch`, for this many readers. All threads must call it."""
    rings, barriers = [], member.address("barriers")
    for name in names:
        stages, stage_bytes = member.policy.scratch[name].shape
        memory = member.address(name)
        rings.append(Ring(member, memory, barriers, stages, stage_bytes, name in resident))
        barriers += 2 * BARRIER_BYTES * stages

    def create(_: None) -> None:
        for ring in rings:
            ring.create(warpgroups)
        member.publish_shared()

    member.when(member.team_rank == 0, create, None)
    member.barrier()
    return rings
