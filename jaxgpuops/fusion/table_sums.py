"""Adds terms into a table, with the same bits on every run.

XLA's scatter adds in whatever order its threads arrive. Sums of integers don't depend on that, so
each term is rounded to a fixed point, which is set by the largest term of its own entry.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxgpuops._core import rule_primitive, sharding
from pallas_kernels.linalg import scaling
from pallas_kernels.team import sum_type

SPARSE_RATIO = 8  # Entries for each term, past which sorting the terms is the lesser work.


def add_into_table(places: jax.Array, terms: jax.Array, size: int) -> jax.Array:
    """Entry i of the flat table is the sum of the terms whose place is i. Others are dropped."""
    return _table_sums(places, terms, size=size, term_axes=terms.ndim)[0]


def _real_sums(size: int, places: jax.Array, terms: jax.Array) -> jax.Array:
    def scatter(kind: str, where: jax.Array, values: jax.Array) -> jax.Array:
        entries = jnp.zeros(size, values.dtype).at[where]
        return getattr(entries, kind)(values, mode="drop", wrap_negative_indices=False)

    dtype, is_finite = terms.dtype, jnp.isfinite(terms)
    special = scatter("add", jnp.where(is_finite, -1, places), terms)
    terms = jnp.where(is_finite, terms, 0)
    # Floats that aren't negative have the order of their bits, whose maximum is one instruction.
    magnitudes = lax.bitcast_convert_type(jnp.abs(terms), f"int{8 * dtype.itemsize}")
    largest = lax.bitcast_convert_type(scatter("max", places, magnitudes), dtype)
    scale, reciprocal = scaling.scale_and_reciprocal(scaling.power_below(largest))
    rest = terms * reciprocal.at[places].get(mode="clip")  # Under 4 in size.

    count_bits = terms.size.bit_length()
    bits, needed = 60 - count_bits, jnp.finfo(dtype).nmant + 3 + count_bits // 2
    totals = []
    for _ in range(math.ceil(needed / bits)):
        whole = jnp.rint(rest * 2.0**bits)
        totals.append(scatter("add", places, whole.astype(np.int64)).astype(np.float64))
        rest = rest * 2.0**bits - whole
    total = functools.reduce(lambda low, high: high + low * 2.0**-bits, reversed(totals))
    return (total * 2.0**-bits).astype(dtype) * scale + special


def _sparse_sums(size: int, places: jax.Array, terms: jax.Array) -> jax.Array:
    """Of a table far longer than its terms, over which this makes only one pass."""
    places, terms = lax.sort((places.ravel(), terms.ravel()), num_keys=1)
    count = lax.iota(np.int32, len(places))
    is_first = (count == 0) | (places != jnp.roll(places, 1))
    sums = _real_sums(len(places), lax.cummax(jnp.where(is_first, count, 0)), terms)
    entries = jnp.zeros(size, terms.dtype).at[jnp.where(is_first, places, -1)]
    return entries.set(sums, mode="drop", wrap_negative_indices=False)


def _compute(places: jax.Array, terms: jax.Array, *, size: int, term_axes: int) -> list[jax.Array]:
    is_sparse = size > SPARSE_RATIO * math.prod(terms.shape[terms.ndim - term_axes :])
    sums = functools.partial(_sparse_sums if is_sparse else _real_sums, size)
    for _ in range(terms.ndim - term_axes):
        sums = jax.vmap(sums)  # type: ignore[assignment]
    wide = terms.astype(sum_type(terms.dtype))
    if jnp.iscomplexobj(wide):
        return [lax.complex(sums(places, wide.real), sums(places, wide.imag))]
    return [sums(places, wide).astype(terms.dtype)]


def _result_types(places: Any, terms: Any, *, size: int, term_axes: int) -> list[Any]:
    batch = terms.shape[: terms.ndim - term_axes]
    table = jax.ShapeDtypeStruct((*batch, size), terms.dtype)
    return [sharding.result_aval(table, [terms], range(len(batch)))]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    moved = ad.instantiate_zeros(tangents[1])
    return _table_sums(*primals, **params), _table_sums(primals[0], moved, **params)


def _transpose(
    cotangents: Sequence[Any], places: jax.Array, terms: Any, *, size: int, term_axes: int
) -> list[Any]:
    def look_up(places: jax.Array, table: jax.Array) -> jax.Array:
        if table.ndim > 1:
            return jax.vmap(look_up)(places, table)
        return table.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    table = ad.instantiate_zeros(cotangents[0])
    return [None, sharding.call_with_auto_axes(look_up, places.ndim, places, table)]


_table_sums = rule_primitive.define(
    "table_sums", _compute, _result_types, _jvp, _transpose, needs_x64=True
)
