"""Gives factors that were computed with no derivatives a rule for them, to any order.

`custom_jvp` won't do: `scan` inlines it as it hoists constants, and a second derivative would then
take the factors for constants.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxgpuops._core import rule_primitive

Rule = Callable[..., Sequence[jax.Array]]


def followed(
    rule: Rule, a: jax.Array, values: Sequence[jax.Array], *constants: Any
) -> list[jax.Array]:
    """`values` as a function of `a`, with the tangents `rule(a, da, that function, *constants)`.

    The constants are pytrees with no derivatives. Every array has `a`'s batch.
    """
    arrays, structure = jax.tree.flatten(constants)
    return _followed(a, *values, *arrays, rule=rule, count=len(values), structure=structure)


def _values(a: Any, *others: Any, count: int, **_: Any) -> list[Any]:
    return list(others[:count])


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    values = _followed(*primals, **params)
    if type(tangents[0]) is ad.Zero:
        return values, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values]
    constants = jax.tree.unflatten(params["structure"], primals[1 + len(values) :])
    return values, list(params["rule"](primals[0], tangents[0], values, *constants))


_followed = rule_primitive.define("followed", _values, _values, _jvp)
