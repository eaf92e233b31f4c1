"""The primitive that stands for a call of the member while a body is traced."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, batching

from pallas_kernels import compat

source_info_util.register_exclusion(__file__)  # So that an error names the user's line.


class _Ordered(Effect):
    """Keeps JAX from dropping a store or a barrier, whose result nothing uses."""


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A traced function, hidden from JAX. Its constants follow the call's own operands."""

    jaxpr: Any


def _refuse(*_: Any, kind: str, **__: Any) -> None:
    raise TypeError(
        f"member.{kind} can't be transformed by vmap or differentiated; pass it arrays, and "
        "transform only the jnp code around it."
    )


_ORDERED = _Ordered()
compat.allow_everywhere(_Ordered)

member_call = Primitive("member")
member_call.multiple_results = True
member_call.def_effectful_abstract_eval(lambda *_, results, **__: (results, {_ORDERED}))
batching.fancy_primitive_batchers[member_call] = ad.primitive_jvps[member_call] = _refuse


def call(
    kind: str,
    operands: Sequence[Any] = (),
    results: Sequence[Any] = (),
    detail: Any = None,
    join: Callable[..., Any] | None = None,
) -> list[jax.Array]:
    """A step of that kind. `results` give shapes and types, and `join` takes two such lists."""
    avals = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)
    traced, constants = None, []
    if join:
        closed = jax.make_jaxpr(join)(
            *[[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]] * 2
        )
        traced, constants = Traced(closed.jaxpr), closed.consts
    return member_call.bind(
        *operands, *constants, kind=kind, results=avals, detail=detail, join=traced
    )
