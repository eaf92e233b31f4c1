"""Shares a batch among threads.

With no sums, a thread takes one sample. Otherwise each place along the kept axes has `rows` groups
of `lanes` threads. A thread adds up every (rows * lanes)-th term in turn, its group joins their
sums, and a second launch adds the rows. None of that depends on the GPU, so nor do a result's bits.
"""

import dataclasses
import functools
import math

import numpy as np

from pallas_kernels import team
from pallas_kernels.fusion import staging
from pallas_kernels.fusion.problem import Batched, Problem

TEAM_SIZE = team.WARPGROUP_SIZE
SUMMING_THREADS = 2**17  # Enough to fill a GPU. More would only write more partial sums.
LEAST_TURNS = 8  # Of a thread with no group, so that the partial sums stay far under the operands.
LEAST_STAGED_OPERAND_BYTES = 96


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: Problem
    lanes: int = 1
    rows: int = 1
    # With no sums, and for a function that stops on zeros. See `reading_through_stage`.
    stages_first_operand: bool = False

    kernel = "fused"

    @property
    def places(self) -> int:
        return math.prod(self.problem.kept_shape)

    @property
    def terms(self) -> int:
        return math.prod(self.problem.summed_shape)

    @property
    def turns(self) -> int:
        return team.ceil_div(self.terms, self.rows * self.lanes)

    @property
    def threads(self) -> int:
        return self.rows * self.places * self.lanes

    @property
    def index_type(self) -> np.dtype:
        arrays = *self.problem.operands, *self.problem.results
        longest = max(math.prod(x.batch) * x.size for x in arrays)
        return team.index_type(longest * self.rows, 2 * self.problem.samples)

    def is_staged(self, result: Batched) -> bool:
        """Staging needs a warp to have consecutive samples."""
        long = [
            kept > 1
            for n, kept in zip(self.problem.batch, self.problem.kept_shape, strict=True)
            if n > 1
        ]
        consecutive = self.terms == 1 or (self.lanes > 1 and long == sorted(long, reverse=True))
        scattered = not result.batch_last and staging.helps(result.size, result.dtype)
        return consecutive and scattered and not self.problem.is_sum(result)

    @functools.cached_property
    def policy(self) -> team.TeamPolicy:
        staged = [(x.size, x.dtype) for x in self.problem.results if self.is_staged(x)]
        if self.stages_first_operand:
            staged.insert(0, (self.problem.operands[0].size, self.problem.operands[0].dtype))
        scratch = staging.scratch(TEAM_SIZE, staged)
        return team.TeamPolicy(team.ceil_div(self.threads, TEAM_SIZE), TEAM_SIZE, scratch=scratch)

    @property
    def reason(self) -> str:
        return f"{self.problem.name} fits in one thread"

    def __str__(self) -> str:
        work = "one sample a thread" if self.turns == 1 else f"{self.turns} samples a thread"
        return f"{self.policy}, {work}" + "; then their sums" * (self.rows > 1)


def choose(problem: Problem) -> Plan:
    single = Plan(problem)
    places, terms = single.places, single.terms
    if terms == 1:
        return single
    # Neighbouring threads should take neighbouring samples.
    last = max(axis for axis, size in enumerate(problem.batch) if size > 1)
    along_terms = problem.summed_shape[last] > 1 or places < team.WARP_SIZE
    lanes = team.WARP_SIZE if along_terms and terms >= team.WARP_SIZE else 1
    most_rows = team.ceil_div(terms, max(lanes, LEAST_TURNS))
    return Plan(problem, lanes, min(team.ceil_div(SUMMING_THREADS, places * lanes), most_rows))


def reading_through_stage(problem: Problem) -> Plan:
    """For a problem with no sums. Staged results leave L1 too small for threads' own long loads."""
    first = problem.operands[0]
    is_long = first.size * first.dtype.itemsize >= LEAST_STAGED_OPERAND_BYTES
    is_consecutive = first.batch == problem.batch and not first.batch_last
    helps = is_long and is_consecutive and staging.helps(first.size, first.dtype)
    return Plan(problem, stages_first_operand=helps)
