"""Which kernel takes each operation on matrices, by the operation's name."""

from typing import Any

import jax

from pallas_kernels import team


def suits_thread(name: str, a: Any, *others: Any, **params: Any) -> bool:
    return sum(x.size for x in (a, *others)) * a.dtype.itemsize <= 768 and min(a.shape) <= 6


def unsupported(name: str, a: Any, *others: Any, **params: Any) -> str | None:
    matrices = [jax.ShapeDtypeStruct(x.shape[-2:], x.dtype) for x in (a, *others)]
    return None if suits_thread(name, *matrices) else "the crews' kernels are not written yet"


def why_slower(name: str, device: team.Device, *operands: Any, **params: Any) -> str | None:
    return None


def plan(name: str, device: team.Device, *operands: Any, **params: Any) -> Any:
    raise NotImplementedError(name)


def launch(
    name: str, plan: Any, target: team.Target, *operands: jax.Array, **params: Any
) -> list[jax.Array]:
    raise NotImplementedError(name)
