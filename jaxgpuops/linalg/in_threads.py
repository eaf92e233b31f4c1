"""Runs our own functions of one tiny matrix as `fused_vmap` runs a user's: a thread to a sample.

Unlike a user's call, this is never refused, and is compiled only when a kernel is lowered. XLA does
what proves too large for a thread, and every derivative past the first.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core import primitive
from jaxgpuops._core.choice import Implementation, Setting
from jaxgpuops._core.operation import Launch, Lax, Route
from jaxgpuops.fusion import fit, jaxprs, tangents
from jaxgpuops.fusion.cotangents import transpose
from jaxgpuops.fusion.primitive import fused_call
from jaxgpuops.fusion.sample import Layout, SampleFunction
from jaxgpuops.fusion.tangents import DERIVATIVE
from pallas_kernels import team

LARGEST_MATRIX_BYTES = 256  # So that three fit in one thread's registers.

_FUSED = fused_call.operation


def suits(a: jax.Array, implementation: Implementation) -> bool:
    n = a.shape[-1]
    is_tiny = isinstance(n, int) and n * n * a.dtype.itemsize <= LARGEST_MATRIX_BYTES
    return is_tiny and implementation != "reference" and 0 not in a.shape


@dataclasses.dataclass(frozen=True)
class _NoKernel:
    reason: str
    kernel = "reference"


def _plan(target: team.Target, *operands: Any, function: SampleFunction) -> Any:
    if isinstance(why := fit.compile_for_thread(function), str):
        return _NoKernel(why)
    return _FUSED.plan(target, *operands, function=function)


def _fall_back(route: Route, setting: Setting, *_: Any, **__: Any) -> Route:
    if isinstance(route, Launch) and isinstance(route.plan, _NoKernel):
        return Lax(_FUSED.reference, route.plan.reason)
    return route


class InThreads:
    """A primitive like `fused_vmap`'s, which `explain` shows as `operation`."""

    def __init__(self, operation: str):
        self._primitive = primitive.define(
            dataclasses.replace(
                _FUSED,
                name=operation,
                plan=_plan,
                reroute=_fall_back,
                slower=lambda *_, **__: None,  # XLA would take several launches.
                jvp=self._jvp,
                transpose=self._transpose,
            )
        )

    def __call__(
        self,
        name: str,
        f: Callable[..., Any],
        arguments: Sequence[Any],
        batch_axes: int,
        implementation: Implementation,
    ) -> Any:
        """Maps `f` over the arrays' leading axes, along which a size of one is shared."""
        operands, structure = jax.tree.flatten(_as_arrays(arguments))
        samples = [sample_type(x, batch_axes) for x in operands]
        with jaxprs.sample_settings():
            trace = jax.make_jaxpr(
                lambda *xs: f(*jax.tree.unflatten(structure, xs)), return_shape=True
            )
            jaxpr, shapes = trace(*samples)
        jaxpr, _ = jaxprs.pruned(jaxpr, [True] * len(jaxpr.out_avals), kept=True)
        inputs, outputs = ((Layout(),) * len(xs) for xs in (jaxpr.in_avals, jaxpr.out_avals))
        function = SampleFunction(name, jaxpr, inputs, outputs)
        results = self._primitive(*operands, function=function, implementation=implementation)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _jvp(self, *args: Any, function: SampleFunction, implementation: Implementation) -> Any:
        differentiated = function

        def call(*operands: Any, function: SampleFunction, implementation: Implementation) -> Any:
            if function is not differentiated and differentiated.name.startswith(DERIVATIVE):
                function = dataclasses.replace(function, refusal="XLA does higher derivatives")
                implementation = "auto"
            return self._primitive(*operands, function=function, implementation=implementation)

        return tangents.jvp(
            call, *_as_arrays(args), function=function, implementation=implementation
        )

    def _transpose(self, *args: Any, **params: Any) -> Any:
        return transpose(self._primitive, *_as_arrays(args), **params)


def _as_arrays(tree: Any) -> Any:
    """Outside jit, a derivative rule may be given Python's numbers."""
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, int | float | complex) else x, tree
    )


def sample_type(x: jax.Array, batch_axes: int) -> Any:
    return jax.core.ShapedArray(x.shape[batch_axes:], x.dtype, weak_type=jax.typeof(x).weak_type)
