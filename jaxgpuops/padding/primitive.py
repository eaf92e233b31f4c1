"""The masking primitive, which is linear in the array and the fill together.

`lengths` and `fill` each have a prefix of the array's shape. `axis` counts from the end, so that it
survives vmap.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxgpuops._core.operation import Operation
from jaxgpuops.padding import reference
from pallas_kernels import team
from pallas_kernels.padding import ragged
from pallas_kernels.padding.plan import Plan, plan, unsupported


def _kernel(plan: Plan, target: team.Target, *operands: jax.Array, axis: int) -> list[jax.Array]:
    return [ragged.mask(plan, target, *operands)]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | None], **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    (x, lengths, fill), (dx, _, dfill) = primals, tangents
    dx = jnp.zeros_like(x) if dx is None else dx
    dfill = jnp.zeros_like(fill) if dfill is None else dfill
    return masking(*primals, **params), masking(dx, lengths, dfill, **params)


def _transpose(
    cotangents: Sequence[jax.Array], x: Any, lengths: jax.Array, fill: Any, **params: Any
) -> list[jax.Array | None]:
    (cotangent,) = cotangents
    dx = dfill = None
    if ad.is_undefined_primal(x):
        (dx,) = masking(cotangent, lengths, jnp.zeros((), cotangent.dtype), **params)
    if ad.is_undefined_primal(fill):
        padding = jnp.where(reference.is_padding(cotangent, lengths, params["axis"]), cotangent, 0)
        dfill = padding.sum(range(fill.aval.ndim, cotangent.ndim))
    return [dx, None, dfill]


masking = Operation(
    name="mask_padding",
    result_types=lambda x, *_, axis: [jax.ShapeDtypeStruct(x.shape, x.dtype)],
    batch_axes=lambda x, *_, axis: range(x.ndim),
    reference=reference.mask,
    plan=lambda target, x, *_, axis: plan(x, axis % x.ndim),
    kernel=_kernel,
    jvp=_jvp,
    transpose=_transpose,
    unsupported=lambda x, *_, axis: unsupported(x.dtype),
)
