"""Zeros that turn to NaN where a derivative does not exist, and leave all others alone.

A product with NaN would spoil every derivative, since 0 * NaN is NaN. This primitive is a product
in which zero wins: a marked column is NaN only if every factor has something in that column.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxgpuops._core import rule_primitive
from jaxgpuops.linalg.eigen.mixing import with_rows

# "forward" is zero once it is transposed, and "reverse" until then. "moved" is zero, until it is
# differentiated in its last factor.
When = Literal["always", "forward", "reverse", "moved"]
_TRANSPOSED: dict[When, When] = {"forward": "reverse", "reverse": "forward"}


def undefined(marked: jax.Array, *factors: jax.Array, when: When) -> jax.Array:
    """The factors are matrices of one type, as is the result. `marked` has a flag for a column."""
    return _undefined(marked, *factors, when=when)[0]


def unless_disturbed(x: jax.Array, marked: jax.Array, a: jax.Array) -> jax.Array:
    """`x`, with no derivative in any entry once `a` moves, if the matrix's one flag is set."""
    batch, (size, length) = x.shape[:-2], (y.shape[-2] * y.shape[-1] for y in (x, a))
    column = with_rows(a.reshape(*batch, length, 1), max(size, length))
    return x - with_rows(undefined(marked, column, when="moved"), size).reshape(x.shape)


def _compute(marked: jax.Array, *factors: jax.Array, when: When) -> list[jax.Array]:
    zeros = jnp.zeros_like(factors[0])
    if when in ("reverse", "moved"):
        return [zeros]
    hit = functools.reduce(operator.and_, ((x != 0).any(-2) for x in factors), marked)
    return [jnp.where(hit[..., None, :], np.nan, zeros)]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, when: When
) -> tuple[list[jax.Array], list[jax.Array]]:
    terms = [
        undefined(
            *primals[:i],
            tangent,
            *primals[i + 1 :],
            when="always" if when == "moved" and i == len(primals) - 1 else when,
        )
        for i, tangent in enumerate(tangents)
        if i and type(tangent) is not ad.Zero
    ]
    result = undefined(*primals, when=when)
    return [result], [sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)]


def _transpose(cotangents: Sequence[Any], *operands: Any, when: When) -> list[jax.Array | None]:
    (cotangent,), is_linear = cotangents, list(map(ad.is_undefined_primal, operands))
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    swapped = (cotangent if linear else x for x, linear in zip(operands, is_linear, strict=True))
    result = undefined(*swapped, when=_TRANSPOSED.get(when, when))
    return [result if linear else None for linear in is_linear]


_undefined = rule_primitive.define(
    "undefined", _compute, lambda _, factor, *__, when: [factor], _jvp, _transpose
)
