"""The determinant primitive. With `logarithm` it returns the sign and the log of the size."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.choice import Implementation
from jaxgpuops.linalg import operation
from jaxgpuops.linalg.direct.cofactors import cofactors
from jaxgpuops.linalg.direct.rules import Tangents
from jaxgpuops.linalg.direct.solve import solved
from pallas_kernels.linalg.routines.determinant import by_elimination, determinant_operation

_tangents = Tangents("determinant")


def _result_types(a: Any, *, logarithm: bool) -> list[jax.ShapeDtypeStruct]:
    dtypes = [a.dtype, np.finfo(a.dtype).dtype][: 1 + logarithm]
    return [jax.ShapeDtypeStruct(a.shape[:-2], dtype) for dtype in dtypes]


def _pivots_and_swaps(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    factors, swaps, _ = lax.linalg.lu(a)
    return jnp.linalg.diagonal(factors), swaps


def _reference(a: jax.Array, *, logarithm: bool) -> list[jax.Array]:
    return by_elimination(_pivots_and_swaps, a, logarithm)


def _tangent(a: jax.Array, da: jax.Array, *, implementation: Implementation) -> list[jax.Array]:
    return [(cofactors(a, implementation) * da).sum((-2, -1))]


def _relative_tangent(
    a: jax.Array, da: jax.Array, *, implementation: Implementation
) -> list[jax.Array]:
    return [(solved(a, None, "general", implementation, transposed=True) * da).sum((-2, -1))]


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    logarithm: bool,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[Any]]:
    results = determining(*primals, logarithm=logarithm, implementation=implementation)
    formula = _relative_tangent if logarithm else _tangent
    found = _tangents(formula, (*primals, *tangents), results, implementation)
    if not logarithm or (relative := found[0]) is None:
        return results, found
    if not jnp.iscomplexobj(relative):
        return results, [None, relative]
    return results, [results[0] * (relative.imag.astype(relative.dtype) * 1j), relative.real]


determining = operation.define(
    "determinant",
    result_types=_result_types,
    reference=_reference,
    routine=determinant_operation,
    jvp=_jvp,
)
