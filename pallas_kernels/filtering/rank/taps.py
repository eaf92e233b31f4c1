"""A thread's walk over the taps of a window, for each output of its block."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.filtering.rank.tile import Place, Tile
from pallas_kernels.team import Buffer, Value

MOST_UNROLLED = 81  # More taps are read from a table, and their loads aren't shared.


def table(tile_strides: Sequence[int], places: np.ndarray, labels: np.ndarray) -> jax.Array:
    """For each tap in turn, its offset in scratch and the label that `visit` gets."""
    return jnp.asarray(np.stack([places @ tile_strides, labels], 1), np.int32)


def _groups(reads: np.ndarray, most: int) -> list[slice]:
    """Stretches of taps, each with at most so many distinct reads."""
    starts = [0]
    for tap in range(1, len(reads)):
        if len(np.unique(reads[starts[-1] : tap + 1])) > most:
            starts.append(tap)
    return list(map(slice, starts, [*starts[1:], len(reads)]))


def walk(
    tile: Tile,
    first: Place,
    boxes: Sequence[Buffer],
    places: np.ndarray,
    labels: np.ndarray,
    listed: Buffer,
    most_loads: int,
    visit: Callable[..., Value],
    state: Value,
) -> Value:
    """state = visit(state, tap, label, *elements), with a vector of elements from each box.

    `listed` holds the `table` of these places and labels.
    """
    member, index = tile.member, tile.index_of(first)
    outputs = tile.offsets_of(tile.tiling.steps)

    def visit_listed(tap: Value, state: Any) -> Any:
        offset, label = member.unstack(member.load(listed, 2 * tap, offsets=[0, 1], width=2))
        elements = [member.load(box, index + offset, offsets=outputs) for box in boxes]
        return visit(state, tap, label, *elements)

    if len(places) > MOST_UNROLLED:
        return member.loop(0, len(places), 1, visit_listed, state)
    reads = np.add.outer(tile.offsets_of(places), outputs)
    for group in _groups(reads, most_loads):
        loaded = np.unique(reads[group])
        near = [member.load(box, index, offsets=loaded.tolist()) for box in boxes]
        for tap in range(len(places))[group]:
            own = np.searchsorted(loaded, reads[tap]).tolist()
            state = visit(state, tap, int(labels[tap]), *(member.take(x, own) for x in near))
        member.schedule_fence(state)  # Or all the loads come first, and registers spill.
    return state
