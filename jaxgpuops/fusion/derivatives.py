"""The derivatives of a fused call, which are calls of the same primitive on other functions.

The tangents' call takes the operands themselves and computes the function again, so nothing else is
saved for the backward pass. Each rule takes the primitive first.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from jaxgpuops._core.choice import Implementation
from jaxgpuops.fusion import fit, jaxprs, reference
from jaxgpuops.fusion.sample import Layout, SampleFunction

Call = Callable[..., list[jax.Array]]


def _spread(values: Sequence[Any], places: Sequence[bool]) -> list[Any]:
    given = iter(values)
    return [next(given) if is_here else None for is_here in places]


def _call_only(
    call: Call,
    function: SampleFunction,
    results: Sequence[bool],
    operands: Sequence[Any],
    **how: Any,
) -> list[Any]:
    """None for each of the other results."""
    if not any(results):
        return [None] * len(results)
    function, kept = function.only(results, operands)
    return _spread(call(*itertools.compress(operands, kept), function=function, **how), results)


def jvp(
    call: Call,
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    *,
    function: SampleFunction,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    results = call(*primals, function=function, implementation=implementation)
    moved = [tangent is not None for tangent in tangents]
    with jaxprs.sample_settings():
        jaxpr, moves = ad.jvp_jaxpr(function.jaxpr, moved, False)
    both = dataclasses.replace(
        function,
        name=_derivative_name(function.name),
        jaxpr=jaxpr,
        operands=(*function.operands, *itertools.compress(function.operands, moved)),
        results=(*function.results, *itertools.compress(function.results, moves)),
    )
    operands = *primals, *itertools.compress(tangents, moved)
    wanted = [False] * len(results) + [True] * sum(moves)
    derivatives = _call_only(call, both, wanted, operands, implementation=implementation)
    return results, _spread(derivatives[len(results) :], moves)


def _derivative_name(name: str) -> str:
    return name if name.startswith("the derivative of ") else f"the derivative of {name}"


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


def _backward(function: SampleFunction, avals: Sequence[Any], linear: Sequence[bool]) -> Any:
    """The transposed function. The cotangent of a shared operand is a sum."""
    batch, known = function.batch_shape(avals), [not is_linear for is_linear in linear]
    samples = function.jaxpr.in_avals
    with jaxprs.sample_settings():
        backward = _transposed(jaxpr_as_fun(function.jaxpr), samples, linear)
        jaxpr = jax.make_jaxpr(backward)(
            *itertools.compress(samples, known), *function.jaxpr.out_avals
        )

    def layout_of_cotangent(layout: Layout, aval: Any) -> Layout:
        shared = (axis - len(batch) for axis, size in enumerate(batch) if aval.shape[axis] != size)
        return Layout(layout.batch_last, tuple(shared))

    return dataclasses.replace(
        function,
        jaxpr=jaxpr,
        operands=(
            *itertools.compress(function.operands, known),
            *(Layout(result.batch_last) for result in function.results),
        ),
        results=tuple(
            itertools.compress(map(layout_of_cotangent, function.operands, avals), linear)
        ),
    )


def transpose(
    call: Call,
    cotangents: Sequence[jax.Array | None],
    *operands: Any,
    function: SampleFunction,
    implementation: Implementation,
) -> list[jax.Array | None]:
    # An absent cotangent is no zero: a zero would multiply an infinite slope, and give NaN.
    avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands]
    function, kept = function.only([c is not None for c in cotangents], avals)
    operands, avals = (list(itertools.compress(xs, kept)) for xs in (operands, avals))  # type: ignore[assignment]
    linear = list(map(ad.is_undefined_primal, operands))
    if not any(linear):
        return [None] * len(kept)
    arguments = [
        x for x in (*operands, *cotangents) if not (x is None or ad.is_undefined_primal(x))
    ]
    backward = _backward(function, avals, linear)
    batch, sums = function.batch_shape(avals), {x.summed for x in backward.results} - {()}

    if sums and implementation in ("auto", "reference"):
        # `jax.vmap` of the backward function would copy a shared cotangent for each sample.
        why = (
            fit.compile_for_thread(backward)
            if implementation == "auto"
            else 'implementation="reference"'
        )
        if isinstance(why, str):
            results = _by_transposing_vmap(call, function, avals, linear, arguments, why)
            return _spread(_spread(results, linear), kept)

    if backward.batch_shape(arguments) != batch:  # Only a linear operand had some axis's length.
        last = arguments[-1]
        arguments[-1] = jnp.broadcast_to(last, (*batch, *last.shape[len(batch) :]))
    results = [None] * len(backward.results)
    # A launch sums over one set of axes. The first also gives the results that are no sums.
    for i, axes in enumerate(sorted(sums) or [()]):
        wanted = [x.summed == axes or (i == 0 and not x.summed) for x in backward.results]
        found = _call_only(call, backward, wanted, arguments, implementation=implementation)
        results = [new if old is None else old for old, new in zip(results, found, strict=True)]
    return _spread(_spread(results, linear), kept)


def _by_transposing_vmap(
    call: Call,
    function: SampleFunction,
    avals: Sequence[Any],
    linear: Sequence[bool],
    arguments: Sequence[jax.Array],
    why: str,
) -> list[Any]:
    """The whole batch is then one sample, of a function that XLA runs."""

    def batched(*operands: jax.Array) -> list[jax.Array]:
        return reference.by_vmap(*operands, function=function)

    with jaxprs.sample_settings():
        backward = _transposed(batched, list(map(jaxprs.plain, avals)), linear)
        jaxpr = jax.make_jaxpr(backward)(*(jaxprs.plain(jax.typeof(x)) for x in arguments))
    layouts = [(Layout(),) * len(xs) for xs in (jaxpr.in_avals, jaxpr.out_avals)]
    whole = SampleFunction(function.name, jaxpr, *layouts, refusal=why)
    return call(*arguments, function=whole, implementation="auto")
