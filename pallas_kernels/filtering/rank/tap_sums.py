"""The kernel for a structure's gradient: for each tap, the sum of the cotangents that chose it.

Each thread has a bin of its own for every tap, so the sums need no atomics and have one order.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.partial_sums import add_up
from pallas_kernels.team import Buffer, Member, Value

MOST_BINS = 2**20
BIN_BYTES = 56 * team.KIB  # Of a team, unless one warp needs more.
LOADS = 8  # Of each operand, that a thread waits for together.
MOST_TEAMS = 4096  # Past so many, a sample gets no more of them.


@dataclasses.dataclass(frozen=True)
class Plan:
    samples: int
    length: int  # Of each sample.
    bins: int
    dtype: np.dtype  # Of the sums.
    splits: int  # Teams that share a sample.
    policy: team.TeamPolicy

    kernel = "tap_sums"
    reason = "each thread has a bin for every tap"

    def __str__(self) -> str:
        return f"{self.policy}, split {self.splits} ways"


def plan(samples: int, length: int, bins: int, dtype: np.dtype, device: team.Device) -> Plan:
    warp_bytes = team.WARP_SIZE * bins * dtype.itemsize
    team_size = team.WARP_SIZE * min(max(BIN_BYTES // warp_bytes, 1), 8)
    # A thread clears and adds up all its bins, so it should have about as many elements.
    splits = min(
        team.ceil_div(length, team_size * max(bins, 8 * LOADS)), team.ceil_div(MOST_TEAMS, samples)
    )
    scratch = team.Scratch((bins, team_size), dtype, int(warp_bytes > device.max_shared_bytes))
    policy = team.TeamPolicy(splits * samples, team_size, scratch={"bins": scratch})
    return Plan(samples, length, bins, dtype, splits, policy)


def sum_by_tap(plan: Plan, target: team.Target, values: jax.Array, taps: jax.Array) -> jax.Array:
    size, index_type = plan.policy.team_size, team.index_type(values.size)
    offsets = range(0, LOADS * size, size)

    def body(member: Member, values: Buffer, taps: Buffer, out: Buffer) -> None:
        bins, own = member.scratch["bins"], member.team_rank
        split, sample = team.divide(member.league_rank.astype(index_type), plan.samples)
        zero = team.constant(0, plan.dtype)
        member.team_range(bins.size, lambda i: member.store(bins, i, zero))

        def add_to_bins(first: Value, _: None) -> None:
            index = sample * plan.length + first
            live = member.constants(offsets, index_type) < plan.length - first
            terms = member.load_as(plan.dtype, values, index, live, offsets=offsets)
            tap = member.load(taps, index, live, offsets=offsets)
            places = member.compute("convert_element_type", np.dtype(np.int32), tap) * size + own
            for place, term in zip(*map(member.unstack, (places, terms)), strict=True):
                member.store(bins, place, member.load(bins, place) + term)

        turn = LOADS * size
        member.loop(split * turn + own, plan.length, plan.splits * turn, add_to_bins, None)
        member.barrier()

        def add_threads(tap: Value) -> None:
            def add(i: Value, total: Value) -> Value:  # Each lane starts in another bank.
                return total + member.load(bins, tap * size + team.divide(i + own, size)[1])

            index = member.league_rank.astype(jnp.int64) * plan.bins + tap
            member.store(out, index, member.loop(0, size, 1, add, zero))

        member.team_range(plan.bins, add_threads)

    (parts,) = team.launch(
        body,
        plan.policy,
        target,
        name="rank_tap_sums",
        inputs={"values": values, "taps": taps},
        outputs={"out": jax.ShapeDtypeStruct((plan.splits, plan.samples * plan.bins), plan.dtype)},
    )
    return add_up(parts, Epilogue(plan.dtype, plan.dtype, plan.splits), target)
