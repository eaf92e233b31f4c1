"""The first derivative of tiny decompositions, as one kernel in either mode.

Two primitives stand for `derivative`'s tangents and for their transpose. XLA and any further
derivative get just that, and a thread gets `thread_derivative`.

Both take (a, w, v), then the sizes if there are any, and then their linear operands.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad

from jaxgpuops._core import rule_primitive
from jaxgpuops._core.choice import Implementation
from jaxgpuops.fusion.tangents import DERIVATIVE
from jaxgpuops.linalg.eigen import derivative
from jaxgpuops.linalg.eigen.thread_derivative import Decomposition
from jaxgpuops.linalg.in_threads import InThreads

_in_threads = InThreads("eigh_derivative")


@dataclasses.dataclass(frozen=True)
class _Options:
    triangle: str | None
    repeated_within: float | None
    has_sizes: bool
    values: bool = True  # Whether the values have a tangent or a cotangent.
    vectors: bool = True

    def split(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """(a, w, v, sizes, the linear operands)"""
        sizes = operands[3] if self.has_sizes else None
        return *operands[:3], sizes, operands[3 + self.has_sizes :]

    def decomposition(self, a: Any, w: Any, v: Any, sizes: Any) -> Decomposition:
        return Decomposition(a, w, v, sizes, self.triangle, self.repeated_within)

    def wanted(self, of_values: Any, of_vectors: Any) -> list[Any]:
        return [of_values] * self.values + [of_vectors] * self.vectors


def _tangents(*operands: jax.Array, options: _Options) -> list[jax.Array]:
    a, w, v, sizes, (da,) = options.split(operands)
    how = {"triangle": options.triangle, "repeated_within": options.repeated_within}
    return options.wanted(*derivative.jvp(a, da, (w, v), sizes, vectors=True, **how)[1])


def _gradient(*operands: jax.Array, options: _Options) -> list[jax.Array]:
    *_, cotangents = options.split(operands)
    fixed = operands[: -len(cotangents)]
    linear = functools.partial(_tangents, *fixed, options=options)
    return list(jax.linear_transpose(linear, fixed[0])(list(cotangents)))


def _tangents_in_thread(*operands: jax.Array, options: _Options) -> list[jax.Array]:
    *fixed, (da,) = options.split(operands)
    return options.wanted(*options.decomposition(*fixed).tangents(da, options.vectors))


def _gradient_in_thread(*operands: jax.Array, options: _Options) -> list[jax.Array]:
    *fixed, cotangents = options.split(operands)
    w_bar = cotangents[0] if options.values else None
    v_bar = cotangents[-1] if options.vectors else None
    return [options.decomposition(*fixed).gradient(w_bar, v_bar)]


def _for_each_matrix(routine: Callable[..., list[jax.Array]]) -> Callable[..., list[jax.Array]]:
    """A user's sample may hold several."""

    def mapped(*operands: jax.Array, options: _Options) -> list[jax.Array]:
        if operands[0].ndim == 2:
            return routine(*operands, options=options)
        return lax.map(lambda each: mapped(*each, options=options), operands)

    return mapped


def _expanded(compute: Callable[..., list[jax.Array]]) -> Callable[..., Any]:
    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, options: _Options) -> Any:
        f = functools.partial(compute, options=options)
        return rule_primitive.partial_jvp(f, primals, rule_primitive.nonzero(tangents))

    return jvp


def _transpose_tangents(cotangents: Sequence[Any], *operands: Any, options: _Options) -> list[Any]:
    given = [c for c in cotangents if type(c) is not ad.Zero]
    if not given:
        return [None] * len(operands)
    values = options.values and type(cotangents[0]) is not ad.Zero
    options = dataclasses.replace(options, values=values, vectors=len(given) > values)
    return [None] * (len(operands) - 1) + _backward(*operands[:-1], *given, options=options)


def _transpose_gradient(cotangents: Sequence[Any], *operands: Any, options: _Options) -> list[Any]:
    if type(cotangents[0]) is ad.Zero:
        return [None] * len(operands)
    fixed = operands[: 3 + options.has_sizes]
    results = [None] * len(fixed) + _forward(*fixed, cotangents[0], options=options)
    return [
        r if ad.is_undefined_primal(x) else None for r, x in zip(results, operands, strict=True)
    ]


_forward = rule_primitive.define(
    "tiny_eigh_tangents",
    _tangents,
    lambda a, w, v, *_, options: options.wanted(w, v),
    _expanded(_tangents),
    _transpose_tangents,
    routine=_for_each_matrix(_tangents_in_thread),
)
_backward = rule_primitive.define(
    "tiny_eigh_gradient",
    _gradient,
    lambda a, w, v, *_, options: [v],
    _expanded(_gradient),
    _transpose_gradient,
    routine=_for_each_matrix(_gradient_in_thread),
)


@functools.partial(
    jax.jit, static_argnames=("triangle", "vectors", "repeated_within", "implementation")
)
def jvp(
    a: jax.Array,
    da: jax.Array,
    solution: derivative.Pair,
    *sizes: jax.Array,
    triangle: str | None,
    vectors: bool,
    repeated_within: float | None,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    """The same as `derivative.jvp`."""
    options = _Options(triangle, repeated_within, bool(sizes), vectors=vectors)
    name = DERIVATIVE + ("eigh" if vectors else "eigvalsh")
    linear = functools.partial(_forward, options=options)
    tangents = _in_threads(name, linear, (a, *solution, *sizes, da), a.ndim - 2, implementation)
    results = derivative.results(
        a, solution, *sizes, triangle=triangle, repeated_within=repeated_within
    )
    return list(results[: 1 + vectors]), tangents
