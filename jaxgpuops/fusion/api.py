"""`fused_vmap`. It is `jax.vmap` of a call of the primitive, whose batching rule adds the axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgpuops._core import compat, eager
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops.fusion.call import UserCall, outer_choice


def fused_vmap(
    f: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    implementation: Implementation = "auto",
) -> Callable[..., Any]:
    """`jax.vmap(f, in_axes, out_axes)` as one kernel, in which each thread takes one sample.

    Its derivatives are such kernels too. They compute `f` again, and so save only its operands.
    Products are at full precision. Under "auto", an `f` that is too large for a thread, or that
    uses something a thread can't run, is left to `jax.vmap`, and `explain` says why.

    Args:
        f: A function of one sample, in ordinary JAX. It may call small linear algebra.
        in_axes: The mapped axis of each argument, or None for a shared one, as for `jax.vmap`.
        out_axes: Where each result has its mapped axis, as for `jax.vmap`.
        implementation: "auto", "pallas", "interpret" or "reference".
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {type(f).__name__}; call fused_vmap(f)(*args).")
    check_implementation(implementation)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    jax.vmap(f, in_axes, out_axes)  # For its checks of the axes.

    @functools.wraps(f, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        choice = implementation if outer_choice.get() == "auto" else outer_choice.get()
        fields = f, in_axes, out_axes, choice, compat.runs_eagerly()
        return _fused_vmap(fields, tuple(kwargs), *args, *kwargs.values())

    return fused


@eager.cached(arguments=eager.tree)
def _fused_vmap(fields: tuple[Any, ...], keywords: Sequence[str], *arguments: Any) -> Any:
    """`fields` are those of a `UserCall`, and `keywords` name the last arguments."""
    call, count = UserCall(*fields), len(arguments) - len(keywords)

    @functools.wraps(call.f, updated=())
    def on_sample(*args: Any, **kwargs: Any) -> Any:
        return call.run(args, kwargs)

    kwargs = dict(zip(keywords, arguments[count:], strict=True))
    return jax.vmap(on_sample, call.in_axes, call.out_axes)(*arguments[:count], **kwargs)
