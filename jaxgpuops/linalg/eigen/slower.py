"""The eigenproblems that "auto" leaves to cuSOLVER, since it measured faster on an H200."""

import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen.plan import RegisterPlan, choose


def why_slower(
    device: team.Device, batch: int, n: int, dtype: np.dtype, vectors: bool
) -> str | None:
    """cuSOLVER can spread one matrix over many SMs."""
    plan = choose(device, batch, n, dtype, vectors)
    if isinstance(plan, RegisterPlan):
        return None
    if plan.layout.in_workspace:
        if vectors or (dtype.kind == "c" and n * n * dtype.itemsize >= 2**20):
            return "cuSOLVER is faster on matrices that are too large for shared memory"
        slower = batch < n // 8
    elif vectors and (dtype == np.float64 or (dtype == np.complex128 and n <= 64)):
        # It has one fast route for a single matrix, and another for a batch up to n = 128.
        slower = batch == 1 if n > 128 else n >= 60 and 1 < batch <= n // 5
    else:
        slower = False
    return "cuSOLVER is faster on so few matrices of this size" if slower else None
