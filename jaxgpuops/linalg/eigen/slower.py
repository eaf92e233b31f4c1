"""The eigenproblems that "auto" leaves to cuSOLVER, since it measured faster on an H200.

A subset has no say, because its derivative needs the same vectors from the whole decomposition.
"""

import numpy as np

from pallas_kernels import team

MIB = 2**20


def why_slower(
    device: team.Device, batch: int, n: int, dtype: np.dtype, vectors: bool
) -> str | None:
    """cuSOLVER can spread a single matrix over all the SMs."""
    size, has_clusters = n * n * dtype.itemsize, team.Target(device).largest_cluster > 1
    if has_clusters:
        is_slower = vectors and size > 12 * MIB and not 1 < batch < 40
    else:
        is_slower = size > (MIB if batch == 1 else 8 * MIB)
    return "cuSOLVER is faster on this many matrices of this size" if is_slower else None
