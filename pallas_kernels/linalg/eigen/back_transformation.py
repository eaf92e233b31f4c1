"""Multiplies the tridiagonal matrix's vectors by the reduction's Q, and normalises them.

A group of lanes keeps a strip of columns in its registers from start to end, with the chunks of
rows dealt out in turn. The reflections pass through shared memory in panels. Each makes two
products with the strip, at the type's full precision, and no column's sums depend on another's.

XLA's products with blocks of reflections take far longer to compile. They were slower at n = 256 in
float64, but twice as fast at n = 1024 in complex128.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg.eigen import reduced, unit_vectors
from pallas_kernels.linalg.eigen.reduced import Reduced
from pallas_kernels.team import Buffer, Member, Value

STAGES = 4  # The reflections grow longer, and each stage takes in more of a thread's rows.
USUAL_CHUNKS = 8  # Of a column, in one thread. With fewer, shuffles take too much of the time.
STRIP_CHUNKS = 32  # At most, in one thread's registers.
PANEL_BYTES = 32 * team.KIB
_INDEX = np.dtype(np.int32)


@dataclasses.dataclass(frozen=True)
class BackPlan:
    batch: int
    order: int
    dtype: np.dtype
    wanted: range
    group_size: int
    strip: int  # Its columns.

    team_size = team.WARPGROUP_SIZE

    @property
    def width(self) -> int:
        return team.ACCESS_BYTES // self.dtype.itemsize

    @property
    def band(self) -> int:
        """The rows in one chunk of each of a group's lanes."""
        return self.group_size * self.width

    @property
    def bands(self) -> int:
        return team.ceil_div(self.order, self.band)

    @property
    def panel(self) -> int:
        """Its reflections. They divide a band."""
        fitting = PANEL_BYTES // (self.bands * self.band * self.dtype.itemsize)
        return min(1 << (fitting.bit_length() - 1), self.band)

    @property
    def teams_per_matrix(self) -> int:
        return team.ceil_div(len(self.wanted), self.strip * (self.team_size // self.group_size))

    @property
    def policy(self) -> team.TeamPolicy:
        scratch = {
            "panel": team.Scratch((self.panel, self.bands * self.band), self.dtype),
            "panel_taus": team.Scratch((self.panel,), self.dtype),
        }
        return team.TeamPolicy(self.batch * self.teams_per_matrix, self.team_size, scratch=scratch)


def choose(device: team.Device, batch: int, n: int, dtype: np.dtype, wanted: range) -> BackPlan:
    """The group's size sets the order of sums, so it depends only on n and the type."""
    chunks = team.ceil_div(n * dtype.itemsize, team.ACCESS_BYTES)
    group_size = 1 << (team.ceil_div(chunks, USUAL_CHUNKS) - 1).bit_length()
    group_size = min(max(group_size, 4), team.WARP_SIZE)
    bands, groups = team.ceil_div(chunks, group_size), BackPlan.team_size // group_size
    for strip in 4, 2, 1:
        plan = BackPlan(batch, n, dtype, wanted, group_size, strip)
        fills = plan.policy.league_size >= device.sm_count and strip * groups < 2 * len(wanted)
        if fills and bands * strip <= STRIP_CHUNKS:
            break
    return plan


class _Strip:
    """A thread's part of one: a tile for each band, which is a chunk of rows in every column."""

    def __init__(self, member: Member, plan: BackPlan, reflectors: Buffer, taus: Buffer):
        self.member, self.plan, self.pitch = member, plan, reduced.pitch(plan.order)
        rank = member.league_rank.astype(team.index_type(reflectors.size))
        self.job, part = team.divide(rank, plan.teams_per_matrix)
        self.reflectors = reflectors.part(self.job * self.pitch**2, self.pitch**2)
        self.taus = taus.part(self.job * plan.order, plan.order)
        group, lane = team.divide(member.team_rank, plan.group_size)
        groups = plan.team_size // plan.group_size
        self.top, self.left = lane * plan.width, (part.astype(_INDEX) * groups + group) * plan.strip
        warp_left = self.left - (group & (team.WARP_SIZE // plan.group_size - 1)) * plan.strip
        self.warp_has_columns = warp_left < len(plan.wanted)
        self.tile = [(i, j) for i in range(plan.width) for j in range(plan.strip)]
        self.tile_rows = self.top + member.constants([i for i, _ in self.tile], _INDEX)
        self.tile_columns = self.left + member.constants([j for _, j in self.tile], _INDEX)
        self.chunk: dict[str, Any] = {"offsets": range(plan.width), "width": plan.width}

    def in_matrix(self, band: int) -> tuple[Value, Value, dict[str, Any]]:
        """The index, mask and offsets of a band's tile, in the batch of vectors."""
        plan, count, top = self.plan, len(self.plan.wanted), band * self.plan.band
        width = min(team.access_width(count, plan.dtype.itemsize), plan.strip)
        return (
            (self.job * plan.order + self.top + top) * count + self.left,
            (self.tile_rows < plan.order - top) & (self.tile_columns < count),
            {"offsets": [i * count + j for i, j in self.tile], "width": width},
        )

    def read(self, v: Buffer) -> list[Value]:
        accesses = map(self.in_matrix, range(self.plan.bands))
        return [self.member.load(v, index, mask, **how) for index, mask, how in accesses]

    def bring_panel(self, first: Value, bands: int) -> None:
        """The reflections from `first`, with zeros to the end of the bands, and past the last."""
        member, plan = self.member, self.plan
        chunks = bands * plan.group_size

        def copy(start: Value, _: None) -> None:
            moves = []
            for place in (start + i * plan.team_size for i in range(4)):
                number, chunk = team.divide(place, chunks)
                k, left = first + number, chunk * plan.width
                wanted = (left < k) & (k < plan.order) & (number < plan.panel)
                entries = member.load(self.reflectors, k * self.pitch + left, wanted, **self.chunk)
                moves.append((place * plan.width, entries, number < plan.panel))
            for move in moves:
                member.store(member.scratch["panel"], *move, **self.chunk)

        k, has_tau = first + member.team_rank, member.team_rank < plan.panel
        tau = member.load(self.taus, k, has_tau & (k > 0) & (k < plan.order))
        member.barrier()
        member.loop(member.team_rank, plan.panel * chunks, 4 * plan.team_size, copy, None)
        member.store(member.scratch["panel_taus"], member.team_rank, tau, has_tau)
        member.barrier()

    def reflect(self, number: Value, tiles: list[Value]) -> list[Value]:
        member, plan = self.member, self.plan
        start = number * (len(tiles) * plan.band) + self.top

        def v(band: int) -> Value:
            return member.load(member.scratch["panel"], start + band * plan.band, **self.chunk)

        # A long one is loaded again, for want of registers.
        chunk_of = functools.cache(v) if len(tiles) * (plan.strip + 1) <= 40 else v
        down = np.array([(j, i, place) for place, (i, j) in enumerate(self.tile)])
        sums = member.zeros(plan.strip, plan.dtype)
        for band, tile in enumerate(tiles):
            sums = member.add_products(sums, team.conjugate(chunk_of(band)), tile, down)
        factors = self.join(sums, lambda a, b: a + b) * -member.load(
            member.scratch["panel_taus"], number
        )
        outer = np.array([(place, i, j) for place, (i, j) in enumerate(self.tile)])
        return [
            member.add_products(x, chunk_of(band), factors, outer) for band, x in enumerate(tiles)
        ]

    def join(self, x: Value, combine: team.collectives.Join) -> Value:
        return team.collectives.join_in_warp(self.member, x, combine, self.plan.group_size)

    def multiply(self, tiles: list[Value]) -> list[Value]:
        """By Q."""
        member, plan, done = self.member, self.plan, 0

        def apply_panel(first: Value, tiles: list[Value]) -> list[Value]:
            self.bring_panel(first, len(tiles))
            count = jnp.where(self.warp_has_columns, jnp.minimum(plan.order - first, plan.panel), 0)
            return member.loop(0, count, 1, self.reflect, tiles)

        for bands in sorted({team.ceil_div(plan.bands * (i + 1), STAGES) for i in range(STAGES)}):
            stop = min(bands * plan.band, plan.order)
            tiles[:bands] = member.loop(
                done, member.opaque(stop), plan.panel, apply_panel, tiles[:bands]
            )
            done = stop
        return tiles

    def column_factors(self, tiles: list[Value]) -> tuple[Value, Value]:
        """What normalises each column, and the row whose entry then is real."""
        member, plan = self.member, self.plan
        zeros = member.zeros(plan.strip, team.part_type(plan.dtype))
        total, largest = (
            zeros,
            (zeros, member.zeros(plan.strip, plan.dtype), member.zeros(plan.strip, _INDEX)),
        )
        for band, tile in enumerate(tiles):
            for i in range(plan.width):
                entries = member.slice(tile, i * plan.strip, plan.strip)
                square, row = team.abs_squared(entries), self.top + (band * plan.band + i)
                total += square
                largest = team.select(square > largest[0], (square, entries, row), largest)

        def first_largest(a: Value, b: Value) -> Value:
            return team.select((b[0] > a[0]) | ((b[0] == a[0]) & (b[2] < a[2])), b, a)

        square, pivots, rows = self.join(largest, first_largest)
        return unit_vectors.factor(member, pivots, square, self.join(total, jnp.add)), rows

    def write(self, v: Buffer, tiles: list[Value], good: Value, size: Value | None) -> None:
        member, plan = self.member, self.plan
        factors, pivot_rows = self.column_factors(tiles)
        factors, pivot_rows = (
            member.take(x, [j for _, j in self.tile])
            for x in (team.select(good, factors, np.nan), pivot_rows)
        )
        for band, tile in enumerate(tiles):
            rows = self.tile_rows + band * plan.band
            tile = team.real_where(rows == pivot_rows, tile * factors)
            if size is not None:
                tile = team.select(
                    (rows < size) & (self.tile_columns + plan.wanted.start < size), tile, 0
                )
            index, mask, how = self.in_matrix(band)
            member.store(v, index, tile, mask, **how)


def transform(
    plan: BackPlan, target: team.Target, form: Reduced, vectors: jax.Array, sizes: jax.Array | None
) -> jax.Array:
    """It overwrites the vectors."""

    def body(member: Member, scales: Buffer, v: Buffer, **more: Buffer) -> None:
        strip = _Strip(member, plan, more["reflectors"], more["taus"])
        tiles = strip.multiply(strip.read(v))
        size = member.load(more["sizes"], strip.job) if "sizes" in more else None
        strip.write(v, tiles, member.load(scales, strip.job) > 0, size)

    inputs = reduced.present(
        scales=form.scales, reflectors=form.reflectors, taus=form.taus, sizes=sizes
    )
    updated = {"v": vectors}
    return team.launch(
        body, plan.policy, target, name="eigh_back_transformation", inputs=inputs, updated=updated
    )[0]
