"""The primitives for ragged batches (`masking`) and for blocked layouts (`zeroing`).

Masking is linear in the array and the fill together. `lengths` and `fill` each have a prefix of the
array's shape, and `axis` counts from the end, so that it survives vmap. Zeroing is linear too, and
is its own transpose.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxgpuops._core import axes
from jaxgpuops._core.operation import Operation
from jaxgpuops._core.primitive import OperationPrimitive
from jaxgpuops._core.sharding import shard_batch_like
from jaxgpuops.padding import reference
from jaxgpuops.padding.bits import as_bits, from_bits, has_whole_bytes
from jaxgpuops.padding.in_place import define_in_place
from jaxgpuops.padding.slower import why_slower, why_slower_ragged
from pallas_kernels import team
from pallas_kernels.padding import blocked, blocked_plan, ragged, ragged_plan
from pallas_kernels.padding.tail import Tail


def _same_type(x: Any, *_: Any, **__: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype)]


def _masking_axes(x: Any, *_: Any, axis: int) -> list[axes.Role]:
    return [axes.Pointwise() if a == axis % x.ndim else axes.Batch() for a in range(x.ndim)]


def _zeroing_axes(y: Any, *, tails: Sequence[Tail]) -> list[axes.Role]:
    padded = [*(tail.outer_axis for tail in tails), *range(-len(tails[0].block), 0)]
    return [axes.Pointwise() if a in padded else axes.Batch() for a in range(-y.ndim, 0)]


def _unsupported(x: Any, *_: Any, **__: Any) -> str | None:
    if has_whole_bytes(x.dtype):
        return None
    return f"the array has dtype {x.dtype}, and the kernel takes whole bytes"


def _mask(
    plan: ragged_plan.Plan, target: team.Target, *operands: jax.Array, axis: int
) -> list[jax.Array]:
    return [from_bits(ragged.mask(plan, target, *map(as_bits, operands)), operands[0].dtype)]


def _zero(plan: blocked_plan.Plan, target: team.Target, y: jax.Array, **_: Any) -> list[jax.Array]:
    bits = as_bits(y)
    for launch in plan.launches:
        bits = blocked.zero(launch, target, bits)
    return [from_bits(bits, y.dtype)]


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
        lengths = shard_batch_like(lengths, jax.typeof(cotangent), lengths.ndim)
        padding = jnp.where(reference.is_padding(cotangent, lengths, params["axis"]), cotangent, 0)
        dfill = padding.sum(range(fill.aval.ndim, cotangent.ndim))
    return [dx, None, dfill]


masking = define_in_place(
    Operation(
        name="mask_padding",
        result_types=_same_type,
        axes=_masking_axes,
        reference=reference.mask,
        plan=lambda target, x, *_, axis: ragged_plan.plan(x, axis % x.ndim),
        kernel=_mask,
        slower=lambda device, x, *_, axis: why_slower_ragged(x, axis),
        jvp=_jvp,
        transpose=_transpose,
        unsupported=_unsupported,
    )
)

zeroing: OperationPrimitive = define_in_place(
    Operation(
        name="zero_pad",
        result_types=_same_type,
        axes=_zeroing_axes,
        reference=reference.zero_blocked,
        plan=lambda target, y, tails: blocked_plan.plan(y, tails),
        kernel=_zero,
        slower=lambda device, y, tails: why_slower(y),
        jvp=lambda y, tangent, **params: (zeroing(*y, **params), zeroing(*tangent, **params)),
        transpose=lambda cotangent, y, **params: zeroing(*cotangent, **params),
        unsupported=_unsupported,
    )
)
