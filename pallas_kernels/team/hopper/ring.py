"""A ring of stages in shared memory, which one warp fills ahead of the warpgroups that read it.

Each side counts its own turns. Each stage has a barrier for "full" and one for "empty". Some warps
may edit each stage on its way to the readers, and a third barrier is for "edited".
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping

import numpy as np

from pallas_kernels.team.device import WARP_SIZE
from pallas_kernels.team.hopper.member import HopperMember
from pallas_kernels.team.indexing import divide
from pallas_kernels.team.policy import WARPGROUP_WARPS
from pallas_kernels.team.scratch import Scratch
from pallas_kernels.team.values import Value

BARRIER_BYTES = 8
FULL, EMPTY, EDITED = range(3)


@dataclasses.dataclass(frozen=True)
class Ring:
    member: HopperMember
    memory: Value
    barriers: Value
    stages: int
    stage_bytes: int
    resident: bool  # It is filled once, and read over and over.
    editors: int  # Warps. They release each stage too.

    def _barrier(self, stage: Value, kind: int) -> Value:
        """Full and empty lie in pairs, and the edited ones follow.

        A layer with narrow tiles is bound by this arithmetic, and other layouts slow it.
        """
        if kind == EDITED:
            return self.barriers + (2 * self.stages + stage) * BARRIER_BYTES
        return self.barriers + stage * (2 * BARRIER_BYTES) + kind * BARRIER_BYTES

    def create(self, warpgroups: int) -> None:
        arrivals = {FULL: 1, EMPTY: warpgroups * WARPGROUP_WARPS + self.editors}
        arrivals |= {EDITED: self.editors * WARP_SIZE} if self.editors else {}
        for stage, (kind, count) in itertools.product(range(self.stages), arrivals.items()):
            self.member.create_barrier(self._barrier(stage, kind), count)

    def fill(self, turn: Value, count: int) -> tuple[Value, Value]:
        """Waits for a free stage. Returns its address, and the barrier for `count` bytes."""
        lap, stage = divide(turn, self.stages)
        self.member.wait(self._barrier(stage, EMPTY), (lap + 1) & 1)
        self.member.expect_bytes(self._barrier(stage, FULL), count)
        return self.memory + stage * self.stage_bytes, self._barrier(stage, FULL)

    def _wait(self, turn: Value, *kinds: int) -> Value:
        lap, stage = divide(turn, self.stages)
        for kind in kinds:
            self.member.wait(self._barrier(stage, kind), 0 if self.resident else lap & 1)
        return self.memory + stage * self.stage_bytes

    def start_edit(self, turn: Value) -> Value:
        """Waits for a full stage, and returns its address."""
        return self._wait(turn, FULL)

    def finish_edit(self, turn: Value) -> None:
        self.fence_loads()
        self.member.arrive_in_each_lane(self._barrier(divide(turn, self.stages)[1], EDITED))

    def read(self, turn: Value) -> Value:
        """Waits for a stage that is full and edited, and returns its address."""
        return self._wait(turn, FULL, *[EDITED] * bool(self.editors))

    def fence_loads(self) -> None:
        """A warp that read a stage with ordinary loads needs this before it releases the stage."""
        self.member.publish_shared()
        self.member.warp_barrier()

    def release(self, turn: Value, mask: Value) -> None:
        """Where the mask is on. A stage is free once every reading warp has released it."""
        if not self.resident:
            self.member.arrive(self._barrier(divide(turn, self.stages)[1], EMPTY), mask)


def ring_scratch(rings: Mapping[str, tuple[int, int]], **others: Scratch) -> dict[str, Scratch]:
    """A policy's scratch, given each ring's stages and a stage's bytes. Barriers add 1 KiB."""
    stages = sum(count for count, _ in rings.values())
    memory = {name: Scratch(shape, np.int8) for name, shape in rings.items()}
    return {**memory, **others, "barriers": Scratch((stages, 3 * BARRIER_BYTES), np.int8)}


def open_rings(
    member: HopperMember,
    warpgroups: int,
    *names: str,
    resident: Collection[str] = (),
    editors: int = 0,
) -> list[Ring]:
    """These rings of `ring_scratch`, for this many readers. All threads must call it."""
    rings, barriers = [], member.address("barriers")
    for name in names:
        stages, stage_bytes = member.policy.scratch[name].shape
        memory = member.address(name)
        rings.append(Ring(member, memory, barriers, stages, stage_bytes, name in resident, editors))
        barriers += (3 if editors else 2) * BARRIER_BYTES * stages

    def create(_: None) -> None:
        for ring in rings:
            ring.create(warpgroups)
        member.publish_shared()

    member.when(member.team_rank == 0, create, None)
    member.barrier()
    return rings
