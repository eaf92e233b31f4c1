"""The primitive that runs a user's `program`. Its operands lead with vmap's axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.choice import Setting
from jaxgpuops._core.operation import Launch, Lax, Operation, Route, can_launch
from jaxgpuops._core.primitive import OperationPrimitive, define
from pallas_kernels import team
from pallas_kernels.team.compiler import execute
from pallas_kernels.team.compiler.program import Program


def _sample_by_sample(*inputs: jax.Array, program: Program) -> list[jax.Array]:
    """For a batch that no launch can hold: an empty one, or one of symbolic size."""
    batch = program.batch_shape(inputs)
    if 0 in batch:
        return [jnp.zeros(x.shape, x.dtype) for x in program.result_types(inputs)]

    def run(i: jax.Array) -> list[jax.Array]:
        sample = [
            x[0] if x.shape[0] == 1 else lax.dynamic_index_in_dim(x, i, 0, False) for x in inputs
        ]
        return team_kernel(*sample, program=program, implementation="reference")

    return lax.map(run, jnp.arange(batch[0]))


def _plan(target: team.Target, *inputs: Any, program: Program) -> execute.Plan:
    return execute.plan(program, math.prod(program.batch_shape(inputs)), target.device)


def _to_interpreter(route: Route, setting: Setting, *inputs: Any, program: Program) -> Route:
    """A user's kernel has no reference but the interpreter."""
    if isinstance(route, Lax) and can_launch([*inputs, *program.result_types(inputs)]):
        target = setting.target(interpret=True)
        return Launch(_plan(target, *inputs, program=program), target)
    return route


def _no_derivative(*_: Any, program: Program, **__: Any) -> Any:
    raise TypeError(
        f"The team kernel {program.name} has no derivative; give it one with jax.custom_vjp or "
        "jax.custom_jvp, or pass its inputs through lax.stop_gradient."
    )


team_kernel: OperationPrimitive = define(
    Operation(
        name="team",
        result_types=lambda *inputs, program: program.result_types(inputs),
        axes=lambda *inputs, program: (
            [axes.Batch(broadcasts=True)] * len(program.batch_shape(inputs))
        ),
        reference=_sample_by_sample,
        plan=_plan,
        kernel=lambda plan, target, *inputs, program: execute.launch(program, plan, target, inputs),
        jvp=_no_derivative,
        reroute=_to_interpreter,
    )
)
