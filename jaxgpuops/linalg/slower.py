"""The problems that "auto" leaves to cuSOLVER and cuBLAS, since they measured faster on Hopper.

Those can spread one matrix over many SMs, but most of their factorisations loop over a batch.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops.linalg import kernels
from jaxgpuops.linalg.eigen import slower as eigen_slower
from pallas_kernels import team

_TOO_LARGE = "cuSOLVER is faster on matrices that are too large for shared memory"
_TOO_FEW = "cuSOLVER is faster on so few matrices of this size"


def why_slower(name: str, device: team.Device, a: Any, *others: Any, **params: Any) -> str | None:
    matrices = (jax.ShapeDtypeStruct(x.shape[-2:], x.dtype) for x in (a, *others))
    if kernels.suits_thread(name, *matrices, **params):
        return None
    count, n = math.prod(a.shape[:-2]), min(a.shape[-2:])
    if name == "generalised_eigh":
        count = math.prod(jnp.broadcast_shapes(*(x.shape[:-2] for x in (a, *others))))
        return eigen_slower.why_slower(device, count, n, a.dtype, params["vectors"])

    plan, column_bytes = kernels.plan(name, device, a, *others, **params), n * a.dtype.itemsize
    name = kernels.measured_as(name)
    if name in ("svd", "qr") and plan.uses_workspace:
        is_full_size = kernels.square_side(name, a, params) > 2 * n
        return _TOO_FEW if count < (4 if is_full_size else 2 if name == "qr" else 0) else None
    if name == "lstsq" and n >= 16 and plan.jobs > 100 * count:
        return "the kernel would decompose a matrix again for each block of right sides"
    if name not in ("cholesky", "solve", "determinant"):
        return None
    if plan.uses_workspace:
        return _TOO_LARGE
    sides = others[0].shape[-1 if params.get("left_side", True) else -2] if others else n
    if plan.kernel == "substitution" and sides < n // 4:
        # Only one thread works on each right side.
        is_idle = count == plan.jobs == 1 or plan.fills_an_sm(device)
        return "cuBLAS is faster on so few right sides" if is_idle and column_bytes >= 512 else None
    is_slow_alone = plan.kernel != "panel_lu" and a.dtype.kind == "c" and column_bytes >= 768
    return _TOO_FEW if is_slow_alone and count == plan.jobs == 1 else None
