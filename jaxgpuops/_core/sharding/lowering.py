"""Lowers for a program that may run on several devices."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxgpuops._core import compat
from jaxgpuops._core.sharding.avals import NO_MESH


def divides(mesh: Any, manual_axes: Collection[str]) -> bool:
    """Whether the compiler, and not shard_map alone, divides a program among this mesh."""
    return mesh.size > math.prod(mesh.shape[name] for name in manual_axes)


def is_partitioned(axis_context: Any) -> bool:
    if mesh := getattr(axis_context, "mesh", None):  # Inside shard_map.
        return divides(mesh, axis_context.manual_axes)
    return axis_context.num_devices > 1


def device_count(axis_context: Any) -> int:
    mesh = getattr(axis_context, "mesh", None)
    return mesh.size if mesh else axis_context.num_devices


def lower_unsharded(function: Callable[..., Any], ctx: Any, operands: Sequence[Any]) -> list[Any]:
    """Lowers `function` on types with no mesh, and leaves the partitioning to the compiler."""
    with jax.sharding.use_abstract_mesh(NO_MESH), compat.check_varying_axes(False):
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        results = mlir.lower_fun(function)(ctx.replace(avals_in=plain), *operands)
    return as_typed(ctx, results)


def as_typed(ctx: Any, results: Sequence[Any]) -> list[Any]:
    """Gives a lowering's results the explicit shardings that their types promise."""
    return [
        compat.lower_with_sharding_in_types(ctx, result, aval)
        for result, aval in zip(results, ctx.avals_out, strict=True)
    ]
