"""The types of each primitive's results."""

from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct

from jaxgpuops.linalg.operation import batch_shape


def shorter_side(a: Any) -> Any:
    return jax.core.min_dim(*a.shape[-2:])


def _values(batch: Any, a: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((*batch, shorter_side(a)), np.finfo(a.dtype).dtype)


def svd(a: Any, *, full_matrices: bool, vectors: bool, **_: Any) -> list[ShapeDtypeStruct]:
    (*batch, m, n), k = a.shape, shorter_side(a)
    factors = [(m, m), (n, n)] if full_matrices else [(m, k), (k, n)]
    return [
        _values(batch, a),
        *(ShapeDtypeStruct((*batch, *x), a.dtype) for x in factors * vectors),
    ]


def polar(a: Any, *, side: str, **_: Any) -> list[ShapeDtypeStruct]:
    k = a.shape[-1 if side == "right" else -2]
    return [ShapeDtypeStruct(a.shape, a.dtype), ShapeDtypeStruct((*a.shape[:-2], k, k), a.dtype)]


def pinv(a: Any, rtol: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((*batch_shape([a, rtol]), a.shape[-1], a.shape[-2]), a.dtype)]


def lstsq(a: Any, b: Any, rcond: Any) -> list[ShapeDtypeStruct]:
    batch, n, k = batch_shape([a, b, rcond]), a.shape[-1], b.shape[-1]
    values = _values(batch, a)
    return [
        ShapeDtypeStruct((*batch, n, k), a.dtype),
        ShapeDtypeStruct((*batch, k), values.dtype),
        ShapeDtypeStruct(batch, np.int32),
        values,
    ]
