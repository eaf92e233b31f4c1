"""What the tool needs to know of each planner. A new one joins with an entry in `PLANNERS`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgpuops.filtering import method, xla_fft
from pallas_kernels import team
from pallas_kernels.convolution.general import cost as general_cost
from pallas_kernels.convolution.general import direct as general_direct
from pallas_kernels.convolution.general import plan as general_plan
from pallas_kernels.convolution.general import problem as general_problem
from pallas_kernels.convolution.general import rolling
from pallas_kernels.convolution.general import tiling as general_tiling
from pallas_kernels.convolution.tensor_core import cost as dense_cost
from pallas_kernels.convolution.tensor_core import forward, weight_gradient
from pallas_kernels.convolution.tensor_core import plan as dense_plan
from pallas_kernels.convolution.tensor_core import problem as dense_problem
from pallas_kernels.convolution.tensor_core.tiling import ForwardTiling, GradientTiling
from pallas_kernels.filtering.direct import cost as direct_cost
from pallas_kernels.filtering.direct import global_memory, tiled
from pallas_kernels.filtering.direct import plan as direct_plan
from pallas_kernels.filtering.direct import tiling as direct_tiling
from pallas_kernels.filtering.fft import cost as fft_cost
from pallas_kernels.filtering.fft import plan as fft_plan
from pallas_kernels.filtering.fft import tiling as fft_tiling
from pallas_kernels.filtering.problem import Problem as FilterProblem
from pallas_kernels.filtering.separable import candidates as separable_candidates
from pallas_kernels.filtering.separable import cost as separable_cost
from pallas_kernels.filtering.separable import fused
from pallas_kernels.filtering.separable import plan as separable_plan
from pallas_kernels.filtering.separable import problem as separable_problem
from pallas_kernels.filtering.separable import tiling as separable_tiling

Array = jax.ShapeDtypeStruct
Constants = Any  # A frozen dataclass of positive floats.


class Program(NamedTuple):
    function: Callable[..., Any]
    operands: Sequence[Array]


@dataclasses.dataclass(frozen=True)
class Planner:
    """A *problem* here is the tuple of arguments that `ranked` takes before the device."""

    name: str
    # Has `ranked(*problem, device, constants)`, and plans by taking the first of that list.
    module: ModuleType
    constants: Constants
    problem_type: Any
    tiling_type: Any
    cycles: Callable[[Any, team.Device, Constants], float]  # What `ranked` sorts a tiling by.
    program: Callable[[Any, team.Target], Program]  # Runs a tiling.
    # What a problem's tilings may hold, and needn't store again.
    parts: Callable[..., Sequence[Any]] = lambda *problem: problem[:1]

    def ranked(self, problem: tuple, device: team.Device, constants: Constants) -> list[Any]:
        return _ranked(self.module, problem, device, constants)


@functools.lru_cache(maxsize=512)  # Each fit of a cross-validation asks for the same lists.
def _ranked(module: ModuleType, problem: tuple, device: team.Device, c: Constants) -> list[Any]:
    return module.ranked(*problem, device, c)


_bank_conflicts = functools.cache(direct_cost.bank_conflicts)


def _filter_program(problem: FilterProblem, correlate: Callable[..., jax.Array]) -> Program:
    return Program(
        functools.partial(correlate, fill=np.zeros((), problem.sum_type)),
        [
            Array(problem.data_shape, problem.data_type),
            Array(problem.filter_shape, problem.filter_type),
        ],
    )


def _direct_program(tiling: direct_tiling.Tiling, target: team.Target) -> Program:
    kernel = (
        tiled if direct_plan.plan_with(tiling, target.device).kernel == "tiled" else global_memory
    )
    return _filter_program(tiling.problem, functools.partial(kernel.correlate, tiling, target))


def _fft_program(tiling: fft_tiling.Tiling, target: team.Target) -> Program:
    return _filter_program(tiling.problem, functools.partial(fft_plan.correlate, tiling, target))


def _method_program(way: method.Way, target: team.Target) -> Program:
    problem = way.problem
    if way.name == method.DIRECT:
        return _direct_program(direct_plan.plan(problem, target.device).tiling, target)
    if way.name == method.FUSED:
        return _fft_program(fft_plan.ranked(problem, way.zero_fill, target.device)[0], target)
    windows = [axis.window for axis in problem.axes]
    return _filter_program(
        problem,
        lambda x, kernel, fill: xla_fft.correlate(x, kernel, windows, fill).astype(
            problem.result_type
        ),
    )


def _separable_program(tiling: separable_tiling.Tiling, target: team.Target) -> Program:
    problem, padded = tiling.problem, separable_candidates.with_padding(tiling)
    samples = math.prod(axis.outputs for axis in problem.axes if axis.paired)
    return Program(
        lambda data, *filters: fused.correlate(padded, target, data, filters),
        [
            Array((math.prod(axis.size for axis in problem.axes),), problem.data_type),
            *(Array((samples, problem.axes[a].taps), problem.sum_type) for a in problem.filtered),
        ],
    )


def _general_program(tiling: general_tiling.Tiling, target: team.Target) -> Program:
    problem, rolls = tiling.problem, isinstance(tiling, general_tiling.RollingTiling)
    kernel: Any = rolling if rolls else general_direct

    def flat(*names: str) -> list[Array]:
        return [Array((x.size,), x.dtype) for name in names if (x := getattr(problem, name))]

    if rolls and tiling.splits:
        gradient = functools.partial(kernel.filter_gradient, tiling, target)
        return Program(gradient, flat("data", "result"))
    names = "data", "filter", "bias"
    return Program(
        lambda *arrays: kernel.convolve(tiling, target, dict(zip(names, arrays, strict=False))),
        flat(*names),
    )


def _dense_program(tiling: ForwardTiling | GradientTiling, target: team.Target) -> Program:
    problem, axes = tiling.problem, tiling.problem.layer_axes
    data = problem.batch, *(axis.size for axis in axes), problem.layer_inputs
    if isinstance(tiling, GradientTiling):
        function = functools.partial(weight_gradient.weight_gradient, tiling, target)
        other = problem.batch, *(axis.outputs for axis in axes), problem.layer_outputs
    else:
        function = functools.partial(forward.convolve, tiling, target)
        other = problem.layer_outputs, *(axis.taps for axis in axes), problem.layer_inputs
    return Program(function, [Array(data, problem.dtype), Array(other, problem.dtype)])


PLANNERS = {
    planner.name: planner
    for planner in (
        Planner(
            name="direct",
            module=direct_plan,
            constants=direct_cost.FITTED,
            problem_type=tuple[FilterProblem],
            tiling_type=direct_tiling.Tiling,
            cycles=lambda t, device, c: direct_cost.cycles(t, device, c, _bank_conflicts(t)),
            program=_direct_program,
        ),
        Planner(
            name="fft",
            module=fft_plan,
            constants=fft_cost.FITTED,
            problem_type=tuple[FilterProblem, bool],
            tiling_type=fft_tiling.Tiling,
            cycles=fft_cost.cycles,
            program=_fft_program,
        ),
        Planner(
            name="method",
            module=method,
            constants=method.FITTED,
            problem_type=tuple[FilterProblem, bool],
            tiling_type=method.Way,
            cycles=method.cycles,
            program=_method_program,
        ),
        Planner(
            name="separable",
            module=separable_plan,
            constants=separable_cost.FITTED,
            problem_type=tuple[separable_problem.Problem],
            tiling_type=separable_tiling.Tiling,
            cycles=separable_cost.cycles,
            program=_separable_program,
        ),
        Planner(
            name="general",
            module=general_plan,
            constants=general_cost.FITTED,
            problem_type=tuple[general_problem.Problem, bool],
            tiling_type=general_tiling.Tiling,
            cycles=general_cost.cycles,
            program=_general_program,
            parts=lambda problem, for_filter: [problem, problem.for_filter()],
        ),
        Planner(
            name="tensor_core",
            module=dense_plan,
            constants=dense_cost.FITTED,
            problem_type=tuple[dense_problem.Problem],
            tiling_type=ForwardTiling | GradientTiling,
            cycles=lambda tiling, device, c: dense_cost.cycles(tiling, c),
            program=_dense_program,
        ),
    )
}
