"""The transpose of a fused call, which is the same primitive on the transposed function.

The cotangent of a shared operand is a sum over the batch.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from jaxgpuops._core.choice import Implementation
from jaxgpuops.fusion import custom_rules, fit, jaxprs, reference, tables
from jaxgpuops.fusion.sample import Layout, SampleFunction, left_to_xla
from jaxgpuops.fusion.slower import why_slower
from jaxgpuops.fusion.some_results import Bind, call_only, spread
from jaxgpuops.fusion.table_sums import add_into_table
from pallas_kernels import team


def _type_of(operand: Any) -> Any:
    return operand.aval if ad.is_undefined_primal(operand) else jax.typeof(operand)


def _known(operands: Sequence[Any]) -> list[jax.Array]:
    return [x for x in operands if not ad.is_undefined_primal(x)]


def _transposed(f: Callable[..., Any], avals: Sequence[Any], linear: Sequence[bool]) -> Any:
    """A function of f's other operands and its cotangents, which gives the linear operands'."""
    count = len(linear) - sum(linear)

    def backward(*arguments: Any) -> Any:
        def forward(*unknown: Any) -> Any:
            sources = iter(arguments[:count]), iter(unknown)
            return list(f(*(next(sources[is_linear]) for is_linear in linear)))

        transpose = jax.linear_transpose(forward, *itertools.compress(avals, linear))
        return transpose(list(arguments[count:]))

    return backward


def _shaped_like(x: jax.Array, shape: Sequence[Any]) -> jax.Array:
    """Along each axis where the two differ, `x` has one slice or repeats one."""
    for axis, size in enumerate(shape):
        if x.shape[axis] not in (size, 1):
            x = jax.lax.slice_in_dim(x, 0, 1, axis=axis)
    return jnp.broadcast_to(x, shape)


def _transposed_vmap(
    function: SampleFunction, linear: Sequence[bool], types: Sequence[Any], arguments: Sequence[Any]
) -> Any:
    """`jax.vmap` of the transposed function would copy a shared cotangent for each sample.

    `types` are those of the linear operands, and `arguments` the others and then the cotangents.
    """
    count = len(linear) - sum(linear)
    sources = iter(arguments[:count]), iter(types)
    avals = [next(sources[is_linear]) for is_linear in linear]
    pairs = zip(arguments[count:], function.result_types(avals), strict=True)
    cotangents = [_shaped_like(x, like.shape) for x, like in pairs]
    batched = functools.partial(reference.by_vmap, function=function)
    with jaxprs.sample_settings():
        return _transposed(batched, avals, linear)(*arguments[:count], *cotangents)


def _backward(function: SampleFunction, operands: Sequence[Any], also: Any = None) -> Any:
    """The transposed function. `also` is a jaxpr of the known operands, whose results follow."""
    avals, samples = list(map(_type_of, operands)), function.jaxpr.in_avals
    linear = list(map(ad.is_undefined_primal, operands))
    batch, known = function.batch_shape(avals), [not is_linear for is_linear in linear]

    has_rule = custom_rules.has_backward_rule(function.jaxpr)
    # A user's rule must get its constant residuals as JAX arrays, so they are traced too.
    forward = jaxprs.opened(function.jaxpr) if has_rule else function.jaxpr
    constants = function.jaxpr.consts if has_rule else []

    def backward(traced: Sequence[Any], *arguments: Any) -> list[Any]:
        f = functools.partial(jaxpr_as_fun(forward), *traced)
        results = _transposed(f, samples, linear)(*arguments)
        return [*results, *(jaxpr_as_fun(also)(*arguments[: sum(known)]) if also else ())]

    def layout_of_cotangent(layout: Layout, aval: Any) -> Layout:
        shared = (axis - len(batch) for axis, size in enumerate(batch) if aval.shape[axis] != size)
        return Layout(layout.batch_last, tuple(shared))

    with jaxprs.sample_settings():
        inputs = *itertools.compress(samples, known), *function.jaxpr.out_avals
        jaxpr = jax.make_jaxpr(backward)(forward.in_avals[: len(constants)], *inputs)
    jaxpr = jaxprs.with_constants(jaxpr, constants) if constants else jaxpr
    results = list(itertools.compress(map(layout_of_cotangent, function.operands, avals), linear))
    transposed = dataclasses.replace(
        function,
        jaxpr=jaxpr,
        of_batch=None,
        operands=(
            *itertools.compress(function.operands, known),
            *(Layout(result.batch_last) for result in function.results),
        ),
        results=(*results, *[Layout()] * (len(jaxpr.out_avals) - len(results))),
    )
    if also or has_rule or not any(x.summed for x in results):
        return transposed

    def of_batch(*arguments: jax.Array) -> Any:
        types = transposed.result_types(arguments)
        return _transposed_vmap(function, linear, types, arguments)

    return dataclasses.replace(transposed, of_batch=of_batch)


def _run(
    call: Bind, backward: SampleFunction, arguments: list[Any], batch: Any, **how: Any
) -> list[Any]:
    """A launch sums over one set of axes. The first also gives the results that are no sums."""
    if backward.batch_shape(arguments) != batch:  # Only a linear operand had some axis's length.
        last = arguments[-1]
        arguments = [*arguments[:-1], jnp.broadcast_to(last, (*batch, *last.shape[len(batch) :]))]
    results = [None] * len(backward.results)
    for i, axes in enumerate(sorted({x.summed for x in backward.results} - {()}) or [()]):
        wanted = [x.summed == axes or (i == 0 and not x.summed) for x in backward.results]
        found = call_only(call, backward, wanted, arguments, **how)
        results = [new if old is None else old for old, new in zip(results, found, strict=True)]
    return results


def _by_transposing_vmap(
    call: Bind, function: SampleFunction, operands: Sequence[Any], cotangents: Any, why: str
) -> list[Any]:
    """The whole batch as one sample for XLA, so that no further derivative copies a sum either."""
    linear = list(map(ad.is_undefined_primal, operands))
    types = [jaxprs.plain(x.aval) for x in itertools.compress(operands, linear)]
    arguments = [*_known(operands), *cotangents]
    with jaxprs.sample_settings():
        trace = jax.make_jaxpr(lambda *xs: _transposed_vmap(function, linear, types, xs))
        jaxpr = trace(*(jaxprs.plain(jax.typeof(x)) for x in arguments))
    whole = left_to_xla(function.name, jaxpr, why)
    run = functools.partial(call, function=whole, implementation="auto")
    shardings = [x.aval.sharding for x in operands if ad.is_undefined_primal(x)]
    if mesh := next((s.mesh for s in shardings if s.mesh.explicit_axes), None):
        with jax.sharding.use_abstract_mesh(mesh):  # A sample's type would have it gathered.
            return jax.sharding.auto_axes(run, out_sharding=shardings)(*arguments)
    return run(*arguments)


def _into_tables(reads: tables.Reads, operands: Sequence[Any], found: Sequence[Any]) -> list[Any]:
    """From the cotangents of the other operands, those of the reads, and the reads' places."""
    count = sum(reads.tables.values())
    others, terms, places = map(iter, (found, found[-2 * count :], found[-count:]))

    def cotangent(i: int, aval: Any) -> jax.Array:
        if i not in reads.tables:
            return next(others)
        depth = aval.ndim - reads.linear.in_avals[i].ndim

        def joined(parts: Any) -> jax.Array:
            own = itertools.islice(parts, reads.tables[i])
            return jnp.concatenate([x.reshape(*x.shape[:depth], -1) for x in own], -1)

        return add_into_table(joined(places), joined(terms), aval.size).reshape(aval.shape)

    return [cotangent(i, x.aval) for i, x in enumerate(operands) if ad.is_undefined_primal(x)]


def _of_linear_operands(
    call: Bind,
    function: SampleFunction,
    operands: Sequence[Any],
    cotangents: Sequence[jax.Array],
    implementation: Implementation,
) -> list[Any]:
    batch = function.batch_shape(list(map(_type_of, operands)))
    is_fixed = isinstance(samples := math.prod(batch), int) and samples > 0
    reads = tables.separate(function, operands, batch) if is_fixed else None
    if reads:
        layouts = *function.operands, *[Layout()] * (len(reads.operands) - len(operands))
        of_reads = dataclasses.replace(function, jaxpr=reads.linear, operands=layouts)
        backward, known = _backward(of_reads, reads.operands, reads.places), _known(reads.operands)
    else:
        backward, known = _backward(function, operands), _known(operands)
    may_transpose = implementation == "auto" and not custom_rules.has_backward_rule(function.jaxpr)
    may_copy = may_transpose and any(x.summed for x in backward.results)
    if may_copy and isinstance(unfit := fit.compile_for_thread(backward), str):
        return _by_transposing_vmap(call, function, operands, cotangents, unfit)
    if reads and may_transpose:
        terms = sum(x.aval.size for x in reads.operands[len(operands) :])
        device = team.supported_or_assumed(team.present_device())
        if why := why_slower(device, *known, *cotangents, function=backward, table_terms=terms):
            return _by_transposing_vmap(call, function, operands, cotangents, why)
    found = _run(call, backward, [*known, *cotangents], batch, implementation=implementation)
    return _into_tables(reads, operands, found) if reads else found


def transpose(
    call: Bind,
    cotangents: Sequence[jax.Array | None],
    *operands: Any,
    function: SampleFunction,
    implementation: Implementation,
) -> list[jax.Array | None]:
    # An absent cotangent is no zero: a zero would multiply an infinite slope, and give NaN.
    function, kept = function.only([c is not None for c in cotangents], [*map(_type_of, operands)])
    used, given = list(itertools.compress(operands, kept)), [c for c in cotangents if c is not None]
    linear = list(map(ad.is_undefined_primal, used))
    found = _of_linear_operands(call, function, used, given, implementation) if any(linear) else []
    return spread(spread(found, linear), kept)
