"""Sorts and searches by selects, since registers have no addresses."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

Record = tuple[Any, ...]  # A scalar key, then any arrays that go with it.


def _either(condition: jax.Array, if_true: Record, if_false: Record) -> Record:
    return jax.tree.map(functools.partial(lax.select, condition), if_true, if_false)


def sort(records: Sequence[Record], *, descending: bool = False) -> list[Record]:
    """Only neighbours change places, so equal keys keep their order."""
    records = list(records)
    for stage in range(len(records)):
        for i in range(stage % 2, len(records) - 1, 2):
            a, b = records[i : i + 2]
            swaps = a[0] < b[0] if descending else b[0] < a[0]
            records[i : i + 2] = _either(swaps, b, a), _either(swaps, a, b)
    return records


def first_largest(records: Sequence[Record]) -> Record:
    return functools.reduce(lambda a, b: _either(b[0] > a[0], b, a), records)
