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
    place: Callable[..., int] = lambda ndim, dim, **params: 0,
) -> None:
    """`broadcasts` gets the operands' types with the new axis, and says if its size may be one.

    `place` gets the first operand's rank and mapped axis, and says where the new axis is to lie in
    every array. Wherever that operand has it already, it needs no transposed copy. Only a
    primitive that always broadcasts may give a place other than the front.
    """

    def rule(
        axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], /, **params: Any
    ) -> tuple[list[jax.Array], list[int | None]]:
        mapped = any(dim is not None for dim in dims)
        at = 0 if dims[0] is None else place(operands[0].ndim, dims[0], **params)
        if mapped:
            shares = None in dims and broadcasts(*map(_with_new_axis, operands, dims), **params)

            def with_axis(x: jax.Array, dim: int | None) -> jax.Array:
                if dim is not None:
                    return jnp.moveaxis(x, dim, at)
                if shares:
                    return jnp.expand_dims(x, at)
                return batching.bdim_at_front(x, None, axis.size, mesh_axis=axis.explicit_mesh_axis)

            operands = list(map(with_axis, operands, dims))
        results = bind(*operands, **params)
        return results, [at if mapped else None] * len(results)

    batching.fancy_primitive_batchers[primitive] = rule
