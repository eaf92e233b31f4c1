"""Finds the user's own rules that mean something else in a thread than under `jax.vmap`."""

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import linear_util, source_info_util
from jax.extend.core import jaxpr_as_fun

from jaxgpuops._core import compat
from jaxgpuops.fusion import jaxprs
from jaxgpuops.fusion.sample import SampleFunction

# A batch size that no axis of a sample has, so that a shape shows whether it is mapped.
_TELLTALE = 1_000_003


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        held = [value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                held.append(cell.cell_contents)
        return held
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, linear_util.WrappedFun):
        return [value.f_transformed]
    if isinstance(value, jax.custom_jvp | jax.custom_vjp):
        return list(vars(value).values())
    if isinstance(value, dict):
        return list(value.values())
    return jax.tree.leaves(value, is_leaf=lambda x: x is not value)


def _closed_over(rules: Sequence[Any]) -> Iterator[Any]:
    """The tracers in their closures. Tracing each rule would find all, but slow every call."""
    seen, left = {}, list(rules)
    while left:
        if id(value := left.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, jax.core.Tracer):
            yield value
        else:
            left += _held_by(value)


def why_only_vmap(name: str, jaxpr: Any) -> str | None:
    """The primitive runs a rule only later, when most tracers are no longer valid."""
    for equation in jaxprs.walk(jaxpr):
        kind = equation.primitive.name
        if kind == "custom_vmap_call":
            where = source_info_util.summarize(equation.source_info)
            return f"{name} has a custom_vmap rule at {where}, which needs the whole batch"
        inner = equation.params.get("function")
        if isinstance(inner, SampleFunction) and (why := why_only_vmap(name, inner.jaxpr.jaxpr)):
            return why
        if kind in ("custom_jvp_call", "custom_vjp_call"):
            rules = [x for x in equation.params.values() if isinstance(x, linear_util.WrappedFun)]
            if not all(map(compat.is_being_staged, _closed_over(rules))):
                where = source_info_util.summarize(equation.source_info)
                return (
                    f"{name} has a {kind.removesuffix('_call')} rule at {where} that closes over "
                    "a mapped or differentiated value; pass that value as an argument"
                )
    return None


def _of_kind(kind: str, closed: Any) -> Iterator[Any]:
    """Those equations, and the fused calls that hold one."""
    for equation in jaxprs.walk(closed.jaxpr):
        inner = equation.params.get("function")
        holds_one = isinstance(inner, SampleFunction) and any(_of_kind(kind, inner.jaxpr))
        if holds_one or equation.primitive.name == kind:
            yield equation


def has_backward_rule(linear: Any) -> bool:
    """Of a jaxpr of tangents. JAX can transpose such a one, but can't map it."""
    return any(_of_kind("custom_lin", linear))


def _mapped(function: SampleFunction, mapped: Sequence[bool]) -> Any:
    inputs = [
        aval.update(shape=(_TELLTALE, *aval.shape)) if is_mapped else aval
        for aval, is_mapped in zip(function.jaxpr.in_avals, mapped, strict=True)
    ]
    axes = [0 if is_mapped else None for is_mapped in mapped]
    with jaxprs.sample_settings():
        return jax.make_jaxpr(jax.vmap(jaxpr_as_fun(function.jaxpr), axes))(*inputs)


def _why_shared(name: str, rules: Iterator[Any]) -> str | None:
    for equation in rules:
        results = (v.aval for v in equation.outvars if v.aval.dtype != jax.dtypes.float0)
        if not all(_TELLTALE in aval.shape for aval in results):
            where = source_info_util.summarize(equation.source_info)
            return (
                f"{name} has a custom_vjp of a shared value at {where}, whose rule needs the sum "
                "over the batch; call it outside"
            )
    return None


def why_summed_first(
    name: str, function: SampleFunction, primals: Sequence[Any], moved: Sequence[bool]
) -> str | None:
    """Where samples share a custom_vjp's result, its rule gets the sum of their cotangents."""
    for axis, size in enumerate(function.batch_shape(primals)):
        if all(mapped := [x.shape[axis] == size for x in primals]):
            continue
        with jaxprs.sample_settings():
            linear, _ = compat.jvp_jaxpr(_mapped(function, mapped), moved, False)
        if why := _why_shared(name, _of_kind("custom_lin", linear)):
            return why
    return None


def why_summed_over_devices(function: SampleFunction, operands: Sequence[Any]) -> str | None:
    """The same under shard_map, where the primitive would make every operand vary."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    if len(set(varying)) == 1 or not any(_of_kind("custom_vjp_call", function.jaxpr)):
        return None
    for axis in frozenset().union(*varying) - frozenset.intersection(*varying):
        batched = _mapped(function, [axis in axes for axes in varying])
        if why := _why_shared(function.name, _of_kind("custom_vjp_call", batched)):
            return why
    return None
