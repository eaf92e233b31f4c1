"""Calls of the primitive for some of a function's results. Its rules get it as an argument."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxgpuops.fusion.sample import SampleFunction

Call = Callable[..., list[jax.Array]]


def spread(values: Iterable[Any], places: Sequence[bool]) -> list[Any]:
    """The reverse of `itertools.compress`, with None in the other places."""
    given = iter(values)
    return [next(given) if is_here else None for is_here in places]


def call_only(
    call: Call,
    function: SampleFunction,
    results: Sequence[bool],
    operands: Sequence[Any],
    **how: Any,
) -> list[Any]:
    """None for each of the other results."""
    if not any(results):
        return [None] * len(results)
    function, kept = function.only(results, operands)
    return spread(call(*itertools.compress(operands, kept), function=function, **how), results)
