"""Goes down the tree of merges, and multiplies some columns of the top U by each level's U.

Those matrices are never stored. A thread makes two rows of one as it needs them, and keeps their
products with a strip of columns in registers. The strips are in shared memory.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen.divide import tree
from pallas_kernels.linalg.eigen.divide.tree import Pole, Root, Tree
from pallas_kernels.team import Buffer, Member, Value

WIDEST_STRIP_BYTES = 128
USUAL_THREADS = 128


@dataclasses.dataclass(frozen=True)
class VectorPlan:
    batch: int
    order: int
    dtype: np.dtype  # It is real.
    wanted: range
    strip: int  # Its columns.
    strips: int  # In a team.

    @property
    def width(self) -> int:
        return team.ACCESS_BYTES // self.dtype.itemsize

    @property
    def pitch(self) -> int:
        """Between a strip's pairs of rows. An odd count of chunks spreads them over the banks."""
        return 2 * self.strip + self.width

    @property
    def teams_per_matrix(self) -> int:
        return team.ceil_div(len(self.wanted), self.strip * self.strips)

    @property
    def policy(self) -> team.TeamPolicy:
        height = tree.height(self.order)
        threads = self.strips * height // 2
        scratch = {
            "strips": team.Scratch((threads, self.pitch), self.dtype),
            "level": team.Scratch((height, 4), self.dtype),
        }
        return team.TeamPolicy(self.batch * self.teams_per_matrix, threads, scratch=scratch)


def choose(device: team.Device, batch: int, n: int, dtype: np.dtype, wanted: range) -> VectorPlan:
    """A wider strip spreads the cost of making U, but leaves fewer teams for a short batch."""
    width, pairs = team.ACCESS_BYTES // dtype.itemsize, tree.height(n) // 2
    for widest in (WIDEST_STRIP_BYTES // dtype.itemsize >> i for i in range(4)):
        count = team.ceil_div(len(wanted), widest)
        strips = min(team.ceil_div(2 * len(wanted), widest), max(USUAL_THREADS // pairs, 1))
        strip = team.round_up(team.ceil_div(len(wanted), team.round_up(count, strips)), width)
        plan = VectorPlan(batch, n, dtype, wanted, strip, strips)
        fills = plan.policy.league_size * plan.policy.team_size >= 128 * device.sm_count
        if fills and plan.policy.shared_bytes <= device.max_shared_bytes:
            break
    return plan


class _Rows:
    """A thread's two rows of one strip."""

    def __init__(self, member: Member, plan: VectorPlan, poles: Buffer, roots: Buffer):
        self.member, self.plan, self.poles, self.roots = member, plan, poles, roots
        self.height, self.strips = tree.height(plan.order), member.scratch["strips"]
        index_type = team.index_type(roots.size, plan.batch * self.height * len(plan.wanted))
        self.job, part = team.divide(member.league_rank.astype(index_type), plan.teams_per_matrix)
        self.number, pair = team.divide(member.team_rank, self.height // 2)
        self.row = 2 * pair
        self.rows = self.row + member.arange(2, pair.dtype)
        self.first_column = (part.astype(np.int32) * plan.strips + self.number) * plan.strip
        self.whole_pair: dict[str, Any] = {"offsets": range(2 * plan.strip), "width": plan.width}

    def place(self, row: Value) -> Value:
        """Of the pair that starts at `row`."""
        return (self.number * (self.height // 2) + (row >> 1)) * self.plan.pitch

    def open_level(self, level: Value) -> tuple[tree.Block, Pole, Value]:
        """The rows' block, poles and z. It puts the roots in scratch, and ends with a barrier."""
        member, n = self.member, self.plan.order
        at = (self.job * tree.depth(n) + level) * self.height + self.row
        how: dict[str, Any] = {"offsets": range(8), "width": self.plan.width}
        roots = member.load(self.roots, at * 4, self.number == 0, **how)
        whole, z = tree.load_records(member, self.poles, at, 2, 2)
        member.store(member.scratch["level"], self.row * 4, roots, self.number == 0, **how)
        member.barrier()
        block = tree.block_of(self.row, level, n)
        return block, Pole.at(whole, self.rows - block.first), z

    def entries(self, poles: Pole, column: Value) -> tuple[Value, Value]:
        """Of U in the two rows, but for their z; and the column's normaliser."""
        member = self.member
        whole, fraction, offset, normaliser = tree.load_record(
            member, member.scratch["level"], column, 4
        )
        gaps = Root(Pole(whole, fraction), offset).below(poles)
        return normaliser * member.reciprocal(gaps), normaliser

    def start(self, rows_by_rank: Buffer) -> None:
        """With the wanted columns of the top level's U."""
        member, plan = self.member, self.plan
        _, poles, z = self.open_level(jnp.int32(0))

        def fill(first: Value, _: None) -> None:
            ranks = plan.wanted.start + self.first_column + first
            inside = ranks + member.arange(plan.width, ranks.dtype) < plan.wanted.stop
            at = self.job * plan.order + ranks
            columns = []
            for column in member.unstack(
                member.load(rows_by_rank, at, inside, offsets=range(plan.width))
            ):
                entries, normaliser = self.entries(poles, column)
                own = (self.rows == column).astype(plan.dtype)
                columns.append(
                    member.unstack(jnp.where((z == 0) | (normaliser == 0), own, z * entries))
                )
            tile = member.stack([column[i] for i in range(2) for column in columns])
            offsets = [i * plan.strip + j for i in range(2) for j in range(plan.width)]
            member.store(
                self.strips, self.place(self.row) + first, tile, offsets=offsets, width=plan.width
            )

        member.loop(0, member.opaque(plan.strip), plan.width, fill, None)
        member.barrier()

    def multiply(self, level: Value, _: None) -> None:
        member, strip = self.member, self.plan.strip
        block, poles, z = self.open_level(level)

        def add_pair(row: Value, sums: Value) -> Value:
            given = member.load(self.strips, self.place(row), **self.whole_pair)
            for k in range(2):
                terms = [(i * strip + j, i, k * strip + j) for j in range(strip) for i in range(2)]
                sums = member.add_products(
                    sums, self.entries(poles, row + k)[0], given, np.array(terms)
                )
            return sums

        zeros = member.zeros(2 * strip, self.plan.dtype)
        sums = member.loop(block.first, block.end, 2, add_pair, zeros)
        member.barrier()
        z = member.take(z, [i for i in range(2) for _ in range(strip)])
        member.store(self.strips, self.place(self.row), sums * z, z != 0, **self.whole_pair)

    def write(self, vectors: Buffer) -> None:
        """A strip's threads share it anew, so that neighbours write neighbouring columns."""
        member, plan, count = self.member, self.plan, len(self.plan.wanted)
        width = team.access_width(count, vectors.dtype.itemsize)
        how: dict[str, Any] = {"offsets": range(width), "width": width}

        def write_chunk(place: Value, _: None) -> None:
            row, chunk = team.divide(place, plan.strip // width)
            column = chunk * width
            entries = member.load(
                self.strips, self.place(row) + (row & 1) * plan.strip + column, **how
            )
            index = (self.job * plan.order + row) * count + self.first_column + column
            member.store_converted(
                vectors, index, entries, self.first_column + column < count, **how
            )

        member.barrier()
        chunks = plan.order * (plan.strip // width)
        member.loop(self.row >> 1, chunks, self.height // 2, write_chunk, None)


def form(plan: VectorPlan, target: team.Target, levels: Tree, dtype: np.dtype) -> jax.Array:
    """The wanted vectors, in columns. They are real, but are stored in `dtype`."""

    def body(member: Member, poles: Buffer, roots: Buffer, rows: Buffer, vectors: Buffer) -> None:
        own = _Rows(member, plan, poles, roots)
        own.start(rows)
        member.loop(1, member.opaque(tree.depth(plan.order)), 1, own.multiply, None)
        own.write(vectors)

    inputs = levels._asdict()
    outputs = {"vectors": jax.ShapeDtypeStruct((plan.batch, plan.order, len(plan.wanted)), dtype)}
    return team.launch(
        body, plan.policy, target, name="eigh_merged_vectors", inputs=inputs, outputs=outputs
    )[0]
