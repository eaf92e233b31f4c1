"""Eigendecomposition by `lax.linalg.eigh`, with this project's scaling, signs and NaN handling."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.choice import Setting
from jaxgpuops._core.operation import Lax, Route
from jaxgpuops.linalg.eigen.sizes import leading_square, leading_values
from jaxgpuops.linalg.eigen.subsets import picked
from jaxgpuops.linalg.matrices import hermitian, on_diagonal, with_positive_pivots
from pallas_kernels.linalg.scaling import power_of_two

# For one call of cuSOLVER, which fails to size its workspace for 2.1 million 2 x 2 matrices, or for
# a million of 32 x 32.
LARGEST_BATCH = 2**20
MOST_ENTRIES = 2**28


def eigh(
    a: jax.Array,
    sizes: jax.Array | None = None,
    *,
    triangle: str | None,
    vectors: bool,
    subset: range | None,
    **_: Any,
) -> list[jax.Array]:
    if 0 in a.shape:
        empty = [jnp.zeros(a.shape[:-1], a.real.dtype), a][: 1 + vectors]
        return [picked(x, subset) for x in empty]
    a = leading_square(hermitian(a, triangle) if triangle else a, sizes)
    # Scaling by a power of two is exact, and keeps the solver from overflow and underflow.
    info = jnp.finfo(a.dtype)
    finite = jnp.isfinite(a).all((-2, -1), keepdims=True)
    a = jnp.where(finite, a, 0)
    largest = jnp.maximum(jnp.abs(a.real), jnp.abs(a.imag)).max((-2, -1), keepdims=True)
    exponent = jnp.clip(jnp.frexp(largest)[1], info.minexp, -info.minexp)
    up, down = (power_of_two(e, largest.dtype) for e in (exponent, -exponent))
    a = hermitian(a * down, None)
    if sizes is not None:
        # The padding's values lie above the spectrum, so they sort last.
        above = 1 + 1.25 * jnp.linalg.matrix_norm(a, keepdims=True)
        a = leading_square(a, sizes, jnp.where(on_diagonal(a), above, 0).astype(a.dtype))
    v, w = in_parts(functools.partial(lax.linalg.eigh, symmetrize_input=False), a)

    w = leading_values(jnp.where(finite[..., 0], w * up[..., 0], np.nan), sizes)
    if not vectors:
        return [picked(w, subset)]
    v = leading_square(jnp.where(finite, with_positive_pivots(v), np.nan), sizes)
    return [picked(w, subset), picked(v, subset)]


def _part_size(a: Any) -> int:
    """cuSOLVER's SVD may form full-size factors, even if they are not wanted."""
    return min(LARGEST_BATCH, MOST_ENTRIES // max(a.shape[-2:]) ** 2 or 1)


def solves_in_parts(a: Any) -> bool:
    return isinstance(a.size, int) and a.size > 0 and math.prod(a.shape[:-2]) > _part_size(a)


def in_parts(solve: Callable[[jax.Array], Any], a: jax.Array) -> Any:
    """`solve(a)`, in as many calls as cuSOLVER needs."""
    if not solves_in_parts(a):
        return solve(a)
    results = lax.map(solve, a.reshape(-1, *a.shape[-2:]), batch_size=_part_size(a))
    return jax.tree.map(lambda x: x.reshape(*a.shape[:-2], *x.shape[1:]), results)


def mind_parts(route: Route, setting: Setting, a: Any, *_: Any, **__: Any) -> Route:
    """An operation's `reroute`. The loop over the parts of a long batch would gather it."""
    if isinstance(route, Lax):
        return dataclasses.replace(route, gathers=solves_in_parts(a))
    return route
