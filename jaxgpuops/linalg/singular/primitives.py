"""The four primitives. Each returns a list.

- `decomposition(a)` is [s], or [s, u, vh] with `vectors`.
- `polar_decomposition(a)` is [u, p].
- `pseudo_inverse(a, rtol)` is [p].
- `least_squares(a, b, rcond)` is [x, residuals, rank, s].

A tolerance is real, and has matrix axes of size one.
"""

import dataclasses
from typing import Any

from jaxgpuops._core.choice import Setting
from jaxgpuops._core.operation import Lax, Route
from jaxgpuops.linalg.operation import define
from jaxgpuops.linalg.singular import in_thread, reference, shapes


def _mind_parts(route: Route, setting: Setting, a: Any, *_: Any, **__: Any) -> Route:
    """The reference's loop over the parts of a long batch would gather it."""
    if isinstance(route, Lax):
        return dataclasses.replace(route, gathers=reference.solves_in_parts(a))
    return route


def _define(name: str) -> Any:
    def jvp(*_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"{name} has no derivative.")

    return define(
        name,
        result_types=getattr(shapes, name),
        reference=getattr(reference, name),
        routine=getattr(in_thread, name),
        jvp=jvp,
        reroute=_mind_parts,
    )


decomposition, polar_decomposition, pseudo_inverse, least_squares = map(
    _define, ("svd", "polar", "pinv", "lstsq")
)
