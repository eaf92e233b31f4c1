"""Primitives that exist for their derivative rules. Their values are plain lax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, xla

from jaxgpuops._core import batch_rule, compat, sharding, wide
from jaxgpuops._core.routines import ROUTINES


def define(
    name: str,
    compute: Callable[..., Sequence[jax.Array]],
    result_types: Callable[..., Sequence[Any]],
    jvp: Callable[..., tuple[Sequence[jax.Array], Sequence[Any]]],
    transpose: Callable[..., Sequence[Any]],
    drop_dead_code: Callable[[list[bool], Any], tuple[list[bool], Any]] | None = None,
    needs_x64: bool = False,
) -> Callable[..., list[jax.Array]]:
    """A function of arrays that share their leading batch axes, and of static keywords.

    The rules are JAX's own kind, so unlike an `Operation`'s they see which cotangents are absent.
    """
    primitive = Primitive(f"jaxgpuops_{name}")
    primitive.multiple_results = True

    def bind(*operands: jax.Array, **params: Any) -> list[jax.Array]:
        return primitive.bind(*sharding.vary_alike(operands), **params)

    def lower(ctx: Any, *operands: Any, **params: Any) -> list[Any]:
        if needs_x64 and not jax.config.jax_enable_x64:
            with jax.enable_x64(True):
                return lower(wide.with_wide_sizes(ctx), *operands, **params)
        return sharding.lower_unsharded(functools.partial(compute, **params), ctx, operands)

    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)
    batch_rule.register(primitive, bind)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    if drop_dead_code:
        compat.register_dce_rule(primitive, drop_dead_code)
    mlir.register_lowering(primitive, lower)
    ROUTINES[primitive.name] = compute
    return bind
