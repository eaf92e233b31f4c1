"""The Cholesky primitive. It reads `triangle`, or with None the mean of both."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.choice import Implementation
from jaxgpuops.linalg import operation
from jaxgpuops.linalg.direct.rules import Tangents, lower_part
from jaxgpuops.linalg.direct.solve import solved
from jaxgpuops.linalg.matrices import adjoint, hermitian, on_diagonal, product
from pallas_kernels.linalg.routines.cholesky import cholesky_operation
from pallas_kernels.linalg.routines.entries import all_finite, nan_unless

_tangents = Tangents("cholesky")


def reference(a: jax.Array, *, triangle: str | None, upper: bool) -> list[jax.Array]:
    if 0 in a.shape:
        return [a]
    a = hermitian(a, triangle)
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    factor = lower_part(nan_unless(all_finite(a) & all_finite(factor), factor))
    return [adjoint(factor) if upper else factor]


def _factor_tangent(
    factor: jax.Array,
    da: jax.Array,
    *,
    triangle: str | None,
    upper: bool,
    implementation: Implementation,
) -> list[jax.Array]:
    """L⁻¹ dL is lower triangular with a real diagonal, and with its adjoint makes L⁻¹ dA L⁻ᴴ."""
    factor = lower_part(adjoint(factor) if upper else factor)
    half_way = solved(factor, hermitian(da, triangle), "lower", implementation)
    both = solved(factor, adjoint(half_way), "lower", implementation)
    relative = jnp.where(on_diagonal(both), (both.real / 2).astype(both.dtype), lower_part(both))
    tangent = lower_part(product(factor, relative))
    return [adjoint(tangent) if upper else tangent]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: Any
) -> tuple[list[jax.Array], list[Any]]:
    results = factorising(*primals, **params)
    return results, _tangents(_factor_tangent, (*results, *tangents), results, **params)


factorising = operation.define(
    "cholesky",
    result_types=lambda a, **_: [jax.ShapeDtypeStruct(a.shape, a.dtype)],
    reference=reference,
    routine=cholesky_operation,
    jvp=_jvp,
)
