"""Turns a traced call into one jitted program, which calls that differ only in constants share.

Constants become arguments, as they are when JAX runs one primitive at a time. So a new `sigma`, or
any other number that a public function works with on the host, compiles nothing.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from jaxgpuops._core import compat
from jaxgpuops._core.eager.cache import Cache
from jaxgpuops._core.operation import without_rule_params

MOST_CONSTANTS = 2**14

_programs = Cache[Callable[..., Any]](4096)


def record(
    name: str, function: Callable[..., Any], operands: Sequence[Any]
) -> tuple[Callable[..., Any], list[jax.Array]] | None:
    """A program and constants for which program(*constants, *operands) is function(*operands).

    None if a result is not computed: a program would copy an operand, or make a number an array.
    None too if the constants are too large to keep on the device.
    None too if the call has effects, since its callbacks belong to this call alone.
    """
    traced, results = jax.make_jaxpr(function, return_shape=True)(*operands)
    if traced.effects:
        return None
    computed = {variable for equation in traced.jaxpr.eqns for variable in equation.outvars}
    if any(isinstance(x, Literal) or x not in computed for x in traced.jaxpr.outvars):
        return None
    jaxpr, values = without_literals(traced)
    if sum(map(np.size, values)) > MOST_CONSTANTS:
        return None
    structure, avals = jax.tree.structure(results), [v.aval for v in jaxpr.invars[: len(values)]]

    def program(*arguments: Any) -> Any:
        arrays = jax.tree.leaves(arguments)
        for i, aval in enumerate(avals):
            arrays[i] = compat.weakly_typed(arrays[i]) if aval.weak_type else arrays[i]
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, [], *arrays))

    program.__name__ = program.__qualname__ = name  # For profiles and logs.
    key = name, structure, len(values), _outline(jaxpr)
    constants = [np.array(x, aval.dtype) for x, aval in zip(values, avals, strict=True)]
    return _programs.get(key) or _programs.add(key, jax.jit(program)), jax.device_put(constants)


def without_literals(traced: Any) -> tuple[Any, list[Any]]:
    """A jaxpr whose first inputs stand for the constants, and their values."""
    jaxpr = traced.jaxpr
    constants = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    used: dict[Var, Any] = {}

    def variable(atom: Any) -> Var:
        if isinstance(atom, Literal):
            used[new := Var(atom.aval)] = atom.val
            return new
        if atom in constants:
            used[atom] = constants[atom]
        return atom

    equations = [e.replace(invars=list(map(variable, e.invars))) for e in jaxpr.eqns]
    outputs = list(map(variable, jaxpr.outvars))
    info = jaxpr.debug_info.with_unknown_names()
    inputs = [*used, *jaxpr.invars]
    return Jaxpr([], inputs, outputs, equations, jaxpr.effects, info), list(used.values())


def _outline(jaxpr: Any) -> Hashable:
    """Equal for two jaxprs that bind the same primitives to the same variables."""
    variables = [*jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars)]
    number = {variable: i for i, variable in enumerate(variables)}.__getitem__

    def step(equation: Any) -> Hashable:
        params: Hashable = tuple(without_rule_params(equation.params).items())
        if equation.primitive.name == "custom_jvp_call":  # A program is never differentiated.
            inner, values = without_literals(equation.params["call_jaxpr"])
            params = params if values else _outline(inner)
        return equation.primitive, params, tuple(map(number, equation.invars))

    avals = tuple(variable.aval for variable in variables)
    return avals, tuple(map(step, jaxpr.eqns)), tuple(map(number, jaxpr.outvars))
