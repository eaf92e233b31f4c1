"""How a cluster shares a matrix. The figures are from an H200.

The reduction shrinks the matrix from its last row. While that is too large for the cluster's shared
memory it stays in global memory, and is updated once for each panel of reflections.
"""

import dataclasses
import functools

import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import reduced
from pallas_kernels.linalg.reflections import Reflection

BUNDLE = reduced.ROW_ALIGNMENT  # Neighbouring rows, which a group of lanes takes together.
REFLECTION = len(Reflection._fields)  # The numbers that describe one.
WIDEST_PANEL = 8
TEAM_SIZE = 256
REGISTERS = {4: 80, 8: 104, 16: 120}  # Roughly, by the bytes of an entry.
CLUSTER_SIZES = 1, 2, 3, 4, 5, 6, 7, 8, 16


@dataclasses.dataclass(frozen=True)
class ClusterPlan:
    batch: int
    order: int
    dtype: np.dtype
    cluster_size: int
    resident_order: int  # From this size down, the matrix is in shared memory.
    panel: int  # The reflections between two updates, until then.
    team_size: int
    group_size: int

    @property
    def width(self) -> int:
        """The entries in a chunk, which is one access."""
        return team.ACCESS_BYTES // self.dtype.itemsize

    @property
    def pitch(self) -> int:
        return reduced.pitch(self.order)

    @property
    def resident_pitch(self) -> int:
        return reduced.pitch(self.resident_order)

    @property
    def is_blocked(self) -> bool:
        return self.resident_order < self.order

    @property
    def resident_entries(self) -> int:
        """Of one team's rows."""
        bundles = team.ceil_div(self.resident_pitch // BUNDLE, self.cluster_size)
        return bundles * BUNDLE * self.resident_pitch

    @property
    def side(self) -> int:
        """Of "exchange": two numbers for each row of the matrix, and of a panel."""
        return 2 * (self.pitch + team.round_up(2 * self.panel, BUNDLE))

    @property
    def sides(self) -> int:
        """Another team may send for the next step while this one still reads."""
        return min(self.cluster_size, 2)

    @functools.cached_property
    def policy(self) -> team.TeamPolicy:
        # The rows and the last reflection take the place of the panel.
        held = max(self.resident_entries + 2 * self.resident_pitch, 2 * self.panel * self.pitch)
        scratch = {
            **team.CLUSTER_SCRATCH,
            "held": team.Scratch((held,), self.dtype),
            "column": team.Scratch((self.pitch + REFLECTION + 1,), self.dtype),
            "exchange": team.Scratch((self.sides, self.side), self.dtype),
            "shares": team.Scratch((self.team_size // team.WARP_SIZE,), team.part_type(self.dtype)),
        }
        return team.TeamPolicy(self.batch * self.cluster_size, self.team_size, scratch=scratch)

    @property
    def reason(self) -> str:
        if self.is_blocked:
            return "a matrix is too large for shared memory until it has shrunk"
        return "a matrix fits in the shared memory of a cluster of teams"

    def fits(self, device: team.Device) -> bool:
        return self.policy.shared_bytes <= device.max_shared_bytes

    def __str__(self) -> str:
        clusters = f", in clusters of {self.cluster_size}" if self.cluster_size > 1 else ""
        blocked = f", in panels of {self.panel} down to n = {self.resident_order}"
        return f"{self.policy}{clusters}{blocked if self.is_blocked else ''}"


def _group_size(n: int, dtype: np.dtype) -> int:
    """Small groups need fewer shuffles, but a team with few long rows would leave some idle."""
    return 8 if n <= 384 and n * dtype.itemsize <= 2560 else 16


def _blocked(target: team.Target, batch: int, n: int, dtype: np.dtype) -> ClusterPlan:
    """With the widest panel that fits, and then as few of them as may be.

    Its teams are large, to keep more loads in flight.
    """
    size = target.largest_cluster
    group_size = team.WARP_SIZE if size > 8 else _group_size(n, dtype)
    plans = (
        ClusterPlan(batch, n, dtype, size, order, panel, 2 * TEAM_SIZE, group_size)
        for panel in range(WIDEST_PANEL, 0, -1)
        for order in range(n - panel, BUNDLE * size, -panel)
    )
    return next(plan for plan in plans if plan.fits(target.device))


def _step_cycles(device: team.Device, plan: ClusterPlan) -> float:
    """For the whole batch. Teams that share an SM hide each other's waits, but not their passes."""
    resident = team.resident_teams(plan.policy, device, REGISTERS[plan.dtype.itemsize])
    at_once = [device.clusters_at_once(plan.cluster_size, i + 1) for i in range(resident)]
    sharing = min(1 + sum(count < plan.batch for count in at_once), resident)
    each_team = 200 + 0.0088 * plan.resident_entries * plan.dtype.itemsize
    return team.ceil_div(plan.batch, at_once[-1]) * (
        1000 + 20 * plan.cluster_size + sharing * each_team
    )


def choose(target: team.Target, batch: int, n: int, dtype: np.dtype) -> ClusterPlan:
    """Only the cluster's size depends on the batch, and that changes the order of no sum."""
    plans = [
        ClusterPlan(batch, n, dtype, size, n, 0, TEAM_SIZE, _group_size(n, dtype))
        for size in CLUSTER_SIZES
        if size <= target.largest_cluster
    ]
    if fitting := [plan for plan in plans if plan.fits(target.device)]:
        return min(fitting, key=functools.partial(_step_cycles, target.device))
    return _blocked(target, batch, n, dtype)
