"""A team's tridiagonal matrices, in the scratch buffer "tridiagonal".

Each row is a pair: its diagonal entry, and its coupling to the next row. The slots' pairs lie side
by side, so threads that work on different matrices use different banks. Rotations are kept alike.
"""

from pallas_kernels.eigen.crew import Crew
from pallas_kernels.eigen.layout import Layout
from pallas_kernels.team import Buffer, Value


def place(layout: Layout, slot: Value, row: Value) -> Value:
    return (row * layout.slots + slot) * 2


def _offsets(layout: Layout, rows: range) -> list[int]:
    return [place(layout, 0, row) + part for row in rows for part in (0, 1)]


def load_pairs(
    crew: Crew, slot: Value, row: Value, count: int, mask: Value = None, name: str = "tridiagonal"
) -> list[tuple[Value, Value]]:
    member, layout = crew.member, crew.layout
    start, offsets = place(layout, slot, row), _offsets(layout, range(count))
    flat = member.unstack(member.load(member.scratch[name], start, mask, offsets=offsets, width=2))
    return list(zip(flat[::2], flat[1::2], strict=True))


def store_pairs(
    crew: Crew, slot: Value, row: Value, pairs: list[tuple[Value, Value]], name: str = "tridiagonal"
) -> None:
    member, layout = crew.member, crew.layout
    start, offsets = place(layout, slot, row), _offsets(layout, range(len(pairs)))
    flat = member.stack([part for pair in pairs for part in pair])
    member.store(member.scratch[name], start, flat, offsets=offsets, width=2)


def _copy(crew: Crew, pairs: Buffer, to_scratch: bool) -> None:
    """The thread's rows, between scratch and a batch of shape (..., n, 2)."""
    member, layout = crew.member, crew.layout
    near = (
        member.scratch["tridiagonal"],
        place(layout, crew.slot, crew.rank),
        _offsets(layout, crew.own),
    )
    far_offsets = [2 * row + part for row in crew.own for part in (0, 1)]
    far = pairs, (crew.index * layout.order + crew.rank) * 2, far_offsets
    source, target = (far, near) if to_scratch else (near, far)
    inside = member.take(crew.columns, [i // 2 for i in range(len(far_offsets))]) < layout.order
    values = member.load(*source[:2], inside & crew.live, offsets=source[2], width=2)
    written = inside if to_scratch else inside & crew.live
    member.store(*target[:2], values, written, offsets=target[2], width=2)


def save(crew: Crew, pairs: Buffer) -> None:
    _copy(crew, pairs, to_scratch=False)


def restore(crew: Crew, pairs: Buffer) -> None:
    _copy(crew, pairs, to_scratch=True)
    crew.member.barrier()
