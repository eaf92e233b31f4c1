"""Sorting by Batcher's merge exchange, a network in which each layer is one vector operation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import team
from pallas_kernels.team.compiler.float_functions import as_bits, total_order

Rows = list[jax.Array]  # Arrays that are sorted together, along their first axes.


def _layers(count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The lower and the higher place of each comparison."""
    levels = (count - 1).bit_length()
    for bit in (1 << level for level in reversed(range(levels))):
        merges = [(1 << level) - bit for level in reversed(range(bit.bit_length(), levels))]
        for distance, wanted in [(bit, 0), *((distance, bit) for distance in merges)]:
            lower = np.flatnonzero(np.arange(count - distance) & bit == wanted)
            if lower.size:
                yield lower, lower + distance


def _rows_at(x: jax.Array, places: np.ndarray) -> jax.Array:
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    return lax.gather(x, places[:, None], numbers, (1, *x.shape[1:]), mode="promise_in_bounds")


def _through_network(rows: Rows, order: Callable[[Rows, Rows], tuple[Rows, Rows]]) -> Rows:
    count = len(rows[0])
    for lower, higher in _layers(count):
        lesser, greater = order(*([_rows_at(x, at) for x in rows] for at in (lower, higher)))
        places = np.arange(count)
        places[np.concatenate([lower, higher])] = count + np.arange(2 * len(lower))
        parts = zip(rows, lesser, greater, strict=True)
        rows = [_rows_at(lax.concatenate(each, 0), places) for each in parts]
    return rows


def _by_keys(keys: Rows, rows: Rows) -> Rows:
    def order(a: Rows, b: Rows) -> tuple[Rows, Rows]:
        swaps = b[len(keys) - 1] < a[len(keys) - 1]
        for i in reversed(range(len(keys) - 1)):
            swaps = (b[i] < a[i]) | ((b[i] == a[i]) & swaps)
        pairs = list(zip(a, b, strict=True))
        return [lax.select(swaps, y, x) for x, y in pairs], [lax.select(swaps, *p) for p in pairs]

    return _through_network([*keys, *rows], order)[len(keys) :]


def _integers_alone(x: jax.Array) -> jax.Array:
    return _through_network([x], lambda a, b: ([lax.min(*a, *b)], [lax.max(*a, *b)]))[0]


def _key(x: jax.Array) -> jax.Array:
    """Integers that tie the two zeros, and put every NaN last, as `lax.sort` does."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return x.astype(np.int32) if x.dtype == np.bool_ else x
    bits = as_bits(x)
    greatest = np.iinfo(bits.dtype).max
    size = bits & greatest
    return jnp.where(x != x, greatest, jnp.where(bits < 0, -size, size))


def _floats_alone(x: jax.Array) -> jax.Array:
    """Sorts only the keys, at two instructions a comparison. A word keeps the zeros' signs."""
    key, word = _key(x), np.uint32 if len(x) <= 32 else np.uint64
    is_zero = (key == 0).astype(word)
    signs = (is_zero & (as_bits(x) < 0)) << (jnp.cumsum(is_zero, 0, word) - is_zero)
    ranks = lax.broadcasted_iota(word, x.shape, 0) - (key < 0).sum(0, word)
    key = _integers_alone(key)
    is_negative = (key < 0) | ((key == 0) & (signs.sum(0, word) >> ranks & 1 == 1))
    bits = jnp.where(is_negative, -key | np.iinfo(key.dtype).min, key)
    return lax.bitcast_convert_type(bits, x.dtype)


def _places(x: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, x.shape, 0)


def sort(*operands: jax.Array, dimension: int, is_stable: bool, num_keys: int) -> Sequence[Any]:
    rows = [jnp.moveaxis(x, dimension, 0) for x in operands]
    first = rows[0]
    if len(rows) == 1 and jnp.issubdtype(first.dtype, np.integer):
        rows = [_integers_alone(first)]
    elif len(rows) == 1 and jnp.issubdtype(first.dtype, np.floating) and len(first) <= 64:
        rows = [_floats_alone(first)]
    else:
        parts = ([x.real, x.imag] if team.is_complex(x.dtype) else [x] for x in rows[:num_keys])
        keys = [_key(part) for each in parts for part in each]
        rows = _by_keys(keys + [_places(first)] * is_stable, rows)
    return [jnp.moveaxis(x, 0, dimension) for x in rows]


def top_k(x: jax.Array, *, k: int, axis: int = -1, **_: Any) -> Sequence[jax.Array]:
    x = jnp.moveaxis(x, axis, 0)
    rows = _by_keys([~_key(total_order(x)), _places(x)], [x, _places(x)])
    return [jnp.moveaxis(each[:k], 0, axis) for each in rows]
