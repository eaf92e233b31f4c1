"""Householder reduction to a real tridiagonal matrix, by a cluster of teams.

Step k, from the last row to the first, reflects x, which is column k above the diagonal. It has one
pass over the rows and one exchange, in which every team gets A x and the next column. Then each
team finds for itself the update A - v wᴴ - w vᴴ and the next x, with an entry to each thread.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.linalg import reflections
from pallas_kernels.linalg.eigen import hermitian
from pallas_kernels.linalg.eigen.reduced import Reduced
from pallas_kernels.linalg.eigen.rows import passes
from pallas_kernels.linalg.eigen.rows.passes import Bundle, Group
from pallas_kernels.linalg.eigen.rows.plan import BUNDLE, REFLECTION, ClusterPlan
from pallas_kernels.team import Buffer, ClusterMember, Value, conjugate

Exchanged = tuple[Value, Value]  # Some rows' entries of A x, and of the next column.
TILES_IN_FLIGHT = 4  # For each thread, from global memory.


class _Reducer:
    """One thread's part. It keeps the entries team_rank, team_rank + team_size, ... of a vector.

    The scratch "column" has x, then its `Reflection`, and then the last entry of p = tau A v.
    "held" has the panel at first. Later it has the team's rows, and then the last v and w.
    """

    def __init__(
        self,
        member: ClusterMember,
        plan: ClusterPlan,
        matrices: Buffer,
        pairs: Buffer,
        taus: Buffer | None,
    ):
        self.member, self.plan, self.group = member, plan, Group(member, plan)
        self.own = range(0, plan.pitch, plan.team_size)
        self.places = member.team_rank + member.constants(self.own, np.dtype(np.int32))
        job, n = member.cluster_number.astype(team.index_type(matrices.size)), plan.order
        self.matrix = matrices.part(job * plan.pitch**2, plan.pitch**2)
        self.pairs, self.taus = pairs.part(job * 2 * n, 2 * n), taus and taus.part(job * n, n)
        self.held, self.column, self.exchange = (
            member.scratch[name] for name in ("held", "column", "exchange")
        )

    def load_own(self, buffer: Buffer, start: Value, count: Value) -> Value:
        index = start + self.member.team_rank
        return self.member.load(buffer, index, self.places < count, offsets=self.own)

    def store_own(self, buffer: Buffer, start: Value, vector: Value, mask: Value) -> None:
        self.member.store(buffer, start + self.member.team_rank, vector, mask, offsets=self.own)

    def team_sum(self, vector: Value) -> Value:
        """It is a barrier too. There must be another between two of them."""
        member, shares = self.member, self.member.scratch["shares"]
        warps, (warp, lane) = shares.size, team.divide(member.team_rank, team.WARP_SIZE)
        share = team.collectives.join_in_warp(member, member.fold(vector), jnp.add, team.WARP_SIZE)
        member.store(shares, warp, share, lane == 0)
        member.barrier()
        width = team.access_width(warps, shares.dtype.itemsize)
        total = member.load(shares, 0, offsets=range(warps), width=width)
        while (warps := warps // 2) > 0:
            total = member.slice(total, 0, warps) + member.slice(total, warps, warps)
        return member.unstack(total)[0]

    def exchanged(self, k: Value) -> tuple[Value, Value]:
        """Where step k's products and next column start in "exchange"."""
        start = (k & (self.plan.sides - 1)) * self.plan.side
        return start, start + self.plan.side // 2

    def next_column(self, bundle: Bundle, k: Value) -> Value:
        """In the rows whose products this lane has."""
        start = bundle.start + self.group.first_sum * bundle.pitch + k - 1
        offsets = range(0, self.plan.width * bundle.pitch, bundle.pitch)
        return self.member.load(bundle.buffer, start, bundle.is_live, offsets=offsets)

    def turn(self, k: Value) -> Value:
        return self.plan.order - 1 - k

    def publish(self, k: Value, bundle: Bundle, found: Exchanged) -> None:
        """A bundle's part of the exchange, for each team that has a row up to k."""
        plan, group = self.plan, self.group
        for first in range(0, plan.cluster_size, plan.group_size // group.run):
            rank = first + team.divide(group.rank, group.run)[0]
            listens = bundle.is_live & (rank < plan.cluster_size) & (rank * BUNDLE <= k)
            for start, entries in zip(self.exchanged(k), found, strict=True):
                index = start + bundle.row + group.first_sum
                self.member.send(self.turn(k), rank, self.exchange, index, entries, listens)

    def form_reflection(self, k: Value, _: None) -> None:
        """By one warp, which puts it after x."""
        member, plan, lane = self.member, self.plan, self.member.team_rank & (team.WARP_SIZE - 1)

        def add_squares(left: Value, sums: Value) -> Value:
            return sums + team.abs_squared(self.group.load_run((self.column, 0), left, plan.width))

        zeros = member.zeros(plan.width, team.part_type(plan.dtype))
        stride = member.opaque(team.WARP_SIZE * plan.width)
        sums = member.loop(lane * plan.width, k, stride, add_squares, zeros)
        norm_squared = team.collectives.join_in_warp(
            member, member.fold(sums), jnp.add, team.WARP_SIZE
        )
        reflection = reflections.form(member, norm_squared, member.load(self.column, k - 1))
        numbers = member.stack([team.convert(x, plan.dtype) for x in reflection])
        member.store(
            self.column, plan.pitch, numbers, lane == 0, offsets=range(REFLECTION), width=plan.width
        )

    def start_column(self, k: Value, column: Value) -> None:
        """Stores the diagonal entry of column k, and x. It ends with a barrier."""
        shrink = 1 / reflections.headroom(self.plan.dtype, self.plan.order)
        on_diagonal = (self.places == k) & (self.group.cluster_rank == 0)
        diagonal = team.real_part(column) * shrink
        self.member.store(self.pairs, 2 * k, diagonal, on_diagonal, offsets=[0] * len(self.own))
        x = team.select(self.places < k, column, 0)
        self.store_own(self.column, 0, x, self.places < self.plan.pitch)
        self.member.barrier()

    def finish_step(
        self,
        k: Value,
        kept: tuple[Value, int],
        correct: Callable[[Exchanged], Exchanged] = lambda found: found,
    ) -> None:
        """All that follows the pass. `kept` is the start and the pitch of v and w in scratch."""
        member, plan, is_last = self.member, self.plan, self.places == k - 1
        # The last warp is the first to run out of rows.
        is_last_warp = member.team_rank >= plan.team_size - team.WARP_SIZE
        member.when(is_last_warp, functools.partial(self.form_reflection, k), None)
        member.receive(
            self.turn(k), 2 * BUNDLE * plan.dtype.itemsize * team.ceil_div(k + 1, BUNDLE)
        )

        x = self.load_own(self.column, 0, k)
        beside, pivot, tau, weight = member.unstack(
            self.group.load_run((self.column, 0), plan.pitch, REFLECTION)
        )
        beside, weight = team.real_part(beside), team.real_part(weight)
        product, column = correct(
            tuple(self.load_own(self.exchange, at, k) for at in self.exchanged(k))
        )
        v, p = team.select(is_last, pivot, x), (product - column * beside) * tau
        member.store(self.column, plan.pitch + REFLECTION, p, is_last, offsets=[0] * len(self.own))
        # In this order no product is of three entries, which could leave the range.
        half_vp = 0.5 * self.team_sum(team.real_product(v, p))
        w = p - v * weight * half_vp
        last_w = member.load(self.column, plan.pitch + REFLECTION) - pivot * weight * half_vp

        for i, vector in enumerate([v, w]):
            self.store_own(
                self.held, kept[0] + i * kept[1], conjugate(vector), self.places < kept[1]
            )
        self.save(k, v, tau, beside)
        self.start_column(k - 1, column - v * conjugate(last_w) - w * conjugate(pivot))

    def save(self, k: Value, v: Value, tau: Value, beside: Value) -> None:
        """By the team that owns row k, since its passes may still write that row back."""
        member, plan, owns = self.member, self.plan, self.group.owns(k)
        leads = owns & (member.team_rank == 0)
        shrink = 1 / reflections.headroom(plan.dtype, plan.order)
        member.store(self.pairs, 2 * k - 1, beside * shrink, leads)
        if self.taus:
            member.store(self.taus, k, tau, leads)
            self.store_own(self.matrix, k * plan.pitch, v, owns & (self.places < plan.pitch))

    def in_global_memory(self, _: Value, row: Value) -> Bundle:
        return Bundle(row, self.matrix, row * self.plan.pitch, self.plan.pitch)

    def in_shared_memory(self, place: Value, row: Value) -> Bundle:
        pitch = self.plan.resident_pitch
        return Bundle(row, self.held, place * (BUNDLE * pitch), pitch)

    def blocked_step(self, first: Value, done: Value, _: None) -> None:
        """The matrix lacks the updates of the panel's first `done` reflections."""
        member, plan, group, k = self.member, self.plan, self.group, first - done

        def multiply(bundle: Bundle, at_once: int) -> Exchanged:
            column = self.next_column(bundle, k)
            return passes.products(group, bundle, k, (self.column, 0), at_once), column

        def of_matrix(bundle: Bundle) -> None:
            self.publish(k, bundle, multiply(bundle, TILES_IN_FLIGHT))

        def of_panel(place: Value, is_live: Value) -> None:
            row = place * BUNDLE
            bundle = Bundle(row, self.held, row * plan.pitch, plan.pitch, is_live)
            for start, entries in zip(self.exchanged(k), multiply(bundle, 1), strict=True):
                index = start + plan.pitch + row + group.first_sum
                how: dict[str, Any] = {"offsets": range(plan.width), "width": plan.width}
                member.store(
                    self.exchange, index, entries, is_live & (group.rank < group.run), **how
                )

        def correct_by(row: Value, found: Exchanged) -> Exchanged:
            factors = -conjugate(self.load_own(self.held, (row ^ 1) * plan.pitch, k))
            product, entry = (
                member.load(self.exchange, at + plan.pitch + row) for at in self.exchanged(k)
            )
            return (
                team.multiply_add(factors, product, found[0]),
                team.multiply_add(factors, entry, found[1]),
            )

        group.each_bundle(k + 1, self.in_global_memory, of_matrix)
        group.each_place(team.ceil_div(2 * done, BUNDLE), of_panel)
        correct = functools.partial(member.loop, 0, 2 * done, 1, correct_by)
        self.finish_step(k, (2 * done * plan.pitch, plan.pitch), correct)

    def reduce_panel(self, done: Value, _: None) -> None:
        member, plan, group = self.member, self.plan, self.group
        first = plan.order - 1 - done
        step = functools.partial(self.blocked_step, first)
        member.loop(0, member.opaque(plan.panel), 1, step, None)
        left = first - plan.panel

        def update(bundle: Bundle) -> None:
            passes.update_by_panel(group, bundle, left, self.held)

        group.each_bundle(left, self.in_global_memory, update)
        member.barrier()

    def resident_step(self, done: Value, _: None) -> None:
        """The matrix lacks the last reflection's update, which this step's pass makes."""
        plan, group, k = self.plan, self.group, self.plan.resident_order - 1 - done
        start, pitch = plan.resident_entries, plan.resident_pitch
        vectors = (self.column, 0), (self.held, start), (self.held, start + pitch)

        def update_and_multiply(bundle: Bundle) -> None:
            products = passes.updated_products(group, bundle, k, *vectors)
            self.member.warp_barrier()
            self.publish(k, bundle, (products, self.next_column(bundle, k)))

        group.each_bundle(k + 1, self.in_shared_memory, update_and_multiply)
        self.finish_step(k, (start, pitch))

    def run(self) -> None:
        member, plan, group, n = self.member, self.plan, self.group, self.plan.order
        self.start_column(n - 1, conjugate(self.load_own(self.matrix, (n - 1) * plan.pitch, n)))
        leads = (group.cluster_rank == 0) & (member.team_rank == 0)
        member.store(self.pairs, 2 * n - 1, team.constant(0, self.pairs.dtype), leads)
        if plan.is_blocked:
            blocked_steps = member.opaque(n - plan.resident_order)
            member.loop(0, blocked_steps, plan.panel, self.reduce_panel, None)

        def bring_in(bundle: Bundle) -> None:
            passes.copy(group, self.in_global_memory(None, bundle.row), bundle, plan.resident_pitch)

        group.each_bundle(jnp.int32(plan.resident_order), self.in_shared_memory, bring_in)
        zeros, pitch = member.zeros(len(self.own), plan.dtype), plan.resident_pitch
        for start in plan.resident_entries, plan.resident_entries + pitch:
            self.store_own(self.held, start, zeros, self.places < pitch)
        member.barrier()
        # A team stops with its last row. So one that is sent anything also sends, and keeps pace.
        last = jnp.maximum(group.cluster_rank * BUNDLE, 1)
        member.loop(0, plan.resident_order - last, 1, self.resident_step, None)


def reduce(
    plan: ClusterPlan,
    target: team.Target,
    a: jax.Array,
    sizes: jax.Array | None,
    triangle: str | None,
    vectors: bool,
) -> Reduced:
    def body(
        member: ClusterMember, matrices: Buffer, pairs: Buffer, taus: Buffer | None = None
    ) -> None:
        _Reducer(member, plan, matrices, pairs, taus).run()

    matrices, scales = hermitian.scaled_copy(a, sizes, triangle, plan.pitch)
    outputs = {"pairs": jax.ShapeDtypeStruct((*a.shape[:-1], 2), scales.dtype)}
    if vectors:
        outputs["taus"] = jax.ShapeDtypeStruct(a.shape[:-1], a.dtype)
    matrices, pairs, *taus = team.launch(
        body,
        plan.policy,
        target,
        name="eigh_cluster_householder",
        inputs={},
        updated={"matrices": matrices},
        outputs=outputs,
        cluster_size=plan.cluster_size,
    )
    return Reduced(pairs, scales, matrices, *taus) if vectors else Reduced(pairs, scales)
