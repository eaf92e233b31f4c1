"""These kernels overwrite their first operand, and so gain nothing where XLA must copy that."""

import functools
from typing import Any

from jax.interpreters import mlir

from jaxgpuops._core import compat
from jaxgpuops._core.operation import Operation
from jaxgpuops._core.primitive import OperationPrimitive, define
from jaxgpuops._core.sharding import division


def define_in_place(operation: Operation) -> OperationPrimitive:
    # Only an uncached rule sees where its operands come from. Its twin's rules stay cached.
    primitive, twin = OperationPrimitive(operation), define(operation)
    mlir.register_lowering(primitive, functools.partial(_lower, twin), cacheable=False)
    return primitive


def _lower(twin: OperationPrimitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    """XLA would copy an argument that the caller keeps, so "auto" then takes the reference."""
    is_shard = division.is_called_back(ctx.module_context.axis_context)  # Its own whole program.
    if (
        params["implementation"] == "auto"
        and not is_shard
        and compat.is_kept_by_caller(operands[0])
    ):
        params["implementation"] = "reference"
    return mlir.lower_fun(functools.partial(twin.bind, **params))(ctx, *operands)
