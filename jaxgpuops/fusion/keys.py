"""Typed random keys pass into and out of the primitive as their data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxgpuops.fusion import jaxprs
from jaxgpuops.fusion.sample import Layout, SampleFunction
from pallas_kernels.team.compiler.random_bits import is_key


def unwrapped(values: Sequence[Any]) -> list[Any]:
    return [jax.random.key_data(x) if is_key(jax.typeof(x).dtype) else x for x in values]


def wrapped(values: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    return [
        jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(aval.dtype) else x
        for x, aval in zip(values, avals, strict=True)
    ]


def on_data(function: SampleFunction) -> SampleFunction:
    """The same function, which takes and returns the data of its keys."""
    inputs, outputs = function.jaxpr.in_avals, function.jaxpr.out_avals
    if not any(is_key(aval.dtype) for aval in (*inputs, *outputs)):
        return function

    def of_data(*data: Any) -> list[Any]:
        return unwrapped(jaxpr_as_fun(function.jaxpr)(*wrapped(data, inputs)))

    def layouts(old: Sequence[Layout], avals: Sequence[Any]) -> tuple[Layout, ...]:
        """A key's two words come after any batch axis."""
        return tuple(Layout() if is_key(a.dtype) else x for x, a in zip(old, avals, strict=True))

    with jaxprs.sample_settings():
        jaxpr = jax.make_jaxpr(of_data)(*jax.make_jaxpr(unwrapped)(inputs).out_avals)
    operands, results = layouts(function.operands, inputs), layouts(function.results, outputs)
    return dataclasses.replace(function, jaxpr=jaxpr, operands=operands, results=results)
