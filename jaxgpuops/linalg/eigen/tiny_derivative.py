"""The first derivative of tiny eigendecompositions, as one kernel in either mode."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from jaxgpuops._core.choice import Implementation
from jaxgpuops.fusion.tangents import DERIVATIVE
from jaxgpuops.linalg import linearised
from jaxgpuops.linalg.eigen import derivative
from jaxgpuops.linalg.eigen.thread_derivative import Decomposition
from jaxgpuops.linalg.in_threads import InThreads
from jaxgpuops.linalg.linearised import Arrays, Wanted

_in_threads = InThreads("eigh_derivative")


@dataclasses.dataclass(frozen=True)
class _Rule:
    """Its fixed operands are (a, w, v), and then the sizes if there are any."""

    triangle: str | None
    repeated_within: float | None

    def _decomposition(self, a: Any, w: Any, v: Any, sizes: Any = None) -> Decomposition:
        return Decomposition(a, w, v, sizes, self.triangle, self.repeated_within)

    def tangents(self, fixed: Arrays, da: jax.Array, wanted: Wanted) -> Arrays:
        a, w, v, *sizes = fixed
        _, both = derivative.jvp(a, da, (w, v), *sizes, vectors=True, **dataclasses.asdict(self))
        return list(itertools.compress(both, wanted))

    def tangents_in_thread(self, fixed: Arrays, da: jax.Array, wanted: Wanted) -> Arrays:
        both: Any = self._decomposition(*fixed).tangents(da, wanted[1])
        return list(itertools.compress(both, wanted))

    def gradient_in_thread(self, fixed: Arrays, cotangents: Sequence[Any]) -> jax.Array:
        return self._decomposition(*fixed).gradient(*cotangents)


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
    name = DERIVATIVE + ("eigh" if vectors else "eigvalsh")
    linear = functools.partial(
        linearised.tangents, _Rule(triangle, repeated_within), (True, vectors)
    )
    tangents = _in_threads(name, linear, (a, *solution, *sizes, da), a.ndim - 2, implementation)
    results = derivative.results(
        a, solution, *sizes, triangle=triangle, repeated_within=repeated_within
    )
    return list(results[: 1 + vectors]), tangents
