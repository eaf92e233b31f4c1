"""A ring of stages in shared memory, which one warp fills ahead of the warpgroups that read it.

Both sides count their own turns. Each stage has a barrier for "full" and one for "empty".
"""

import dataclasses

from pallas_kernels import team
from pallas_kernels.team import HopperMember, Value

BARRIER_BYTES = 8
WARPS = team.WARPGROUP_SIZE // team.WARP_SIZE  # Of a warpgroup.


@dataclasses.dataclass(frozen=True)
class Ring:
    member: HopperMember
    memory: Value
    barriers: Value
    stages: int
    stage_bytes: int
    resident: bool = False  # It is filled once, and read over and over.

    def _barriers(self, stage: Value) -> tuple[Value, Value]:
        full = self.barriers + stage * (2 * BARRIER_BYTES)
        return full, full + BARRIER_BYTES

    def create(self, warpgroups: int) -> None:
        for stage in range(self.stages):
            full, empty = self._barriers(stage)
            self.member.create_barrier(full, 1)
            self.member.create_barrier(empty, warpgroups * WARPS)

    def fill(self, turn: Value, count: int) -> tuple[Value, Value]:
        """Waits for a free stage. Returns its address, and the barrier for `count` bytes."""
        lap, stage = team.divide(turn, self.stages)
        full, empty = self._barriers(stage)
        self.member.wait(empty, (lap + 1) & 1)
        self.member.expect_bytes(full, count)
        return self.memory + stage * self.stage_bytes, full

    def read(self, turn: Value) -> Value:
        """Waits for a full stage, and returns its address."""
        lap, stage = team.divide(turn, self.stages)
        self.member.wait(self._barriers(stage)[0], 0 if self.resident else lap & 1)
        return self.memory + stage * self.stage_bytes

    def release(self, turn: Value, mask: Value) -> None:
        if not self.resident:
            self.member.arrive(self._barriers(team.divide(turn, self.stages)[1])[1], mask)


def open_rings(
    member: HopperMember, policy: team.TeamPolicy, warpgroups: int, *names: str
) -> list[Ring]:
    """A ring in each of these scratch buffers, for this many readers. All threads must call it."""
    rings, barriers = [], member.address("barriers")
    for name in names:
        stages, stage_bytes = policy.scratch[name].shape
        rings.append(Ring(member, member.address(name), barriers, stages, stage_bytes))
        barriers += 2 * BARRIER_BYTES * stages

    def create(_: None) -> None:
        for ring in rings:
            ring.create(warpgroups)
        member.publish_shared()

    member.when(member.team_rank == 0, create, None)
    member.barrier()
    return rings
