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


def _has_backward_rule(equation: Any) -> bool:
    """Such a rule needn't be linear, and `jax.vmap` gives it the sum of the samples' cotangents."""
    return any(e.primitive.name == "custom_vjp_call" for e in jaxprs.with_inner(equation))


def _is_for_all_samples(equation: Any) -> bool:
    """Whether it is computed ahead, if it reads no sample."""
    return any(map(_is_large, equation.invars)) or _has_backward_rule(equation)


def split(closed: Any, mapped: int) -> Split:
    """The first `mapped` inputs differ between samples."""
    varies = [any(needed[:mapped]) for needed in jaxprs.needs(closed)]
    closed = jaxprs.inlined(closed, _is_for_all_samples)
    jaxpr, constants = closed.jaxpr, jaxprs.constants_of(closed)
    varying: set[Var] = set(jaxpr.invars[:mapped])
    ahead, own = list(jaxpr.invars[mapped:]), []
    for equation in jaxpr.eqns:
        inputs = [v for v in equation.invars if not isinstance(v, Literal)]
        if not varying.isdisjoint(inputs):
            varying.update(equation.outvars)
        elif _is_for_all_samples(equation) or any(map(_is_far_too_large, equation.outvars)):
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
