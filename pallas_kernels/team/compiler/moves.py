"""The primitives that only move elements, done in NumPy on the elements' numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Places = np.ndarray


def _same(*places: Places, **_: Any) -> Sequence[Places]:
    return places


def _reshape(x: Places, *, dimensions: Sequence[int] | None, **_: Any) -> list[Places]:
    return [x.transpose(dimensions) if dimensions else x]  # Values are flat anyway.


def _broadcast(
    x: Places, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any
) -> list[Places]:
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    in_order = x.transpose(np.argsort(broadcast_dimensions).tolist())
    return [np.broadcast_to(np.expand_dims(in_order, added), shape)]


def _slice(x: Places, *, start_indices: Any, limit_indices: Any, strides: Any) -> list[Places]:
    return [x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]]


def _pad(x: Places, fill: Places, *, padding_config: Sequence[Sequence[int]]) -> list[Places]:
    for axis, (low, high, interior) in enumerate(padding_config):
        rows = np.moveaxis(x, axis, 0)
        size = low + len(rows) + interior * max(len(rows) - 1, 0) + high
        padded = np.full((size, *rows.shape[1:]), fill)
        targets = low + np.arange(len(rows)) * (interior + 1)
        kept = (targets >= 0) & (targets < size)
        padded[targets[kept]] = rows[kept]
        x = np.moveaxis(padded, 0, axis)
    return [x]


_UNCHANGED = (
    "copy squeeze stop_gradient optimization_barrier name device_put reshard sharding_constraint "
    "pvary stage random_clone"
)
MOVES: dict[str, Callable[..., Sequence[Places]]] = {
    **dict.fromkeys(_UNCHANGED.split(), _same),
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "transpose": lambda x, *, permutation: [x.transpose(permutation)],
    "rev": lambda x, *, dimensions: [np.flip(x, dimensions)],
    "tile": lambda x, *, reps: [np.tile(x, reps)],
    "concatenate": lambda *xs, dimension: [np.concatenate(xs, dimension)],
    "stack": lambda *xs, axis: [np.stack(xs, axis)],
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
}
