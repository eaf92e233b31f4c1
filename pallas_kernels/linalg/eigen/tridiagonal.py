"""A team's tridiagonal matrices, in the scratch buffer "tridiagonal".

Each row is a pair: its diagonal entry, and its coupling to the next row. The slots' pairs lie side
by side, so threads that work on different matrices use different banks. Rotations are kept alike.
"""

from pallas_kernels.linalg.eigen.columns.layout import Layout
from pallas_kernels.linalg.eigen.crew import SquareCrew
from pallas_kernels.team import Buffer, Value

DIAGONAL, COUPLING = 0, 1  # The parts of a pair.


def place(layout: Layout, slot: Value, row: Value) -> Value:
    return (row * layout.slots + slot) * 2


def _offsets(layout: Layout, rows: range) -> list[int]:
    return [place(layout, 0, row) + part for row in rows for part in (0, 1)]


def load_pairs(
    crew: SquareCrew,
    slot: Value,
    row: Value,
    count: int,
    mask: Value = None,
    name: str = "tridiagonal",
) -> list[tuple[Value, Value]]:
    member, layout = crew.member, crew.layout
    start, offsets = place(layout, slot, row), _offsets(layout, range(count))
    flat = member.unstack(member.load(member.scratch[name], start, mask, offsets=offsets, width=2))
    return list(zip(flat[::2], flat[1::2], strict=True))


def store_pairs(
    crew: SquareCrew,
    slot: Value,
    row: Value,
    pairs: list[tuple[Value, Value]],
    name: str = "tridiagonal",
) -> None:
    member, layout = crew.member, crew.layout
    start, offsets = place(layout, slot, row), _offsets(layout, range(len(pairs)))
    flat = member.stack([part for pair in pairs for part in pair])
    member.store(member.scratch[name], start, flat, offsets=offsets, width=2)


def _own_places(crew: SquareCrew) -> tuple[Value, list[int]]:
    offsets = [place(crew.layout, 0, row) for row in crew.own]
    return place(crew.layout, crew.slot, crew.rank), offsets


def load_own(crew: SquareCrew, part: int) -> Value:
    """One part of the rows numbered as the thread's columns. Zero past the size."""
    (index, offsets), inside = _own_places(crew), crew.columns < crew.size
    matrix = crew.member.scratch["tridiagonal"]
    return crew.member.load(matrix, index + part, inside, offsets=offsets)


def store_own(crew: SquareCrew, part: int, values: Value) -> None:
    (index, offsets), inside = _own_places(crew), crew.columns < crew.size
    matrix = crew.member.scratch["tridiagonal"]
    crew.member.store(matrix, index + part, values, inside, offsets=offsets)


def _rows_in_scratch(crew: SquareCrew) -> tuple[Value, list[int]]:
    return place(crew.layout, crew.slot, crew.rank), _offsets(crew.layout, crew.own)


def _rows_in_batch(crew: SquareCrew) -> tuple[Value, list[int]]:
    """The index and offsets of the thread's rows, in a batch of shape (..., n, 2)."""
    offsets = [2 * row + part for row in crew.own for part in (0, 1)]
    return (crew.index * crew.order + crew.rank) * 2, offsets


def _rows_exist(crew: SquareCrew) -> Value:
    rows = crew.member.take(crew.columns, [i // 2 for i in range(2 * len(crew.own))])
    return rows < crew.order


def save(crew: SquareCrew, batch: Buffer) -> None:
    member, wanted = crew.member, _rows_exist(crew) & crew.live
    index, offsets = _rows_in_scratch(crew)
    pairs = member.load(member.scratch["tridiagonal"], index, wanted, offsets=offsets, width=2)
    index, offsets = _rows_in_batch(crew)
    member.store(batch, index, pairs, wanted, offsets=offsets, width=2)


def restore(crew: SquareCrew, batch: Buffer) -> None:
    member, exist = crew.member, _rows_exist(crew)
    index, offsets = _rows_in_batch(crew)
    pairs = member.load(batch, index, exist & crew.live, offsets=offsets, width=2)
    index, offsets = _rows_in_scratch(crew)
    member.store(member.scratch["tridiagonal"], index, pairs, exist, offsets=offsets, width=2)
    member.barrier()
