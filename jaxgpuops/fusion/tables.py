"""The cotangent of a large shared table, of which each sample reads a few entries.

No thread could hold that cotangent. So each read of the table's tangent becomes an operand of its
own, and the backward function returns those operands' cotangents, with the places that were read.
It learns the places by making the same reads of a table that holds each entry's own number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var
from jax.interpreters import ad

from jaxgpuops.fusion import jaxprs
from jaxgpuops.fusion.sample import SampleFunction
from jaxgpuops.fusion.sharing import LARGEST_REPEATED

_READS = ("gather", "dynamic_slice", "slice")


class Reads(NamedTuple):
    tables: dict[int, int]  # For each table's place among the operands, how often it is read.
    operands: list[Any]  # With numbers in each table's place, and then a linear one for each read.
    linear: Any  # The function's jaxpr, of those operands.
    places: Any  # A jaxpr of the known ones, to the numbers that each read finds.


def _reads_of(jaxpr: Any, table: Var) -> list[Any]:
    """There are none unless it is only indexed, and outside every loop and branch."""
    uses = [e for e in jaxpr.eqns if any(x is table for x in e.invars)]
    is_result = any(x is table for x in jaxpr.outvars)
    return [] if is_result or any(e.primitive.name not in _READS for e in uses) else uses


def _of_numbers(variable: Var) -> Var:
    return Var(variable.aval.update(dtype=np.dtype(np.int32), weak_type=False))


def _finding_places(params: dict[str, Any]) -> dict[str, Any]:
    """A read out of bounds finds -1 if JAX's transpose drops its term, as all but "clip" do."""
    if params.get("mode", lax.GatherScatterMode.CLIP) == lax.GatherScatterMode.CLIP:
        return params
    return params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": -1}


def separate(function: SampleFunction, operands: Sequence[Any], batch: Any) -> Reads | None:
    """Of the linear operands that are large and shared. In a batch of one, any may be."""
    large = {
        i: variable
        for i, (x, variable) in enumerate(zip(operands, function.jaxpr.jaxpr.invars, strict=True))
        if ad.is_undefined_primal(x) and (x.aval.shape[: len(batch)] != batch or batch[-1:] == (1,))
        if variable.aval.size > LARGEST_REPEATED and x.aval.size < 2**31
    }
    if not large:
        return None
    closed = jaxprs.inlined(
        function.jaxpr, lambda call: any(x is v for x in call.invars for v in large.values())
    )
    jaxpr, inputs, operands = closed.jaxpr, list(closed.jaxpr.invars), list(operands)
    tables = {i: reads for i, table in large.items() if (reads := _reads_of(jaxpr, table))}
    if not tables:
        return None

    numbered = {}  # By the variable that the read gave.
    for i, reads in tables.items():
        aval, inputs[i] = operands[i].aval, _of_numbers(inputs[i])
        operands[i] = jnp.arange(aval.size, dtype=np.int32).reshape(aval.shape)
        for read in reads:
            (result,) = read.outvars
            numbered[result] = read.replace(
                invars=[inputs[i], *read.invars[1:]],
                outvars=[_of_numbers(result)],
                params=_finding_places(read.params),
            )
            each = jax.core.ShapedArray((*batch, *result.aval.shape), result.aval.dtype)
            operands.append(ad.UndefinedPrimal(each))
    equations = [numbered.get(next(iter(e.outvars), None), e) for e in jaxpr.eqns]

    def with_results(outputs: Sequence[Any], kept: list[bool]) -> tuple[Any, list[bool]]:
        constants = jaxprs.constants_of(closed)
        whole = jaxprs.assemble(closed, constants, [*inputs, *numbered], equations, outputs)
        return jaxprs.pruned(whole, [True] * len(outputs), kept)

    known = [not ad.is_undefined_primal(x) for x in operands]
    places, needed = with_results([read.outvars[0] for read in numbered.values()], known)
    if needed != known:  # An index comes from a call that also takes a tangent.
        return None
    linear, _ = with_results(jaxpr.outvars, [True] * len(operands))
    return Reads({i: len(reads) for i, reads in tables.items()}, operands, linear, places)
