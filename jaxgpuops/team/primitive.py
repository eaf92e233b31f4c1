"""The primitive that runs a user's `program`. Its operands lead with vmap's axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.operation import Operation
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


def _no_derivative(*_: Any, program: Program, **__: Any) -> Any:
    raise TypeError(
        f"The team kernel {program.name} has no derivative; give it one with jax.custom_vjp or "
        "jax.custom_jvp, or pass its inputs through lax.stop_gradient."
    )


team_kernel: Operation = Operation(
    name="team",
    result_types=lambda *inputs, program: program.result_types(inputs),
    batch_axes=lambda *inputs, program: range(len(program.batch_shape(inputs))),
    reference=_sample_by_sample,
    plan=lambda target, *inputs, program: execute.plan(
        program, math.prod(program.batch_shape(inputs)), target.device
    ),
    kernel=lambda plan, target, *inputs, program: execute.launch(program, plan, target, inputs),
    jvp=_no_derivative,
    broadcasts=True,
    interprets=True,
)
