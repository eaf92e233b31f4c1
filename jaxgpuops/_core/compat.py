"""Every private JAX import, and every difference between JAX versions, outside the kernels."""

from typing import Any

from jax._src.config import _check_vma as check_varying_axes
from jax._src.interpreters.mlir import ShapePolyLoweringState, lower_with_sharding_in_types
from jax._src.lax.lax import _convert_element_type, canonicalize_precision
from jax._src.numpy.linalg import EighResult

__all__ = [
    "EighResult",
    "canonicalize_precision",
    "check_varying_axes",
    "for_one_platform",
    "lower_with_sharding_in_types",
    "weakly_typed",
]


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
