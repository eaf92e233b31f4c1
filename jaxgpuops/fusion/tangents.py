"""The tangents of a fused call, which are a call of the same primitive on another function.

That call takes the operands themselves and computes the function again, so nothing else is saved
for the backward pass.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
from jax.interpreters import ad

from jaxgpuops._core.choice import Implementation
from jaxgpuops.fusion import jaxprs
from jaxgpuops.fusion.calls import Call, call_only, spread
from jaxgpuops.fusion.sample import SampleFunction


def jvp(
    call: Call,
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    *,
    function: SampleFunction,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    results = call(*primals, function=function, implementation=implementation)
    moved = [tangent is not None for tangent in tangents]
    with jaxprs.sample_settings():
        jaxpr, moves = ad.jvp_jaxpr(function.jaxpr, moved, False)
    both = dataclasses.replace(
        function,
        name=_derivative_name(function.name),
        jaxpr=jaxpr,
        of_batch=None,
        operands=(*function.operands, *itertools.compress(function.operands, moved)),
        results=(*function.results, *itertools.compress(function.results, moves)),
    )
    operands = *primals, *itertools.compress(tangents, moved)
    wanted = [False] * len(results) + [True] * sum(moves)
    derivatives = call_only(call, both, wanted, operands, implementation=implementation)
    return results, spread(derivatives[len(results) :], moves)


def _derivative_name(name: str) -> str:
    return name if name.startswith("the derivative of ") else f"the derivative of {name}"
