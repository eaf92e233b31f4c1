"""Runs an operation on each device's shard, where the compiler could only gather its operands.

On an Explicit mesh the types hold the shardings, so that is a shard_map. Anywhere else the compiler
picks them, and calls back for the shard's program. Either way, a device gets whole slices: an axis
that the operation works along is gathered.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import custom_partitioning as partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxgpuops._core import compat, sharding
from pallas_kernels.team import sum_type

Function = Callable[..., Sequence[jax.Array]]

_CALLED_BACK = AbstractMesh((1,), ("jaxgpuops_shard",))  # Marks a shard's program.


@dataclasses.dataclass(frozen=True)
class Division:
    """The axes along which an operation may be cut, with their sizes. None has a size of one."""

    batch: Mapping[int, int]
    summed: Mapping[int, int]  # Where a result has a size of one there, the shards' add up.

    def axes_of(self, array: Any) -> list[int]:
        """Those that an array has. It broadcasts along the others."""
        sizes = {**self.batch, **self.summed}
        return [axis for axis, size in enumerate(array.shape) if axis in sizes and size != 1]

    def sums_in(self, result: Any) -> list[int]:
        return [axis for axis in self.summed if result.shape[axis] == 1]


def is_explicit(avals: Sequence[Any]) -> bool:
    mesh = sharding.mesh_of(avals)
    return bool(mesh.explicit_axes) and not mesh.auto_axes


def is_called_back(axis_context: Any) -> bool:
    """Whether the compiler asked for this program. JAX then drops its host callbacks."""
    return getattr(axis_context, "mesh", None) == _CALLED_BACK


def _explicit_specs(
    division: Division, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[list[PartitionSpec], list[PartitionSpec], list[tuple[str, ...]]]:
    """How each operand and result is cut, and the mesh axes to sum each result over."""
    entries = {axis: results[0].sharding.spec[axis] for axis in division.batch}
    for axis, operand in itertools.product(division.summed, operands):
        entry = operand.sharding.spec[axis] if axis in division.axes_of(operand) else None
        if entry and not set(jax.tree.leaves(entry)) & set(jax.tree.leaves(entries)):
            entries.setdefault(axis, entry)

    def spec(array: Any) -> PartitionSpec:
        own = division.axes_of(array)
        return PartitionSpec(*(entries.get(a) if a in own else None for a in range(array.ndim)))

    summed = [tuple(jax.tree.leaves(list(map(entries.get, division.sums_in(x))))) for x in results]
    return list(map(spec, operands)), list(map(spec, results)), summed


def shards_of(division: Division, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The type of each operand's shard, on an Explicit mesh."""
    mesh, specs = sharding.mesh_of(operands), _explicit_specs(division, operands, results)[0]
    return [
        jax.ShapeDtypeStruct(NamedSharding(mesh, spec).shard_shape(x.shape), x.dtype)
        for x, spec in zip(operands, specs, strict=True)
    ]


def lower_explicit(function: Function, division: Division, ctx: Any, operands: Any) -> list[Any]:
    mesh = sharding.mesh_of(ctx.avals_in)
    in_specs, out_specs, summed = _explicit_specs(division, ctx.avals_in, ctx.avals_out)

    def on_shard(*shards: jax.Array) -> list[jax.Array]:
        pairs = zip(function(*shards), summed, strict=True)
        return _rounded([lax.psum(_wide(x), names) if names else x for x, names in pairs], ctx)

    def on_mesh(*arrays: jax.Array) -> list[jax.Array]:
        cut = jax.reshard(list(arrays), [NamedSharding(mesh, spec) for spec in in_specs])
        names = set(mesh.explicit_axes)
        return jax.shard_map(
            on_shard,
            in_specs=tuple(in_specs),
            out_specs=out_specs,
            axis_names=names,
            check_vma=False,
        )(*cut)

    plain = [jax.core.ShapedArray(a.shape, a.dtype, sharding=a.sharding) for a in ctx.avals_in]
    with jax.sharding.use_abstract_mesh(mesh), compat.check_varying_axes(False):
        results = mlir.lower_fun(on_mesh)(ctx.replace(avals_in=plain), *operands)
    return sharding.as_typed(ctx, results)


def lower_auto(
    function: Function, identity: str, division: Division, ctx: Any, operands: Any
) -> list[Any]:
    """`identity` tells this function from any other, since the program holds only a pointer to it.

    A summed axis is cut into as many parts as there could be shards, and the result has a row for
    each part. A shard fills its first row, and the compiler's sum of the rows is one all-reduce.
    So nothing here needs the mesh, which JAX gives to a lowering only at a cost to other programs.
    """
    devices = sharding.device_count(ctx.module_context.axis_context)
    parts = {axis: math.gcd(size, devices) for axis, size in division.summed.items()}
    parts = {axis: count for axis, count in parts.items() if count > 1}
    division = Division(division.batch, {axis: division.summed[axis] for axis in parts})
    sums = list(map(division.sums_in, ctx.avals_out))

    def on_shard(*shards: jax.Array) -> list[jax.Array]:
        results = list(function(*shards))
        for axis, count in parts.items():
            size = max(x.shape[axis] for x in shards if axis < x.ndim)
            rows = size * count // division.summed[axis]
            results = [
                jnp.pad(x, [(0, (rows - 1) * (a == axis)) for a in range(x.ndim)])
                if axis in summed
                else x
                for x, summed in zip(results, sums, strict=True)
            ]
        return results

    def partition(_: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
        cut = _cut_alike(division, {**division.batch, **parts}, [*inputs, *outputs])
        return _CALLED_BACK, on_shard, cut[len(inputs) :], tuple(cut[: len(inputs)])

    def on_devices(*arrays: jax.Array) -> list[jax.Array]:
        call = partitioning.custom_partitioning(on_shard)
        call.def_partition(
            partition,
            decode_shardings=False,
            sharding_rule=_rule(division, parts, arrays, jax.eval_shape(on_shard, *arrays)),
        )
        with set_xla_metadata(jaxgpuops=identity):
            results = call(*arrays)
        results = [
            _wide(x).sum(summed, sum_type(x.dtype), keepdims=True) if summed else x
            for x, summed in zip(results, sums, strict=True)
        ]
        return _rounded(results, ctx)

    return sharding.lower_unsharded(on_devices, compat.with_devices(ctx, devices), operands)


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(sum_type(x.dtype))


def _rounded(results: Sequence[jax.Array], ctx: Any) -> list[jax.Array]:
    return [x.astype(aval.dtype) for x, aval in zip(results, ctx.avals_out, strict=True)]


def _rule(
    division: Division, parts: Mapping[int, int], operands: Sequence[Any], results: Sequence[Any]
) -> Any:
    """Tells the compiler which axes of the arrays are the same axis."""
    whole: list[str] = []
    sizes: dict[str, Any] = {}

    def factor(array: Any, axis: int) -> Any:
        if axis not in division.axes_of(array):
            whole.append(f"whole{len(whole)}")
            return whole[-1]
        if axis in parts and array.shape[axis] > parts[axis]:
            sizes[f"part{axis}"] = array.shape[axis] // parts[axis]
            return partitioning.CompoundFactor(f"axis{axis}", f"part{axis}")
        return f"axis{axis}"

    inputs, outputs = (
        tuple(partitioning.ArrayMapping(*(factor(x, a) for a in range(x.ndim))) for x in arrays)
        for arrays in (operands, results)
    )
    return partitioning.SdyShardingRule(
        inputs, outputs, need_replication_factors=tuple(whole), **sizes
    )


def _cut_alike(division: Division, sizes: Mapping[int, int], arrays: Sequence[Any]) -> list[Any]:
    """Shardings that agree with the finest that the compiler proposes for any of the arrays."""

    def usable(array: Any) -> tuple[np.ndarray, list[int]]:
        grid = compat.device_grid(array.sharding, array.ndim)
        axes = division.axes_of(array)
        # An uneven cut would pad a shard with values that no kernel expects.
        return grid, [axis for axis in axes if sizes[axis] % grid.shape[axis] == 0]

    grid, axes = max(
        map(usable, arrays), key=lambda cut: math.prod(cut[0].shape[a] for a in cut[1])
    )

    def cut(array: Any) -> Any:
        own = sorted(set(axes) & set(division.axes_of(array)))
        shape = [grid.shape[axis] if axis in own else 1 for axis in range(array.ndim)]
        regrouped = np.moveaxis(grid, [*own, -2], range(len(own) + 1))
        return compat.on_device_grid(array.sharding, regrouped.reshape(*shape, grid.shape[-2], -1))

    return list(map(cut, arrays))
