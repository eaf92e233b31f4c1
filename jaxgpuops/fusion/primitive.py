"""The primitive that maps a `SampleFunction` over its operands' leading axes."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jaxgpuops._core import axes, compat, sharding
from jaxgpuops._core.operation import Operation
from jaxgpuops._core.primitive import OperationPrimitive, define
from jaxgpuops.fusion import cotangents, fit, reference, tangents
from jaxgpuops.fusion.sample import SampleFunction, refused
from jaxgpuops.fusion.slower import why_slower
from pallas_kernels import team
from pallas_kernels.fusion import kernel, plan
from pallas_kernels.fusion.problem import Batched


def _axes(*operands: Any, function: SampleFunction) -> list[axes.Role]:
    summed = {axis for result in function.results for axis in result.summed}
    return [
        axes.Summed() if axis in summed else axes.Batch(broadcasts=True)
        for axis in range(-len(function.batch_shape(operands)), 0)
    ]


def _plan(target: team.Target, *operands: Any, function: SampleFunction) -> plan.Plan:
    if isinstance(problem := fit.problem_of(operands, function), str):
        raise refused(problem)
    return plan.choose(problem)


def _kernel(
    chosen: plan.Plan, target: team.Target, *operands: jax.Array, function: SampleFunction
) -> list[jax.Array]:
    """`vmap` has moved each batch axis to the front. Moving it back lets XLA drop both moves."""
    problem, last = chosen.problem, len(chosen.problem.batch) - 1
    stored = [
        jnp.moveaxis(x, last, -1) if array.batch_last else x
        for x, array in zip(operands, problem.operands, strict=True)
    ]

    def shaped(x: jax.Array, array: Batched, like: Any) -> jax.Array:
        if not array.batch_last:
            return x.reshape(like.shape)
        shape = *like.shape[:last], *like.shape[last + 1 :], like.shape[last]
        return jnp.moveaxis(x.reshape(shape), -1, last)

    results = kernel.launch(chosen, target, stored)
    return list(map(shaped, results, problem.results, function.result_types(operands)))


fused_call: OperationPrimitive = define(
    Operation(
        name="fused_vmap",
        result_types=lambda *operands, function: function.result_types(operands),
        axes=_axes,
        reference=reference.by_vmap,
        plan=_plan,
        kernel=_kernel,
        jvp=lambda *args, **params: tangents.jvp(fused_call, *args, **params),
        transpose=lambda *args, **params: cotangents.transpose(fused_call, *args, **params),
        routine=reference.by_vmap,
        unsupported=lambda *operands, function: function.refusal,
        # A derivative is judged only now, since most are transposed and never run.
        slower=why_slower,
    )
)

_map_all_results = batching.fancy_primitive_batchers[fused_call]


def _map(
    axis: Any, operands: Any, dims: Any, /, *, function: SampleFunction, **how: Any
) -> tuple[list[Any], list[Any]]:
    """As under `jax.vmap`, a result that needs no mapped operand is not mapped."""
    mapped = [dim is not None for dim in dims]
    if all(mapped) or not any(mapped) or len(function.results) == 1:
        return _map_all_results(axis, operands, dims, function=function, **how)
    varies = [any(itertools.compress(needs, mapped)) for needs in function.needs]
    if all(varies):
        return _map_all_results(axis, operands, dims, function=function, **how)
    unmapped = [
        jax.ShapeDtypeStruct([n for i, n in enumerate(x.shape) if i != dim], x.dtype)
        for x, dim in zip(operands, dims, strict=True)
    ]
    found: dict[int, tuple[Any, Any]] = {}
    for group in sorted(set(varies)):
        wanted = [each == group for each in varies]
        part, kept = function.only(wanted, unmapped)
        own = [list(itertools.compress(xs, kept)) for xs in (operands, dims)]
        pairs = zip(*_map_all_results(axis, *own, function=part, **how), strict=True)
        found.update(zip(itertools.compress(itertools.count(), wanted), pairs, strict=True))
    results, result_dims = zip(*map(found.__getitem__, sorted(found)), strict=True)
    return list(results), list(result_dims)


def _drop_unused(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    avals = [variable.aval for variable in equation.invars]
    if not any(used):
        return [False] * len(avals), None
    # With explicit axes, any operand may be the one that gives the results their sharding.
    if all(used) or sharding.mesh_of(avals).explicit_axes:
        return [True] * len(avals), equation
    function, kept = equation.params["function"].only(used, avals)
    return kept, equation.replace(
        invars=list(itertools.compress(equation.invars, kept)),
        outvars=list(itertools.compress(equation.outvars, used)),
        params={**equation.params, "function": function},
    )


batching.fancy_primitive_batchers[fused_call] = _map
compat.register_dce_rule(fused_call, _drop_unused)
