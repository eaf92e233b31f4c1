"""Joins, sums and copies of values among a team's lanes, in an order that never varies.

A value is a pytree of real scalars and vectors. In a team's collectives each thread counts once, by
its first lane, and every lane must take part. They pass values between warps through the exchange:
scratch with a buffer for each type, which `exchange_for` sizes.
"""

import collections
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.team.device import KIB, WARP_SIZE
from pallas_kernels.team.indexing import ceil_div, divide
from pallas_kernels.team.member import Member
from pallas_kernels.team.policy import TeamPolicy, lane_count
from pallas_kernels.team.values import Value, length_of

Join = Callable[[Value, Value], Value]
Leaves = Sequence[tuple[int, np.dtype]]  # The size and type of each leaf of a value.

SHUFFLED_BYTES = 32  # A larger value is joined in memory, by one copy of the join's code, not six.
TREE_BYTES = 16 * KIB  # Of the exchange for that. Threads that don't fit wait their turn.


def _leaves(x: Value) -> Leaves:
    return [(length_of(leaf) or 1, leaf.dtype) for leaf in jax.tree.leaves(x)]


def _bytes(leaves: Leaves) -> int:
    return sum(size * dtype.itemsize for size, dtype in leaves)


def _slots(collective: str, policy: TeamPolicy, leaves: Leaves) -> int:
    """How many values the exchange must hold at once. None if shuffles do it all."""
    if collective == "team_reduce" and _bytes(leaves) > SHUFFLED_BYTES:
        return max(min(policy.team_size // 2, TREE_BYTES // _bytes(leaves)), 1)
    warps = ceil_div(lane_count(policy), WARP_SIZE)
    return 0 if warps == 1 else 1 if collective == "team_broadcast" else warps


def exchange_for(collective: str, policy: TeamPolicy, leaves: Leaves) -> dict[np.dtype, int]:
    """The elements of each type that a team's collective needs. Name each by `exchange_name`."""
    sizes: collections.Counter[np.dtype] = collections.Counter()
    for size, dtype in leaves:
        sizes[dtype] += size * _slots(collective, policy, leaves)
    return +sizes


def exchange_name(dtype: np.dtype) -> str:
    return f"exchange of {dtype}"


class _Exchange:
    """Slots for values like `x`. Each element's slots lie together, and so in different banks."""

    def __init__(self, member: Member, collective: str, x: Value):
        self._member, self._structure = member, jax.tree.structure(x)
        self.slots = _slots(collective, member.policy, _leaves(x))
        self._places, used = [], collections.Counter[np.dtype]()
        for leaf in jax.tree.leaves(x):
            span = (length_of(leaf) or 1) * self.slots
            offsets = range(0, span, self.slots or 1) if length_of(leaf) else None
            self._places.append((exchange_name(leaf.dtype), used[leaf.dtype], offsets))
            used[leaf.dtype] += span

    def write(self, slot: Value, x: Value, mask: Value) -> None:
        for (name, start, offsets), leaf in zip(self._places, jax.tree.leaves(x), strict=True):
            self._member.store(
                self._member.scratch[name], start + slot, leaf, mask, offsets=offsets
            )

    def read(self, slot: Value) -> Value:
        leaves = [
            self._member.load(self._member.scratch[name], start + slot, offsets=offsets)
            for name, start, offsets in self._places
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def broadcast(self, x: Value, lane: Value) -> Value:
        self.write(0, x, self._member.lane == lane)
        self._member.barrier()
        x = self.read(0)
        self._member.barrier()  # The next collective reuses the exchange.
        return x


def _choose(member: Member, condition: Value, if_true: Value, if_false: Value) -> Value:
    return jax.tree.map(
        lambda a, b: member.compute("select", a.dtype, condition, b, a), if_true, if_false
    )


def shuffle(member: Member, x: Value, source: Value, lanes: int) -> Value:
    return jax.tree.map(lambda leaf: member.shuffle(leaf, source, lanes), x) if lanes > 1 else x


def join_in_warp(
    member: Member, x: Value, join: Join, lanes: int, step: int = 1, group: int = WARP_SIZE
) -> Value:
    """Joins every `step`-th of each aligned run of `lanes`. The whole `group` must reach it.

    The first lane joins them in order. The others have the same bits if the join commutes.
    """
    for level in range(step.bit_length() - 1, lanes.bit_length() - 1):
        distance = 1 << level
        swap = functools.partial(member.shuffle_xor, distance=distance, lanes=group)
        theirs = jax.tree.map(swap, x)
        if member.lanes % (2 * distance):  # The team ends inside a run.
            present = (member.lane ^ distance) < member.lanes
            x = member.when(present, lambda pair: (join(*pair), pair[1]), (x, theirs))[0]
        else:
            x = join(x, theirs)
    return x


def vector_reduce(member: Member, x: Value, join: Join) -> Value:
    lanes = member.vector_length
    return shuffle(member, join_in_warp(member, x, join, lanes, group=lanes), 0, lanes)


def team_reduce(member: Member, x: Value, join: Join) -> Value:
    exchange = _Exchange(member, "team_reduce", x)
    if _bytes(_leaves(x)) > SHUFFLED_BYTES:
        return exchange.broadcast(_join_in_memory(member, exchange, x, join), 0)
    lanes = min(1 << (member.lanes - 1).bit_length(), WARP_SIZE)
    x = join_in_warp(member, x, join, lanes, member.vector_length)
    if not exchange.slots:
        return shuffle(member, x, 0, WARP_SIZE)
    warp, place = divide(member.lane, WARP_SIZE)
    exchange.write(warp, x, place == 0)
    member.barrier()
    x = member.loop(1, exchange.slots, 1, lambda i, x: join(x, exchange.read(i)), exchange.read(0))
    member.barrier()
    return x


def _join_in_memory(member: Member, exchange: _Exchange, x: Value, join: Join) -> Value:
    """A binary tree, whose root is the first lane. At each level, pairs of threads share slots."""

    def join_level(level: Value, x: Value) -> Value:
        pair, sends = member.team_rank >> (level + 1), (member.team_rank >> level) & 1 == 1
        pairs = (member.team_size + (1 << level) - 1) >> (level + 1)
        in_tree = (member.team_rank & ((1 << level) - 1) == 0) & (pair < pairs)

        def join_pairs(first: Value, x: Value) -> Value:
            slot = pair - first
            has_slot = in_tree & (member.vector_rank == 0) & (slot >= 0) & (slot < exchange.slots)
            exchange.write(slot, x, has_slot & sends)
            member.barrier()
            x = member.when(has_slot & ~sends, lambda x: join(x, exchange.read(slot)), x)
            member.barrier()
            return x

        return member.loop(jnp.int32(0), pairs, exchange.slots, join_pairs, x)

    levels = member.opaque((member.team_size - 1).bit_length())
    return member.loop(jnp.int32(0), levels, 1, join_level, x)


def team_broadcast(member: Member, x: Value, rank: Value) -> Value:
    exchange, lane = _Exchange(member, "team_broadcast", x), rank * member.vector_length
    return exchange.broadcast(x, lane) if exchange.slots else shuffle(member, x, lane, WARP_SIZE)


def team_scan(member: Member, x: Value, zero: Value, join: Join) -> Value:
    """The join of the values of the threads before this one. The first gets `zero`."""
    exchange, length = _Exchange(member, "team_scan", x), member.vector_length
    warp, place = divide(member.lane, WARP_SIZE)
    inclusive = shuffle(member, x, 0, length)
    for level in range(length.bit_length() - 1, (min(member.lanes, WARP_SIZE) - 1).bit_length()):
        reaches = place >= 1 << level
        earlier = shuffle(member, inclusive, jnp.maximum(place - (1 << level), 0), WARP_SIZE)
        inclusive = _choose(member, reaches, join(earlier, inclusive), inclusive)
    earlier = shuffle(member, inclusive, jnp.maximum(place - length, 0), WARP_SIZE)
    exclusive = _choose(member, place >= length, earlier, zero)
    if not exchange.slots:
        return exclusive
    exchange.write(warp, inclusive, place == WARP_SIZE - 1)
    member.barrier()
    before = member.loop(jnp.int32(0), warp, 1, lambda i, x: join(x, exchange.read(i)), zero)
    member.barrier()
    return join(before, exclusive)
