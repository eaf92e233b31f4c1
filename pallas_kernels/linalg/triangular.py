"""The crews' kernel for solves, in the place of BLAS's triangular one, on either side."""

from typing import Any

import jax

from pallas_kernels import team
from pallas_kernels.linalg import solve
from pallas_kernels.linalg.panels.plan import Plan


def plan(device: team.Device, a: Any, b: Any, *, left_side: bool, **_: Any) -> Plan:
    shape = b.shape if left_side else (*b.shape[:-2], b.shape[-1], b.shape[-2])
    return solve.plan(device, a, jax.ShapeDtypeStruct(shape, b.dtype), structure="lower")


def launch(
    plan: Plan,
    target: team.Target,
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> list[jax.Array]:
    (x,) = solve.launch(
        plan,
        target,
        a,
        b if left_side else b.mT,
        as_blas=True,
        structure="lower" if lower else "upper",
        transposed=transpose_a == left_side,  # x a = b is aᵀ xᵀ = bᵀ.
        conjugated=conjugate_a,
        unit_diagonal=unit_diagonal,
    )
    return [x if left_side else x.mT]
