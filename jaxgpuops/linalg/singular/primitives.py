"""The four primitives. Each returns a list.

- `decomposition(a)` is [s], or [s, u, vh] with `vectors`.
- `polar_decomposition(a)` is [u, p].
- `pseudo_inverse(a, rtol)` is [p].
- `least_squares(a, b, rcond)` is [x, residuals, rank, s].

A tolerance is real, and has matrix axes of size one. Every derivative starts from `decomposition`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import rule_primitive
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import ForRules
from jaxgpuops._core.sharding import call_with_auto_axes, shard_batch_like
from jaxgpuops.fusion.tangents import DERIVATIVE
from jaxgpuops.linalg import in_threads, linearised
from jaxgpuops.linalg.eigen.reference import mind_parts
from jaxgpuops.linalg.eigen.undefined import unless_disturbed
from jaxgpuops.linalg.operation import batch_shape, define
from jaxgpuops.linalg.singular import (
    derivative,
    in_thread,
    reference,
    shapes,
    smooth,
    tiny_derivative,
)
from jaxgpuops.linalg.singular.factors import Factors

_in_threads = in_threads.InThreads("svd_derivative")


def _is_tiny(operands: Sequence[jax.Array], implementation: Implementation) -> bool:
    """Whether a thread takes the derivative."""
    sizes = [x.shape[-2] * x.shape[-1] * x.dtype.itemsize for x in operands]
    fits = all(isinstance(n, int) and 0 < n <= in_threads.LARGEST_MATRIX_BYTES for n in sizes)
    return fits and implementation != "reference"


def _factors(
    a: jax.Array, proper: bool, implementation: Implementation, full_matrices: bool = False
) -> Factors:
    results = decomposition(
        lax.stop_gradient(a),
        full_matrices=full_matrices,
        vectors=True,
        proper=proper,
        repeated_within=ForRules(None),
        implementation=implementation,
    )
    return Factors(*results)


def _with_whole_rows(x: jax.Array) -> jax.Array:
    """On a mesh with explicit axes, sharded only along its batch."""
    return shard_batch_like(x, jax.typeof(x), x.ndim - 2)


@functools.partial(jax.jit, static_argnames=("options", "vectors", "implementation"))
def _svd_derivative(
    a: jax.Array,
    da: jax.Array,
    whole: Factors,
    options: derivative.Options,
    vectors: bool,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array]]:
    a, k = _with_whole_rows(a), whole.s.shape[-1]
    da = shard_batch_like(da, jax.typeof(a), a.ndim - 2)
    factors = Factors(whole.s, whole.u[..., :k], whole.vh[..., :k, :])
    results = derivative.results(a, factors, options)[: 3 if vectors else 1]
    if _is_tiny([a], implementation):
        rule, name = tiny_derivative.Rule(options), "svd" if vectors else "svdvals"
        linear = functools.partial(linearised.tangents, rule, (True, vectors, vectors))
        arguments = a, *factors, da
        tangents = _in_threads(DERIVATIVE + name, linear, arguments, a.ndim - 2, implementation)
    else:
        tangents = derivative.tangents(a, factors, da, options, vectors)

    for i, axis in (1, -1), (2, -2):
        if whole[i].shape[axis] != k:  # The extra vectors are one basis among many.
            extra = lax.slice_in_dim(whole[i], k, None, axis=axis)
            marked = jnp.ones_like(whole.s[..., :1], bool)
            extra, tangent = jax.jvp(
                functools.partial(unless_disturbed, extra, marked), (a,), (da,)
            )
            results[i] = jnp.concatenate([results[i], extra], axis)
            tangents[i] = jnp.concatenate([tangents[i], tangent], axis)
    return results, tangents


def _svd_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    full_matrices: bool,
    vectors: bool,
    proper: bool,
    repeated_within: ForRules,
    implementation: Implementation,
) -> tuple[Sequence[jax.Array], Sequence[jax.Array | None]]:
    (a,), (da,), count = primals, tangents, 3 if vectors else 1
    whole = _factors(a, proper, implementation, full_matrices)
    if 0 in a.shape:
        return whole[:count], [None] * count
    options = derivative.Options(proper, repeated_within.value)
    return _svd_derivative(a, da, whole, options, vectors, implementation)


@functools.partial(jax.jit, static_argnames=("f", "params", "implementation"))
def _smooth_derivative(
    f: Callable[..., list[jax.Array]],
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    params: tuple[tuple[str, Any], ...],
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    """Of a function in `smooth`."""
    batch_axes, proper = primals[0].ndim - 2, dict(params).get("proper", False)

    def from_factors(factors: Factors, *primals: jax.Array) -> list[jax.Array]:
        return f(factors, *primals, **dict(params))

    def with_factors(*primals: jax.Array) -> tuple[list[jax.Array], Factors]:
        factors = _factors(primals[0], proper, implementation)
        return from_factors(factors, *primals), factors

    def differentiated(factors: Factors, primals: Any, tangents: Any) -> Any:
        value = functools.partial(from_factors, factors)
        results, moved = rule_primitive.partial_jvp(value, primals, tangents)
        return results, rule_primitive.nonzero(moved)

    if not _is_tiny(primals, implementation):
        factors = _factors(primals[0], proper, implementation)
        arrays, structure = jax.tree.flatten((factors, primals, tangents))
        return call_with_auto_axes(
            lambda *xs: differentiated(*jax.tree.unflatten(structure, xs)), batch_axes, *arrays
        )
    results, factors = _in_threads(f.__name__, with_factors, primals, batch_axes, implementation)
    return results, _in_threads(
        DERIVATIVE + f.__name__,
        lambda *arguments: differentiated(*arguments)[1],
        (factors, primals, tangents),
        batch_axes,
        implementation,
    )


def _smooth_jvp(
    f: Callable[..., list[jax.Array]],
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    *,
    implementation: Implementation,
    **params: Any,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    if 0 in primals[0].shape or 0 in batch_shape(primals):
        empty = functools.partial(getattr(reference, f.__name__), **params)
        results, moved = rule_primitive.partial_jvp(empty, primals, tangents)
        return results, rule_primitive.nonzero(moved)
    return _smooth_derivative(f, primals, tangents, tuple(params.items()), implementation)


decomposition = define(
    "svd",
    result_types=shapes.svd,
    reference=reference.svd,
    routine=in_thread.svd,
    jvp=_svd_jvp,
    reroute=mind_parts,
)
polar_decomposition = define(
    "polar",
    result_types=shapes.polar,
    reference=reference.polar,
    routine=in_thread.polar,
    jvp=functools.partial(_smooth_jvp, smooth.polar),
    reroute=mind_parts,
)
pseudo_inverse = define(
    "pinv",
    result_types=shapes.pinv,
    reference=reference.pinv,
    routine=in_thread.pinv,
    jvp=functools.partial(_smooth_jvp, smooth.pinv),
    reroute=mind_parts,
)
least_squares = define(
    "lstsq",
    result_types=shapes.lstsq,
    reference=reference.lstsq,
    routine=in_thread.lstsq,
    jvp=functools.partial(_smooth_jvp, smooth.lstsq),
    reroute=mind_parts,
)
