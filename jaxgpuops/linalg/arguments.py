"""Checks of the arguments that are batches of matrices, or go with them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import as_array


def as_matrices(name: str, value: Any) -> jax.Array:
    a = as_array(name, value)
    if a.ndim < 2:
        raise ValueError(f"{name} has shape {a.shape}; pass matrices, of shape (..., m, n).")
    return in_decomposable_type(name, a)


def as_square_matrices(name: str, value: Any) -> jax.Array:
    a = as_array(name, value)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{name} has shape {a.shape}; pass square matrices, of shape (..., n, n).")
    return in_decomposable_type(name, a)


def in_decomposable_type(name: str, a: jax.Array) -> jax.Array:
    """`a` as real or complex floats of at least single precision."""
    if not jnp.issubdtype(a.dtype, np.inexact):
        a = a.astype(np.float64 if a.dtype.itemsize == 8 else np.float32)
    if a.dtype.itemsize < 4:
        raise TypeError(
            f"{name} has dtype {a.dtype}, which is too coarse to decompose; convert it to float32."
        )
    return a


def as_system(
    name: str, a: Any, b: Any, check: Callable[[str, Any], jax.Array]
) -> tuple[jax.Array, jax.Array, bool]:
    """The checked matrices and the right sides, alike in type and rank; and if `b` is a vector."""
    a, b = as_array(name, a), as_array("b", b)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(a, b)
    a, columns = check(name, a.astype(dtype)), b[:, None] if b.ndim == 1 else b
    given, m = f"b has shape {b.shape} and {name} has shape {a.shape}", a.shape[-2]
    if b.ndim == 0 or columns.shape[-2] != m:
        raise ValueError(
            f"{given}; pass right sides of shape ({m},) or (..., {m}, k). A batch of vectors is "
            "b[..., None]."
        )
    batches = zip(a.shape[-3::-1], columns.shape[-3::-1], strict=False)
    if any(i != j and 1 not in (i, j) for i, j in batches):
        raise ValueError(f"{given}; pass batches that broadcast.")
    ndim = max(a.ndim, columns.ndim)
    a, columns = (jnp.expand_dims(x, tuple(range(ndim - x.ndim))) for x in (a, columns))
    return a, columns.astype(a.dtype), b.ndim == 1


def over_batch(name: str, x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """`x` with as many axes as the batch, once it is known to broadcast to it."""
    shape = (1,) * (len(batch) - x.ndim) + x.shape
    if len(shape) > len(batch) or any(
        size != whole and size != 1 for size, whole in zip(shape, batch, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {x.shape}, which does not broadcast to the batch's shape {batch}; "
            "pass one number, or one for each matrix."
        )
    return jnp.expand_dims(x, tuple(range(len(batch) - x.ndim)))


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_):
        raise TypeError(f"{name}={value!r} must be True or False, and static under jit.")
    return bool(value)


def as_subset(value: Any, n: int, of: str) -> slice:
    try:
        start, stop = map(operator.index, value)
    except (TypeError, ValueError):
        raise TypeError(
            f"subset_by_index={value!r} must be two integers, (start, stop), and static under jit."
        ) from None
    if not 0 <= start < stop <= n:
        raise ValueError(
            f"subset_by_index={value!r} is not a range of {n} {of}; use 0 <= start < stop <= {n}."
        )
    return slice(start, stop)


def as_relative_gap(value: Any) -> float | None:
    if value is None:
        return None
    if (
        isinstance(value, jax.core.Tracer)
        or np.ndim(value)
        or np.asarray(value).dtype.kind not in "iuf"
    ):
        raise TypeError(
            f"repeated_within={value!r} must be one real number or None, and static under jit."
        )
    if not 0 <= value < math.inf:
        raise ValueError(
            f"repeated_within={value!r} is not a gap; pass a fraction of the largest value, "
            "such as 1e-5."
        )
    return float(value)
