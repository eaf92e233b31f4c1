"""What the derivative rules of the direct methods share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.sharding import call_with_auto_axes, shard_batch_like
from jaxgpuops.fusion.tangents import DERIVATIVE
from jaxgpuops.linalg import in_threads
from jaxgpuops.linalg.matrices import row_and_column


def lower_part(a: jax.Array, diagonal: bool = True) -> jax.Array:
    """Selects, so that NaN in the rest goes nowhere, in derivatives either."""
    row, column = row_and_column(a)
    return jnp.where(row >= column if diagonal else row > column, a, 0)


def upper_part(a: jax.Array, diagonal: bool = True) -> jax.Array:
    row, column = row_and_column(a)
    return jnp.where(row <= column if diagonal else row < column, a, 0)


def one_or_nan(good: jax.Array, dtype: np.dtype) -> jax.Array:
    """A NaN constant would trip jax_debug_nans, so this is the root of -1."""
    return jnp.sqrt(jnp.where(good, 1, -1).astype(np.finfo(dtype).dtype)).astype(dtype)


def _suits_thread(x: jax.Array) -> bool:
    entries = x.shape[-2] * x.shape[-1]
    return (
        isinstance(entries, int) and entries * x.dtype.itemsize <= in_threads.LARGEST_MATRIX_BYTES
    )


class Tangents:
    """Evaluates an operation's tangents: for tiny matrices, as one kernel in either mode."""

    def __init__(self, operation: str):
        self._name = DERIVATIVE + operation
        self._in_threads = in_threads.InThreads(f"{operation}_derivative")
        self._jitted = jax.jit(self._compute, static_argnums=(0, 1, 2, 3))

    def __call__(
        self,
        formula: Callable[..., list[Any]],
        arrays: Sequence[jax.Array | None],
        results: Sequence[jax.Array],
        implementation: Implementation,
        **params: Any,
    ) -> list[Any]:
        """`formula(*arrays, implementation=..., **params)`, which takes any number of batch axes.

        Each array is a batch of matrices, or None. The first of the operation's `results` shows how
        the batch is sharded.
        """
        if any(0 in x.shape for x in arrays if x is not None):
            return [None] * len(results)
        like = jax.typeof(results[0])
        arrays = [None if x is None else shard_batch_like(x, like, x.ndim - 2) for x in arrays]
        threaded = implementation != "reference" and all(
            map(_suits_thread, jax.tree.leaves(arrays))
        )
        return self._jitted(formula, implementation, tuple(params.items()), threaded, arrays)

    def _compute(
        self,
        formula: Callable[..., list[Any]],
        implementation: Implementation,
        params: tuple[tuple[str, Any], ...],
        threaded: bool,
        arrays: list[Any],
    ) -> list[Any]:
        f = functools.partial(formula, implementation=implementation, **dict(params))
        batch_axes = arrays[0].ndim - 2
        if threaded:
            return self._in_threads(self._name, f, arrays, batch_axes, implementation)
        return call_with_auto_axes(f, batch_axes, *arrays)
