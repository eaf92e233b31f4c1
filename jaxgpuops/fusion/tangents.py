"""The tangents of a fused call, which are a call of the same primitive on another function.

That call takes the operands themselves and computes the function again, so nothing else is saved
for the backward pass.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxgpuops._core import compat
from jaxgpuops._core.choice import Implementation
from jaxgpuops.fusion import custom_rules, jaxprs, reference
from jaxgpuops.fusion.sample import SampleFunction, left_to_xla, refused
from jaxgpuops.fusion.some_results import Bind, call_only, spread

DERIVATIVE = "the derivative of "  # How the name of one starts.


def jvp(
    call: Bind,
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    *,
    function: SampleFunction,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    results = call(*primals, function=function, implementation=implementation)
    return results, _tangents(call, primals, tangents, results, function, implementation)


def _of_whole_batch(
    call: Bind, primals: Any, tangents: Any, results: Any, function: SampleFunction, why: str
) -> list[Any]:
    """The batch as one sample for XLA, so that `jax.vmap` comes before the derivative."""
    each = dataclasses.replace(function, of_batch=None)
    with jaxprs.sample_settings():
        trace = jax.make_jaxpr(functools.partial(reference.by_vmap, function=each))
        whole = left_to_xla(function.name, trace(*map(jaxprs.plain, map(jax.typeof, primals))), why)
    shardings = [jax.typeof(x).sharding for x in results]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return _tangents(call, primals, tangents, results, whole, "auto")

    def run(*given: Any) -> list[Any]:
        found = _tangents(call, given[0], given[1], results, whole, "auto")
        zeros = (ad.Zero(jaxprs.plain(jax.typeof(x)).to_tangent_aval()) for x in results)
        pairs = zip(found, zeros, strict=True)
        return [ad.instantiate_zeros(zero) if x is None else x for x, zero in pairs]

    with jax.sharding.use_abstract_mesh(mesh):  # A sample's type would have it gathered.
        return list(jax.sharding.auto_axes(run, out_sharding=shardings)(primals, tangents))


def _tangents(
    call: Bind,
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    results: Sequence[jax.Array],
    function: SampleFunction,
    implementation: Implementation,
) -> list[jax.Array | None]:
    name, moved = _derivative_name(function.name), [tangent is not None for tangent in tangents]
    with jaxprs.sample_settings():
        jaxpr, moves = compat.jvp_jaxpr(function.jaxpr, moved, False)
    if custom_rules.has_backward_rule(jaxpr) and (
        why := custom_rules.why_summed_first(name, function, primals, moved)
    ):
        if implementation in ("pallas", "interpret"):
            raise refused(why)
        return _of_whole_batch(call, primals, tangents, results, function, why)
    both = dataclasses.replace(
        function,
        name=name,
        jaxpr=jaxpr,
        of_batch=None,
        operands=(*function.operands, *itertools.compress(function.operands, moved)),
        results=(*function.results, *itertools.compress(function.results, moves)),
    )
    operands = *primals, *itertools.compress(tangents, moved)
    wanted = [False] * len(results) + [True] * sum(moves)
    derivatives = call_only(call, both, wanted, operands, implementation=implementation)
    return spread(derivatives[len(results) :], moves)


def _derivative_name(name: str) -> str:
    return name if name.startswith(DERIVATIVE) else DERIVATIVE + name
