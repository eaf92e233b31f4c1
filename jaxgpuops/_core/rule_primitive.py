"""Primitives that exist for their derivative rules. Their values are plain lax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxgpuops._core import compat, sharding


def define(
    name: str,
    compute: Callable[..., Sequence[jax.Array]],
    result_types: Callable[..., Sequence[Any]],
    jvp: Callable[..., tuple[Sequence[jax.Array], Sequence[Any]]],
    transpose: Callable[..., Sequence[Any]],
    drop_dead_code: Callable[[list[bool], Any], tuple[list[bool], Any]] | None = None,
) -> Callable[..., list[jax.Array]]:
    """A function of arrays that share their leading batch axes, and of static keywords.

    The rules are JAX's own kind, so unlike an `Operation`'s they see which cotangents are absent.
    """
    primitive = Primitive(f"jaxgpuops_{name}")
    primitive.multiple_results = True

    def bind(*operands: jax.Array, **params: Any) -> list[jax.Array]:
        return primitive.bind(*sharding.vary_alike(operands), **params)

    def batch(
        axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], /, **params: Any
    ) -> tuple[list[jax.Array], list[int | None]]:
        mapped = any(dim is not None for dim in dims)
        if mapped:
            operands = [
                batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
                for x, dim in zip(operands, dims, strict=True)
            ]
        results = bind(*operands, **params)
        return results, [0 if mapped else None] * len(results)

    def lower(ctx: Any, *operands: Any, **params: Any) -> list[Any]:
        return sharding.lower_unsharded(functools.partial(compute, **params), ctx, operands)

    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)
    batching.fancy_primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    if drop_dead_code:
        compat.register_dce_rule(primitive, drop_dead_code)
    mlir.register_lowering(primitive, lower)
    return bind
