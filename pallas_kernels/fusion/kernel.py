"""Runs a compiled function on every sample, and adds up the results that are sums."""

import dataclasses
import math
import operator
import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import partial_sums, team
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.fusion.plan import Plan
from pallas_kernels.fusion.problem import Batched, operand_name
from pallas_kernels.fusion.staging import Stage
from pallas_kernels.team import Buffer, Complex, Member, Value, collectives
from pallas_kernels.team.compiler.execute import Lane


def _sample_of(buffer: Buffer, array: Batched, place: Sequence[Value]) -> Buffer:
    """The part that belongs to the sample at this place in the batch."""
    strides = [stride * array.size for stride in team.strides_of(array.batch)]
    if array.batch_last:
        strides[-1] = 1
    start = sum(at * step for at, step, n in zip(place, strides, array.batch, strict=True) if n > 1)
    return buffer.part(start, array.size, array.batch[-1] if array.batch_last else 1)


def _store(member: Member, sample: Buffer, value: Value, mask: Value) -> None:
    width = team.access_width(sample.size, sample.dtype.itemsize) if sample.stride == 1 else 1
    offsets = range(sample.size) if sample.size > 1 else None
    member.store(sample, np.int32(0), value, mask, offsets=offsets, width=width)


def _zeros(member: Member, result: Batched) -> Value:
    dtype = team.sum_type(result.dtype)
    return member.zeros(result.size, dtype) if result.size > 1 else team.constant(0, dtype)


@dataclasses.dataclass
class _Thread:
    plan: Plan
    member: Member
    buffers: Mapping[str, Buffer]

    def __post_init__(self) -> None:
        plan, member = self.plan, self.member
        self.number = member.league_rank.astype(plan.index_type) * member.team_size + member.lane
        self.exists = self.number < plan.threads
        group, self.lane = team.divide(self.number, plan.lanes)
        # A thread past the end repeats a real sample, since on any other a loop might not stop.
        group = jnp.minimum(group, plan.rows * plan.places - 1)
        self.row, self.kept = team.unravel(group, (plan.rows, plan.places))

    def _results(self, place: Sequence[Value]) -> list[Value]:
        problem = self.plan.problem
        names = map(operand_name, range(len(problem.operands)))
        samples = {
            name: _sample_of(self.buffers[name], x, place)
            for name, x in zip(names, problem.operands, strict=True)
        }
        if self.plan.stages_first_operand:
            name, size = operand_name(0), problem.operands[0].size
            stage = Stage(self.member, self.buffers[name], size, *self._warp_samples(0))
            samples[name] = stage.fetch()
        parts = iter(Lane(self.member, samples).run(problem.body, []))
        if self.plan.stages_first_operand:
            self.member.warp_barrier()
        return [
            Complex(next(parts), next(parts)) if team.is_complex(x.dtype) else next(parts)
            for x in problem.results
        ]

    def _warp_samples(self, first_term: Value) -> tuple[Value, Value]:
        """The number of the warp's first sample, and how many it has."""
        plan = self.plan
        if plan.terms == 1:
            first = self.number & -team.WARP_SIZE
            count = plan.places - first
        else:
            first = self.kept * plan.terms + first_term
            count = (plan.terms - first_term) * self.exists.astype(plan.index_type)
        return first, jnp.clip(count, 0, team.WARP_SIZE).astype(np.int32)

    def take_turn(self, turn: Value, sums: dict[int, Value]) -> dict[int, Value]:
        plan, problem, member = self.plan, self.plan.problem, self.member
        first_term = (turn * plan.rows + self.row) * plan.lanes
        term, sums = first_term + self.lane, dict(sums)
        is_real = self.exists & (term < plan.terms)
        kept = team.unravel(self.kept, problem.kept_shape)
        summed = team.unravel(jnp.minimum(term, plan.terms - 1), problem.summed_shape)
        place = list(map(operator.add, kept, summed))
        for i, (result, value) in enumerate(
            zip(problem.results, self._results(place), strict=True)
        ):
            buffer = self.buffers[f"result {i}"]
            if i in sums:
                value = team.convert(value, team.sum_type(result.dtype))
                sums[i] += team.select(is_real, value, 0)
            elif plan.is_staged(result) and result.dtype.name in member.scratch:
                Stage(member, buffer, result.size, *self._warp_samples(first_term)).store(value)
            else:
                _store(member, _sample_of(buffer, result, place), value, is_real)
        return sums

    def run(self) -> None:
        plan, problem, member = self.plan, self.plan.problem, self.member
        sums = {i: _zeros(member, x) for i, x in enumerate(problem.results) if problem.is_sum(x)}
        if plan.turns == 1:
            sums = self.take_turn(0, sums)
        else:  # The count is hidden, or a short loop would copy the whole function.
            start = jnp.zeros((), plan.index_type)
            sums = member.loop(
                start, member.opaque(0) + (start + plan.turns), 1, self.take_turn, sums
            )
        place = [self.row, *team.unravel(self.kept, problem.kept_shape)]
        for i, total in sums.items():
            total = collectives.join_in_warp(member, total, operator.add, plan.lanes)
            rows = problem.results[i]._replace(batch=(plan.rows, *problem.kept_shape))
            sample = _sample_of(self.buffers[f"result {i}"], rows, place)
            total = team.convert(total, sample.dtype)
            _store(member, sample, total, self.exists & (self.lane == 0))


def launch(plan: Plan, target: team.Target, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The results are flat."""
    problem, outputs = plan.problem, {}
    for i, result in enumerate(problem.results):
        size = math.prod(result.batch) * result.size
        outputs[f"result {i}"] = (
            jax.ShapeDtypeStruct((plan.rows, size), team.sum_type(result.dtype))
            if problem.is_sum(result) and plan.rows > 1
            else jax.ShapeDtypeStruct((size,), result.dtype)
        )
    results = team.launch(
        lambda member, /, **buffers: _Thread(plan, member, buffers).run(),
        plan.policy,
        target,
        name="fused_" + re.sub(r"\W+", "_", problem.name, flags=re.ASCII).strip("_"),
        inputs={operand_name(i): x for i, x in enumerate(operands)},
        outputs=outputs,
    )
    return [
        partial_sums.add_up(x, Epilogue(x.dtype, result.dtype), target) if x.ndim == 2 else x
        for x, result in zip(results, problem.results, strict=True)
    ]
