"""Sums in 64 bits where they are needed, whatever `jax_enable_x64` says.

Such values live only between a public function's arguments and its result.
"""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

_WIDE_TYPES = frozenset(np.dtype(name) for name in ("int64", "uint64", "float64", "complex128"))


def is_wide(dtype: np.dtype) -> bool:
    return dtype in _WIDE_TYPES


def is_wide_integer(dtype: np.dtype) -> bool:
    """Whether it has more bits than float32 holds."""
    return dtype.kind in "iu" and dtype.itemsize >= 4


def are_narrowed(*dtypes: np.dtype) -> bool:
    """Whether jnp would now narrow any of these."""
    return not jax.config.jax_enable_x64 and not _WIDE_TYPES.isdisjoint(dtypes)


def enabled_for(*dtypes: np.dtype) -> contextlib.AbstractContextManager[None]:
    """Turns 64-bit types on if these need them."""
    return jax.enable_x64(True) if are_narrowed(*dtypes) else contextlib.nullcontext()


def with_wide_sizes(ctx: Any) -> Any:
    """A lowering context whose export passes its platform and symbolic sizes as 64-bit types do."""
    if not ctx.dim_var_values:
        return ctx
    scalar = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
    sizes = [stablehlo.convert(scalar, size) for size in ctx.dim_var_values]
    # What was lowered before takes them in 32 bits.
    module = ctx.module_context.replace(cached_primitive_lowerings={}, lowering_cache={})
    return ctx.replace(module_context=module, dim_var_values=sizes)
