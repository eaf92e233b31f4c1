"""Chooses the kernels for a batch of eigenproblems. The figures are from an H200.

Only n and the type have a say in the method, so the length of a batch changes no bit of a result.
"""

import dataclasses
import functools

import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import back_transformation, crew_plan, thread
from pallas_kernels.linalg.eigen.back_transformation import BackPlan
from pallas_kernels.linalg.eigen.crew_plan import CrewPlan, ValuePlan
from pallas_kernels.linalg.eigen.divide import vectors as divided_vectors
from pallas_kernels.linalg.eigen.divide.merges import MergePlan
from pallas_kernels.linalg.eigen.divide.vectors import VectorPlan
from pallas_kernels.linalg.eigen.rows import plan as cluster_plan
from pallas_kernels.linalg.eigen.rows.plan import ClusterPlan

MAX_ORDER = 1024
# Past these Jacobi runs out of registers, and compiles slowly. A team is then about as fast.
LARGEST_ORDER_IN_REGISTERS = {"float32": 11, "float64": 9, "complex64": 8, "complex128": 6}
# From here divide and conquer is faster than QL on a long batch, and much faster on a short one.
SMALLEST_DIVIDED_ORDER = {"float32": 42, "float64": 28, "complex64": 26, "complex128": 25}
# From here a cluster, if only of one team, reduces a matrix as fast as a crew, or faster.
SMALLEST_CLUSTERED_ORDER = {"float32": 161, "float64": 113, "complex64": 121, "complex128": 89}


@dataclasses.dataclass(frozen=True)
class RegisterPlan:
    """One matrix to a thread."""

    batch: int
    order: int
    dtype: np.dtype
    vectors: bool = True

    kernel = "lane_jacobi"
    reason = "a matrix fits in one thread's registers"

    @property
    def policy(self) -> team.TeamPolicy:
        buffers = thread.writing_scratch(self.order**2, self.dtype) if self.vectors else {}
        return thread.policy(self.batch, buffers)

    def __str__(self) -> str:
        return f"{self.policy}, one {self.order}x{self.order} matrix a thread"


@dataclasses.dataclass(frozen=True)
class StagedPlan:
    """A launch that reduces the matrices to tridiagonal form, and then those that go on from it."""

    reduction: CrewPlan | ClusterPlan
    rest: tuple[ValuePlan] | tuple[MergePlan, VectorPlan, BackPlan]

    @property
    def kernel(self) -> str:
        first = "householder" if isinstance(self.reduction, CrewPlan) else "cluster"
        return f"{first}_{self.rest[0].method if len(self.rest) == 1 else 'divide'}"

    @property
    def reason(self) -> str:
        return self.reduction.reason

    def __str__(self) -> str:
        return "; then ".join([str(self.reduction), *(str(stage.policy) for stage in self.rest)])


Plan = RegisterPlan | CrewPlan | StagedPlan


def divides(n: int, dtype: np.dtype) -> bool:
    """Whether the vectors are found one by one, so that a subset of them saves work."""
    return n >= SMALLEST_DIVIDED_ORDER[dtype.name]


@functools.lru_cache(1024)
def choose(target: team.Target, batch: int, n: int, dtype: np.dtype, wanted: range | None) -> Plan:
    """For the `wanted` vectors, or with None for the values alone."""
    device, real = target.device, team.part_type(dtype)
    if n <= LARGEST_ORDER_IN_REGISTERS[dtype.name]:
        return RegisterPlan(batch, n, dtype, wanted is not None)
    if wanted and not divides(n, dtype):
        in_one_launch = crew_plan.choose(device, batch, n, dtype, "vectors")
        assert in_one_launch, "Every GPU's shared memory holds so small a matrix."
        return in_one_launch

    reduction: CrewPlan | ClusterPlan | None = None
    if n < SMALLEST_CLUSTERED_ORDER[dtype.name]:
        reduction = crew_plan.choose(device, batch, n, dtype, "reflectors" if wanted else "values")
    reduction = reduction or cluster_plan.choose(target, batch, n, dtype)
    if not wanted:
        return StagedPlan(reduction, (crew_plan.for_values(device, batch, n, real),))
    rest = (
        MergePlan(batch, n, real),
        divided_vectors.choose(device, batch, n, real, wanted),
        back_transformation.choose(device, batch, n, dtype, wanted),
    )
    return StagedPlan(reduction, rest)


def unsupported(n: int) -> str | None:
    if n > MAX_ORDER:
        return f"a is {n} x {n}, and the kernels take matrices up to {MAX_ORDER} x {MAX_ORDER}"
    return None
