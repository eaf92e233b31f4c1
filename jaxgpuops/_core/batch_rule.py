"""`vmap` of a primitive whose operands and results all take extra leading axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching


def _with_new_axis(x: jax.Array, dim: int | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *(n for a, n in enumerate(x.shape) if a != dim)), x.dtype)


def register(
    primitive: Primitive,
    bind: Callable[..., list[jax.Array]],
    broadcasts: Callable[..., bool] = lambda *operands, **params: False,
) -> None:
    """`broadcasts` gets the operands' types with the new axis, and says if its size may be one."""

    def rule(
        axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], /, **params: Any
    ) -> tuple[list[jax.Array], list[int | None]]:
        mapped = any(dim is not None for dim in dims)
        if mapped:
            shares = None in dims and broadcasts(*map(_with_new_axis, operands, dims), **params)
            operands = [
                jnp.expand_dims(x, 0)
                if dim is None and shares
                else batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
                for x, dim in zip(operands, dims, strict=True)
            ]
        results = bind(*operands, **params)
        return results, [0 if mapped else None] * len(results)

    batching.fancy_primitive_batchers[primitive] = rule
