"""Primitives that exist for their derivative rules. Their values are plain lax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, xla

from jaxgpuops._core import batch_rule, compat, sharding, wide
from jaxgpuops._core.operation import without_rule_params
from jaxgpuops._core.routines import ROUTINES


def define(
    name: str,
    compute: Callable[..., Sequence[jax.Array]],
    result_types: Callable[..., Sequence[Any]],
    jvp: Callable[..., tuple[Sequence[jax.Array], Sequence[Any]]],
    transpose: Callable[..., Sequence[Any]] | None = None,
    drop_dead_code: Callable[[list[bool], Any], tuple[list[bool], Any]] | None = None,
    needs_x64: bool = False,
    routine: Callable[..., Sequence[jax.Array]] | None = None,
    varies_alike: bool = True,
) -> Callable[..., list[jax.Array]]:
    """A function of arrays that share their leading batch axes, and of static keywords.

    The rules are JAX's own kind, so an absent tangent or cotangent is an `ad.Zero`.
    In one thread of a kernel, a `routine` takes the place of `compute`. Under shard_map the
    operands are made to vary over the same axes, unless `varies_alike` is off.
    """
    primitive = Primitive(f"jaxgpuops_{name}")
    primitive.multiple_results = True

    def bind(*operands: jax.Array, **params: Any) -> list[jax.Array]:
        alike = sharding.vary_alike(operands) if varies_alike else operands
        return primitive.bind(*alike, **params)

    def run_eagerly(*operands: jax.Array, **params: Any) -> list[jax.Array]:
        return xla.apply_primitive(primitive, *operands, **without_rule_params(params))

    def lower(ctx: Any, *operands: Any, **params: Any) -> list[Any]:
        dtypes = (aval.dtype for aval in ctx.avals_in)
        if (needs_x64 and not jax.config.jax_enable_x64) or wide.are_narrowed(*dtypes):
            with jax.enable_x64(True):
                return lower(wide.with_wide_sizes(ctx), *operands, **params)
        return sharding.lower_unsharded(functools.partial(compute, **params), ctx, operands)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(result_types)
    batch_rule.register(primitive, bind)
    ad.primitive_jvps[primitive] = jvp
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    if drop_dead_code:
        compat.register_dce_rule(primitive, drop_dead_code)
    mlir.register_lowering(primitive, lower)
    ROUTINES[primitive.name] = routine or compute
    return bind


def nonzero(tangents: Sequence[Any]) -> list[jax.Array | None]:
    """With None for each symbolic zero."""
    zeros = ad.Zero, jax.custom_derivatives.SymbolicZero
    return [
        None if isinstance(t, zeros) or jax.typeof(t).dtype == jax.float0 else t for t in tangents
    ]


def partial_jvp(
    f: Callable[..., Any], primals: Sequence[jax.Array], tangents: Sequence[jax.Array | None]
) -> tuple[Any, Any]:
    """`jax.jvp` in the arguments whose tangent isn't None. A zero could meet an infinite slope."""
    moved = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}

    def of_moved(values: dict[int, jax.Array]) -> Any:
        return f(*(values.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moved, ({i: primals[i] for i in moved},), (moved,))
