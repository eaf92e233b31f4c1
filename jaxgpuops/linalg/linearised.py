"""The first derivative of a tiny decomposition, in a form that one thread runs in either mode.

Two primitives stand for the tangents of its factors and for their transpose. XLA and any further
derivative get a rule's general `tangents`, and a thread gets its shorter ways.

Both take the matrix, its factors, any more operands of the rule, and then their linear operands.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import lax
from jax.interpreters import ad

from jaxgpuops._core import rule_primitive
from jaxgpuops.fusion.some_results import spread

Arrays = Sequence[jax.Array]
Wanted = Sequence[bool]  # Whether each factor has a tangent or a cotangent.


class Rule(Protocol):
    """A hashable value. `fixed` is the operands that are not linear."""

    def tangents(self, fixed: Arrays, da: jax.Array, wanted: Wanted) -> Arrays:
        """Of the wanted factors alone."""

    def tangents_in_thread(self, fixed: Arrays, da: jax.Array, wanted: Wanted) -> Arrays: ...

    def gradient_in_thread(self, fixed: Arrays, cotangents: Sequence[Any]) -> jax.Array:
        """The cotangent of a factor that isn't used is None."""


def tangents(rule: Rule, wanted: Wanted, *operands: jax.Array) -> list[jax.Array]:
    """`rule.tangents`. The last operand is the matrix's tangent."""
    return _forward(*operands, rule=rule, wanted=tuple(wanted))


def gradient(rule: Rule, fixed: Arrays, cotangents: Sequence[Any]) -> jax.Array:
    """The transpose of `rule.tangents`."""
    wanted = [c is not None for c in cotangents]
    transpose = jax.linear_transpose(lambda da: list(rule.tangents(fixed, da, wanted)), fixed[0])
    return transpose(list(itertools.compress(cotangents, wanted)))[0]


def _tangents(*operands: jax.Array, rule: Rule, wanted: Wanted) -> Arrays:
    return list(rule.tangents(operands[:-1], operands[-1], wanted))


def _tangents_in_thread(*operands: jax.Array, rule: Rule, wanted: Wanted) -> Arrays:
    return list(rule.tangents_in_thread(operands[:-1], operands[-1], wanted))


def _fixed_and_cotangents(operands: Arrays, wanted: Wanted) -> tuple[Arrays, Sequence[Any]]:
    return operands[: -sum(wanted)], spread(operands[-sum(wanted) :], wanted)


def _gradient(*operands: jax.Array, rule: Rule, wanted: Wanted) -> Arrays:
    return [gradient(rule, *_fixed_and_cotangents(operands, wanted))]


def _gradient_in_thread(*operands: jax.Array, rule: Rule, wanted: Wanted) -> Arrays:
    return [rule.gradient_in_thread(*_fixed_and_cotangents(operands, wanted))]


def _for_each_matrix(routine: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """A user's sample may hold several."""

    def mapped(*operands: jax.Array, **params: Any) -> Arrays:
        if operands[0].ndim == 2:
            return routine(*operands, **params)
        return lax.map(lambda each: mapped(*each, **params), operands)

    return mapped


def _expanded(compute: Callable[..., Arrays]) -> Callable[..., Any]:
    def jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> Any:
        f = functools.partial(compute, **params)
        return rule_primitive.partial_jvp(f, primals, rule_primitive.nonzero(tangents))

    return jvp


def _transpose_tangents(
    cotangents: Sequence[Any], *operands: Any, rule: Rule, wanted: Wanted
) -> list[Any]:
    given = [c for c in cotangents if type(c) is not ad.Zero]
    if not given:
        return [None] * len(operands)
    used = tuple(c is not None and type(c) is not ad.Zero for c in spread(cotangents, wanted))
    return [None] * (len(operands) - 1) + _backward(*operands[:-1], *given, rule=rule, wanted=used)


def _transpose_gradient(
    cotangents: Sequence[Any], *operands: Any, rule: Rule, wanted: Wanted
) -> list[Any]:
    if type(cotangents[0]) is ad.Zero:
        return [None] * len(operands)
    fixed = operands[: -sum(wanted)]
    results = [None] * len(fixed) + _forward(*fixed, cotangents[0], rule=rule, wanted=wanted)
    return [
        r if ad.is_undefined_primal(x) else None for r, x in zip(results, operands, strict=True)
    ]


_forward = rule_primitive.define(
    "factor_tangents",
    _tangents,
    lambda a, *factors, rule, wanted: list(itertools.compress(factors, wanted)),
    _expanded(_tangents),
    _transpose_tangents,
    routine=_for_each_matrix(_tangents_in_thread),
)
_backward = rule_primitive.define(
    "factor_gradient",
    _gradient,
    lambda a, *_, **__: [a.update(weak_type=False)],
    _expanded(_gradient),
    _transpose_gradient,
    routine=_for_each_matrix(_gradient_in_thread),
)
