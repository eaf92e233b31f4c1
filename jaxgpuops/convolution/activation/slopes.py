"""The product of a tangent or a cotangent with an activation's slopes, outside the kernels.

It selects where a slope is zero, so JAX's own rules would give it no derivative in that slope.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxgpuops._core import rule_primitive
from pallas_kernels import team
from pallas_kernels.activation import times_slopes


def through_slopes(values: jax.Array, slopes: jax.Array) -> jax.Array:
    """In the type of the values."""
    return _product(*jnp.broadcast_arrays(values, slopes))[0]


def product_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
    (values, slopes), (moved_values, moved_slopes) = primals, rule_primitive.nonzero(tangents)
    result, terms = through_slopes(values, slopes), []
    if moved_values is not None:
        terms.append(through_slopes(moved_values, slopes))
    if moved_slopes is not None:
        passed = jnp.where((slopes == 0) & ~jnp.isfinite(values), 0, values)
        terms.append(passed * moved_slopes.astype(values.dtype))
    return [result], [sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)]


def _compute(values: jax.Array, slopes: jax.Array) -> list[jax.Array]:
    dtype = team.sum_type(values.dtype, slopes.dtype)
    return [times_slopes(values.astype(dtype), slopes.astype(dtype)).astype(values.dtype)]


def _transpose(cotangents: Sequence[Any], _: Any, slopes: jax.Array) -> list[jax.Array | None]:
    (cotangent,) = cotangents
    return [None if type(cotangent) is ad.Zero else through_slopes(cotangent, slopes), None]


_product = rule_primitive.define(
    "through_slopes", _compute, lambda values, _: [values], product_jvp, _transpose
)
