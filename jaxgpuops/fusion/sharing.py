"""Splits a traced function into the work that all samples share, and each sample's own.

Only large shared arrays are computed ahead. A launch costs more than repeating a little in each
thread, and a shared table that is scaled or reshaped must not come into registers for that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal, Var

from jaxgpuops.fusion import jaxprs

LARGEST_REPEATED = 64  # Elements of a shared array that each thread may work on.


class Split(NamedTuple):
    shared: Any  # A jaxpr of the unmapped inputs: what `own` takes, then the unmapped results.
    own: Any  # A jaxpr of the mapped inputs and then of those, to the mapped results.
    varies: list[bool]  # Whether each result is mapped.


def _is_large(atom: Any) -> bool:
    return not isinstance(atom.aval.size, int) or atom.aval.size > LARGEST_REPEATED


def split(closed: Any, mapped: int) -> Split:
    """The first `mapped` inputs differ between samples."""
    count = range(len(closed.out_avals))
    varies = [any(jaxprs.pruned(closed, [i == j for j in count])[1][:mapped]) for i in count]
    closed = jaxprs.inlined(closed, lambda call: any(map(_is_large, call.invars)))
    jaxpr, constants = closed.jaxpr, jaxprs.constants_of(closed)
    varying: set[Var] = set(jaxpr.invars[:mapped])
    ahead, own = list(jaxpr.invars[mapped:]), []
    for equation in jaxpr.eqns:
        inputs = [v for v in equation.invars if not isinstance(v, Literal)]
        if not varying.isdisjoint(inputs):
            varying.update(equation.outvars)
        elif any(map(_is_large, inputs)) or any(_is_far_too_large(v) for v in equation.outvars):
            ahead += equation.outvars
            continue
        own.append(equation)
    outputs: Sequence[Any] = jaxpr.outvars
    whole = jaxprs.assemble(closed, constants, [*jaxpr.invars[:mapped], *ahead], own, outputs)
    own_jaxpr, used = jaxprs.pruned(whole, varies, [i < mapped for i in range(mapped + len(ahead))])
    passed = [v for v, is_used in zip(ahead, used[mapped:], strict=True) if is_used]
    outputs = [*passed, *(v for v, is_own in zip(outputs, varies, strict=True) if not is_own)]
    whole = jaxprs.assemble(closed, constants, jaxpr.invars, jaxpr.eqns, outputs)
    kept = [i >= mapped for i in range(len(jaxpr.invars))]
    return Split(jaxprs.pruned(whole, [True] * len(outputs), kept)[0], own_jaxpr, varies)


def _is_far_too_large(variable: Any) -> bool:
    """A broadcast costs a thread nothing, but a table made on the spot does."""
    return not isinstance(variable.aval.size, int) or variable.aval.size > 16 * LARGEST_REPEATED
