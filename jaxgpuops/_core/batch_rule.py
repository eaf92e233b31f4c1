"""`vmap` of a primitive whose operands and results all take extra leading axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching


def register(
    primitive: Primitive, bind: Callable[..., list[jax.Array]], broadcasts: bool = False
) -> None:
    """With `broadcasts`, an unmapped operand gets an axis of one, and is not copied."""

    def rule(
        axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], /, **params: Any
    ) -> tuple[list[jax.Array], list[int | None]]:
        mapped = any(dim is not None for dim in dims)
        if mapped:
            operands = [
                jnp.expand_dims(x, 0)
                if dim is None and broadcasts
                else batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
                for x, dim in zip(operands, dims, strict=True)
            ]
        results = bind(*operands, **params)
        return results, [0 if mapped else None] * len(results)

    batching.fancy_primitive_batchers[primitive] = rule
