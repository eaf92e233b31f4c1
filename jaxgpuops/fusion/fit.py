"""Compiles a sample function for one thread, or says why it doesn't fit in one."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import source_info_util

from jaxgpuops._core.eager.cache import Cache
from jaxgpuops._core.routines import ROUTINES
from jaxgpuops.fusion import jaxprs
from jaxgpuops.fusion.sample import Layout, SampleFunction
from pallas_kernels.fusion import demand, late_reads
from pallas_kernels.fusion.problem import Batched, Problem, operand_name
from pallas_kernels.team.compiler.program import Block
from pallas_kernels.team.compiler.stored import Stored
from pallas_kernels.team.compiler.translate import Translator, Unsupported

# Past these a kernel may take 10 s to compile. The registers that a thread lacks spill to memory.
MOST_REGISTERS = 400
MOST_INSTRUCTIONS = 16_000
# These refuse a hopeless function quickly. They count repeated and unused elements too.
MOST_ELEMENTS = 200_000  # In all of its arrays, as traced.
MOST_TRANSLATED = 64_000

_MEND = "map over smaller samples, or move that step out of the function"


@dataclasses.dataclass(frozen=True)
class Compiled:
    body: Block
    demand: demand.Demand


_compiled = Cache[Compiled | str](256)


def compile_for_thread(function: SampleFunction) -> Compiled | str:
    # With its place in the source, since the words name the user's line.
    key = function, function.jaxpr.jaxpr.debug_info.func_src_info
    return function.refusal or _compiled.get(key) or _compiled.add(key, _compile(function))


def _line(source: Any) -> str:
    line = source_info_util.summarize(source) if source else ""
    return line and f" at {line}"


def _elements(equation: Any) -> Any:
    """That an equation computes. A call or a new shape may only pass on a table."""
    computing = (
        e for e in jaxprs.with_inner(equation) if e.primitive.name not in ("jit", "reshape")
    )
    return sum(v.aval.size * _terms(e) for e in computing for v in e.outvars)


def _terms(equation: Any) -> Any:
    """Of each of its results."""
    if equation.primitive.name != "dot_general":
        return 1
    (summed, _), _ = equation.params["dimension_numbers"]
    return math.prod(equation.invars[0].aval.shape[axis] for axis in summed)


def _compile(function: SampleFunction) -> Compiled | str:
    name, jaxpr = function.name, function.jaxpr.jaxpr
    sizes = [(_elements(equation), equation.source_info) for equation in jaxpr.eqns]
    total = sum(size for size, _ in sizes)
    if not all(isinstance(n, int) for n in (total, *(v.aval.size for v in jaxpr.invars))):
        return f"{name} has a sample of symbolic size; only the batch may be symbolic"
    if total > MOST_ELEMENTS:
        where = _line(max(sizes, key=lambda pair: pair[0])[1])
        return f"{name} computes {total} values for a sample, most of them{where}; {_MEND}"
    stored = [
        Stored(operand_name(i), v.aval.size, v.aval.dtype) for i, v in enumerate(jaxpr.invars)
    ]
    try:
        with jaxprs.sample_settings():
            body = Translator(name, ROUTINES, MOST_TRANSLATED).body(
                jaxpr, function.jaxpr.consts, stored
            )
    except Unsupported as error:
        return str(error).removesuffix(".")
    body = late_reads.in_branches(body)
    needs = demand.estimate(body)
    if needs.registers > MOST_REGISTERS:
        return (
            f"{name} holds about {needs.registers} words{_line(needs.fullest)}, and a thread may "
            f"hold {MOST_REGISTERS}; {_MEND}"
        )
    if needs.instructions > MOST_INSTRUCTIONS:
        return (
            f"{name} takes about {needs.instructions} instructions, most of them"
            f"{_line(needs.longest)}, and a thread may have {MOST_INSTRUCTIONS}; {_MEND}"
        )
    return Compiled(body, needs)


def problem_of(operands: Sequence[Any], function: SampleFunction) -> Problem | str:
    compiled, batch = compile_for_thread(function), function.batch_shape(operands)
    if isinstance(compiled, str):
        return compiled

    def batched(x: Any, layout: Layout) -> Batched:
        # Past 2^31 elements, an index within a sample would overflow when it meets the stride.
        batch_last = layout.batch_last and bool(batch) and x.size < 2**31
        size = math.prod(x.shape[len(batch) :])
        return Batched(x.shape[: len(batch)], size, np.dtype(x.dtype), batch_last)

    return Problem(
        function.name,
        compiled.body,
        compiled.demand,
        batch,
        tuple(map(batched, operands, function.operands)),
        tuple(map(batched, function.result_types(operands), function.results)),
    )
