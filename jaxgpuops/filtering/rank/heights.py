"""A structure's part in the derivative: each output takes the tangent of its chosen tap's height.

That is a gather, but JAX would transpose it to a scatter, which adds in any order. So it is a
primitive, whose transpose is an operation. `own_axes` counts the data's axes that no `vmap` added.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxgpuops._core import axes, rule_primitive, sharding, wide
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import Operation
from jaxgpuops._core.primitive import OperationPrimitive, define
from pallas_kernels import team
from pallas_kernels.filtering.rank import tap_sums


def at_taps(
    heights: jax.Array, taps: jax.Array, own_axes: int, implementation: Implementation
) -> jax.Array:
    """`heights` has one for each tap, and `taps` has the number of each output's."""
    table = heights.astype(team.sum_type(heights.dtype))
    (found,) = _look_up(table, taps, own_axes=own_axes, implementation=implementation)
    return found.astype(heights.dtype)


def _gather(table: jax.Array, taps: jax.Array, **_: Any) -> list[jax.Array]:
    places = taps.astype(np.int32)[..., None]
    return [jnp.take_along_axis(table, places, -1, mode="promise_in_bounds")[..., 0]]


def _found_types(table: Any, taps: Any, **_: Any) -> list[Any]:
    found = jax.ShapeDtypeStruct(taps.shape, table.dtype)
    return [sharding.result_aval(found, [taps], range(taps.ndim))]


def _look_up_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    moved = ad.instantiate_zeros(tangents[0])
    return _look_up(*primals, **params), _look_up(moved, primals[1], **params)


def _look_up_back(cotangents: Sequence[Any], table: Any, taps: jax.Array, **params: Any) -> Any:
    (sums,) = _sums(ad.instantiate_zeros(cotangents[0]), taps, bins=table.aval.shape[-1], **params)
    with wide.enabled_for(sums.dtype):
        return [sharding.shard_like(axes.summed_where_shared(sums, table.aval), table.aval), None]


_look_up = rule_primitive.define("tap_heights", _gather, _found_types, _look_up_jvp, _look_up_back)


def _sum_types(values: Any, _: Any, *, own_axes: int, bins: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((*values.shape[:-own_axes], *[1] * own_axes, bins), values.dtype)]


def _sums_in_lax(
    values: jax.Array, taps: jax.Array, *, own_axes: int, bins: int
) -> list[jax.Array]:
    def of_one(tap: jax.Array) -> jax.Array:
        return jnp.where(taps == tap, values, 0).sum(range(-own_axes, 0), keepdims=True)

    return [jnp.moveaxis(lax.map(of_one, np.arange(bins, dtype=taps.dtype)), 0, -1)]


def _sums_plan(target: team.Target, values: Any, _: Any, *, own_axes: int, bins: int) -> Any:
    length = math.prod(values.shape[-own_axes:])
    return tap_sums.plan(values.size // length, length, bins, values.dtype, target.device)


def _sums_kernel(plan: Any, target: team.Target, *operands: Any, **params: Any) -> list[jax.Array]:
    (result,) = _sum_types(*operands, **params)
    return [tap_sums.sum_by_tap(plan, target, *operands).reshape(result.shape)]


_sums: OperationPrimitive = define(
    Operation(
        name="structure_gradient",
        result_types=_sum_types,
        axes=lambda x, _, own_axes, bins: (
            [axes.Batch()] * (x.ndim - own_axes) + [axes.Summed()] * own_axes
        ),
        reference=_sums_in_lax,
        plan=_sums_plan,
        kernel=_sums_kernel,
        unsupported=lambda *_, own_axes, bins: (
            f"the structure has {bins} taps, and the kernel takes 2**20"
            if bins > tap_sums.MOST_BINS
            else None
        ),
        jvp=lambda xs, dxs, **params: (_sums(*xs, **params), _sums(dxs[0], xs[1], **params)),
        transpose=lambda sums, _, taps, bins, **params: [*_look_up(*sums, taps, **params), None],
    )
)
