"""Calls of the primitive for some of a function's results. Its rules get it as an argument."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxgpuops._core import compat
from jaxgpuops.fusion import jaxprs
from jaxgpuops.fusion.sample import Layout, SampleFunction

Bind = Callable[..., list[jax.Array]]  # The primitive, or what stands in for it.


def spread(values: Iterable[Any], places: Sequence[bool]) -> list[Any]:
    """The reverse of `itertools.compress`, with None in the other places."""
    given = iter(values)
    return [next(given) if is_here else None for is_here in places]


def _with_closure(function: SampleFunction, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The tracers that a custom rule closes over become shared operands."""
    jaxpr, tracers = jaxprs.without_tracers(function.jaxpr)
    if not tracers:
        return function, operands
    if any(map(compat.has_escaped, tracers)):
        raise TypeError(
            f"fused_vmap can't trace {function.name}: a custom_jvp or custom_vjp rule closes over "
            "a traced value that is no longer valid. Pass that value to it as an argument."
        )
    ones, layouts = (1,) * len(function.batch_shape(operands)), (Layout(),) * len(tracers)
    function = dataclasses.replace(function, jaxpr=jaxpr, operands=function.operands + layouts)
    return function, [*operands, *(x.reshape(ones + x.shape) for x in tracers)]


def call_only(
    call: Bind,
    function: SampleFunction,
    results: Sequence[bool],
    operands: Sequence[Any],
    **how: Any,
) -> list[Any]:
    """None for each of the other results."""
    if not any(results):
        return [None] * len(results)
    function, kept = function.only(results, operands)
    function, operands = _with_closure(function, list(itertools.compress(operands, kept)))
    return spread(call(*operands, function=function, **how), results)
