"""Whether the tensor cores can take a layer, and its tiling. Pure Python: nothing is timed."""

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np

from pallas_kernels import team
from pallas_kernels.convolution.tensor_core import candidates, cost
from pallas_kernels.convolution.tensor_core.problem import Problem
from pallas_kernels.convolution.tensor_core.schedule import Schedule
from pallas_kernels.convolution.tensor_core.tiling import ForwardTiling, GradientTiling

TYPES = {np.dtype(jnp.bfloat16), np.dtype(np.float16), np.dtype(np.float32)}
FEWEST_WEIGHTS = 64  # At a tap. With fewer, under a sixteenth of the smallest product is of use.
MOST_TAPS = 1024  # The planner lists them all,
MOST_BLOCKS = 8192  # and so it does the rows of inputs at each tap.
MOST_VIEWS = 17  # One for each phase of the data and of the result. Each takes 0.2 s to compile.
LARGEST_INDEX = 2**30  # Coordinates, and the numbers of tiles, are int32.
LONGEST_STRIDE = 2**38  # TMA allows 2^40 bytes.
SMALL_TILE = 1024  # A large problem has no tile of fewer results.


@dataclasses.dataclass(frozen=True)
class Plan:
    tiling: ForwardTiling | GradientTiling

    kernel = "implicit_gemm"

    @property
    def reason(self) -> str:
        problem = self.tiling.problem
        reason = "a dense layer suits the tensor cores" + ", in TF32" * (
            problem.dtype == np.float32
        )
        return reason + "; its few inputs are folded with the last axis's taps" * problem.folded

    def __str__(self) -> str:
        tiling = self.tiling
        tile, box = ("x".join(map(str, (s[-1], *s[:-1]))) for s in (tiling.team_tile, tiling.box))
        sums = f"{tiling.warpgroups} sums of 64x{tiling.columns}"
        text = f"{tiling.policy}, tile {tile}, box {box}, {sums}"
        splits = tiling.splits if isinstance(tiling, GradientTiling) else 1
        return text + f", split {splits} ways" * (splits > 1)


def takes(problem: Problem) -> bool:
    axes = problem.layer_axes
    if not (
        {problem.dtype, problem.result_type} <= TYPES
        and problem.layer_inputs * problem.layer_outputs >= FEWEST_WEIGHTS
        and 1 <= len(axes) <= 3
        and not any(axis.repeats_data or (axis.spread > 1 and problem.role == "w") for axis in axes)
        and problem.taps <= MOST_TAPS
        and problem.taps * team.ceil_div(problem.inputs, problem.row) <= MOST_BLOCKS
        and math.prod(axis.spread for axis in axes) <= MOST_VIEWS
    ):
        return False
    schedule = Schedule(problem, (False,) * len(problem.axes))
    views = [*schedule.data_views(()), *schedule.result_views(())]
    extents = [
        *(abs(offset) for load in schedule.loads for offset in load.offset),
        *(size for view in views for size in view.shape),
        math.prod(problem.result_shape) // SMALL_TILE,
    ]
    return (
        bool(schedule.loads)
        and len(views) <= MOST_VIEWS
        and all(min(view.shape) > 0 and max(view.strides) < LONGEST_STRIDE for view in views)
        and max(extents) < LARGEST_INDEX
    )


def ranked(
    problem: Problem, device: team.Device, c: cost.Constants = cost.FITTED
) -> list[ForwardTiling | GradientTiling]:
    """All the candidates, best first."""
    tilings = candidates.gradient if problem.role == "w" else candidates.forward
    return sorted(tilings(problem, device), key=lambda tiling: cost.cycles(tiling, c))


@functools.lru_cache(maxsize=256)
def plan(problem: Problem, device: team.Device) -> Plan | None:
    tilings = ranked(problem, device) if takes(problem) else []
    return Plan(tilings[0]) if tilings else None
