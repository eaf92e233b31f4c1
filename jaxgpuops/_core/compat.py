"""Every private JAX import, and every difference between JAX versions, outside the kernels."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

# Lowering a kernel would import this, which adds a setting to the key of every jit cache. All that
# was compiled before, and that kernel too, would then be compiled again.
import jax.experimental.pallas.fuser
import numpy as np
from jax._src.array import ArrayImpl as ConcreteArray
from jax._src.config import _check_vma as check_varying_axes
from jax._src.config import debug_infs, debug_nans, disable_jit, trace_context
from jax._src.core import extend_axis_env_nd, trace_ctx, trace_state_clean
from jax._src.interpreters.ad import jvp_jaxpr
from jax._src.interpreters.mlir import ShapePolyLoweringState, lower_with_sharding_in_types
from jax._src.interpreters.partial_eval import DynamicJaxprTracer, custom_staging_rules
from jax._src.lax.lax import _convert_element_type, canonicalize_precision
from jax._src.lax.linalg import geqrf_p
from jax._src.lib import xla_client
from jax._src.numpy.linalg import EighResult, QRResult, SlogdetResult, SVDResult
from jax._src.sharding_impls import GSPMDSharding, ShardingContext
from jax._src.util import register_cache, weakref_lru_cache
from jax.extend import backend
from jax.extend.mlir import ir
from jax.interpreters import partial_eval

__all__ = [
    "ConcreteArray",
    "DynamicJaxprTracer",
    "EighResult",
    "QRResult",
    "SVDResult",
    "SlogdetResult",
    "canonicalize_precision",
    "check_varying_axes",
    "custom_staging_rules",
    "device_grid",
    "enclosing_traces",
    "extend_axis_env_nd",
    "for_one_platform",
    "geqrf_p",
    "has_escaped",
    "is_being_staged",
    "is_kept_by_caller",
    "jvp_jaxpr",
    "lower_with_sharding_in_types",
    "on_device_grid",
    "register_cache",
    "register_dce_rule",
    "runs_eagerly",
    "trace_context",
    "uses_shardy",
    "weakly_typed",
    "weakref_lru_cache",
    "with_devices",
]

_MANUAL, _REPLICATED = xla_client.OpSharding.Type.MANUAL, xla_client.OpSharding.Type.REPLICATED


def runs_eagerly() -> bool:
    """Whether this is outside every transformation, and no setting asks to see each step."""
    return trace_state_clean() and not (disable_jit.value or debug_nans.value or debug_infs.value)


def enclosing_traces(trace: Any) -> Iterator[Any]:
    """This one, and then each that it lies within."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def has_escaped(tracer: Any) -> bool:
    """Whether the transformation that made it has ended."""
    if not isinstance(tracer, DynamicJaxprTracer):
        return not tracer._trace.is_valid()
    # JAX leaves the trace of a finished jaxpr marked as valid.
    return all(trace is not tracer._trace for trace in enclosing_traces(trace_ctx.trace))


def is_being_staged(tracer: Any) -> bool:
    """Whether it belongs to a `jit`, a loop or the like that is still being traced."""
    return isinstance(tracer, DynamicJaxprTracer) and not has_escaped(tracer)


def weakly_typed(x: Any) -> Any:
    return _convert_element_type(x, x.dtype, weak_type=True)


def for_one_platform(ctx: Any, platform: str) -> Any:
    """A lowering context without an export's hidden arguments: its platform and symbolic sizes.

    Their type follows the x64 setting, which a kernel changes, and a kernel has no use for them.
    """
    if not ctx.dim_var_values:
        return ctx
    module = ctx.module_context.replace(
        platforms=(platform,),
        shape_poly_state=ShapePolyLoweringState((), (platform,)),
        cached_primitive_lowerings={},
        lowering_cache={},
    )
    return ctx.replace(module_context=module, platforms=None, dim_var_values=())


def is_kept_by_caller(value: Any) -> bool:
    """Whether a lowered value is an argument of the whole program, and not a donated one."""
    if not isinstance(value.owner, ir.Block):
        return False
    function: Any = value.owner.owner.attributes
    if "sym_name" not in function or function["sym_name"].value != "main":
        return False
    place = ir.BlockArgument(value).arg_number
    attributes = function["arg_attrs"][place] if "arg_attrs" in function else ()
    return "tf.aliasing_output" not in attributes and "jax.buffer_donor" not in attributes


def register_dce_rule(primitive: Any, rule: Callable[[list[bool], Any], Any]) -> None:
    """Of the used results and the equation. JAX 0.12 passes more between those two."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def uses_shardy() -> bool:
    """And not GSPMD, the older partitioner, which JAX is retiring along with this option."""
    return getattr(jax.config, "jax_use_shardy_partitioner", True)


def with_devices(ctx: Any, count: int) -> Any:
    """A lowering context in which `custom_partitioning` works. Of its devices, it needs the count.

    Asking jit for the real ones would make it refuse abstract meshes, and programs with two meshes.
    """
    devices = ShardingContext(count, (backend.get_default_device(),) * count)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=devices))


def device_grid(sharding: Any, ndim: int) -> np.ndarray:
    """The devices' numbers, by (*place along each axis, shard of a shard_map, copy)."""
    hlo = sharding._to_xla_hlo_sharding(ndim)
    if not hlo.is_tiled() or hlo.is_manual():
        shape = (-1, 1) if hlo.is_manual() else (1, -1)
        return np.arange(sharding.num_devices).reshape(*[1] * ndim, *shape)
    grid = np.reshape(hlo.tile_assignment_devices(), hlo.tile_assignment_dimensions())
    if _MANUAL not in hlo.subgroup_types():
        return grid.reshape(*grid.shape[:ndim], 1, -1)
    grid = np.moveaxis(grid, ndim + hlo.subgroup_types().index(_MANUAL), ndim)
    return grid.reshape(*grid.shape[: ndim + 1], -1)


def on_device_grid(like: Any, grid: np.ndarray) -> Any:
    """The reverse of `device_grid`."""
    hlo = xla_client.HloSharding.subgroup_with_device_ordering(grid, [_MANUAL, _REPLICATED])
    return GSPMDSharding(like._device_assignment, hlo)
