"""Computes something of a loop's fixed operand outside the loop, while its body is being traced."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, set_current_trace

from jaxgpuops._core import compat, wide

_LOOPS = "scan", "while_body", "fori_loop"
# What the public functions do to an operand. These are cheap to repeat, and mean the same anywhere.
_REARRANGING = frozenset(
    (
        "broadcast_in_dim",
        "conj",
        "convert_element_type",
        "reshape",
        "rev",
        "squeeze",
        "stage",
        "transpose",
    )
)


def when_staged(primitive: Primitive, rewrite: Callable[..., Sequence[jax.Array] | None]) -> None:
    """Offers `rewrite` each call that is about to join a jaxpr. If it gives None, the call does."""

    def rule(trace: Any, source_info: Any, *operands: Any, **params: Any) -> Any:
        with set_current_trace(trace):
            results = rewrite(*operands, **params)
        return results or trace.default_process_primitive(primitive, operands, params, source_info)

    compat.custom_staging_rules[primitive] = rule


def _is_loop(trace: Any) -> bool:
    return hasattr(trace, "frame") and trace.frame.debug_info.traced_for in _LOOPS


def outside_loops(x: Any) -> Callable[[Callable[[jax.Array], Any]], Any] | None:
    """A function that gives f(x), computed where `x` comes from. None if no loop lies between.

    It is that very trace, and not just any outside the loop, because JAX keeps a traced body for as
    long as what it closes over lives.
    """
    traces, steps, source = compat.enclosing_traces(x._trace), [], x
    while isinstance(source, compat.DynamicJaxprTracer):
        if (closed_over := source._trace.get_const(source)) is not None:
            source = closed_over
        elif source.parent and source.parent.primitive.name in _REARRANGING:
            steps.append(source.parent)
            (source,) = source.parent.in_tracers
        else:
            break
    home = source._trace if isinstance(source, jax.core.Tracer) else None
    if not any(map(_is_loop, itertools.takewhile(lambda trace: trace is not home, traces))):
        return None
    if wide.is_wide(x.dtype) and not wide.is_wide(jax.typeof(source).dtype):
        return None  # With `jax_enable_x64` off, the loop would narrow it again.
    # The present mesh would apply out there too.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes or jax.typeof(source).sharding.mesh != mesh:
        return None

    def apply(f: Callable[[jax.Array], Any]) -> Any:
        with jax.core.eval_context() if home is None else set_current_trace(home):
            value = source
            for step in reversed(steps):
                value = step.primitive.bind(value, **step.params)
            return jax.jit(f)(value)

    return apply
