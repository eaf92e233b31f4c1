"""The primitive behind the matrix functions: the k-th Fréchet derivative of f, for k from 0.

It is a sum over f's k-th divided differences, so repeated eigenvalues are nothing special. Its
derivative in the matrix is order k + 1, and it is symmetric in its k directions and a cotangent.

The operands are (a, w, v, table, *parameters, *directions). The result depends only on the vectors
`v`, the `table` of differences, and the directions' Hermitian parts. The rest serve the derivative.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxgpuops._core import rule_primitive, wide
from jaxgpuops._core.operation import ForRules
from jaxgpuops._core.sharding import result_aval, shard_batch_like, shard_like, vary_alike
from jaxgpuops.linalg.eigen.differences import divided_differences, first_differences
from jaxgpuops.linalg.matrices import FUSED_ORDER, adjoint, hermitian, product
from pallas_kernels.linalg.routines.arithmetic import times_real

# f(one eigenvalue, *parameters) -> a real scalar.
Function = Callable[..., jax.Array]


def derivative(
    f: Function,
    spectrum: Sequence[jax.Array],
    parameters: Sequence[jax.Array],
    directions: Sequence[jax.Array],
) -> jax.Array:
    """`spectrum` is (a, w, v). A parameter leads with the batch's axes, or axes of one for them."""
    a, w, v = spectrum
    order, n = len(directions), w.shape[-1]

    def table_of(w: jax.Array, *parameters: jax.Array) -> jax.Array:
        if w.ndim == 1:
            return divided_differences(f, w, *parameters, order=order)
        shared = [p.shape[0] == 1 for p in parameters]
        return jax.vmap(table_of, [0, *(None if same else 0 for same in shared)])(
            w, *(p[0] if same else p for p, same in zip(parameters, shared, strict=True))
        )

    parameters = [shard_batch_like(p, jax.typeof(w), w.ndim - 1) for p in parameters]
    if order == 1 and w.ndim == 1 and isinstance(n, int) and n <= FUSED_ORDER:
        table = first_differences(f, *lax.stop_gradient((w, *parameters)))
    else:
        table = table_of(*lax.stop_gradient((w, *parameters)))
    # Under shard_map, w and the parameters keep the types that a user's f was traced with.
    a, v, table, *directions = vary_alike([a, v, table, *directions])
    return _frechet(a, w, v, table, *parameters, *directions, f=ForRules(f), order=order)[0]


def _compute(
    a: jax.Array, w: jax.Array, v: jax.Array, table: jax.Array, *rest: jax.Array, order: int, f: Any
) -> list[jax.Array]:
    if not order:
        return [hermitian(product(times_real(v, table[..., None, :]), adjoint(v)), None)]
    batch = a.ndim - 2
    in_basis = [product(adjoint(v), product(hermitian(e, None), v)) for e in rest[-order:]]

    def link(i: int, e: jax.Array) -> jax.Array:
        """Along the table's axes i and i + 1."""
        return jnp.expand_dims(e, [batch + j for j in range(order + 1) if j not in (i, i + 1)])

    chains: Any = sum(
        math.prod(itertools.starmap(link, enumerate(ordering)))
        for ordering in itertools.permutations(in_basis)
    )
    middle = times_real(chains, table).sum(range(batch + 1, batch + order))
    return [hermitian(product(v, product(middle, adjoint(v))), None)]


def _in_thread(
    a: jax.Array, w: jax.Array, v: jax.Array, table: jax.Array, *rest: jax.Array, order: int, f: Any
) -> list[jax.Array]:
    """A thread keeps only what its results need, so Hermitian products take one triangle."""
    if order > 1:
        return _compute(a, w, v, table, *rest, order=order, f=f)
    if order:
        direction = times_real(rest[-1], 0.5)
        in_basis = product(adjoint(v), product(hermitian(direction + adjoint(direction), "U"), v))
        left = product(v, hermitian(times_real(in_basis, table), "U"))
    else:
        left = times_real(v, table[..., None, :])
    return [hermitian(product(left, adjoint(v)), "U")]


@dataclasses.dataclass(frozen=True)
class _Slope:
    """f's derivative in one of its parameters, along a new last parameter."""

    f: Function
    index: int

    def __call__(self, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        *fixed, along = parameters

        def moved(parameter: jax.Array) -> jax.Array:
            return self.f(x, *fixed[: self.index], parameter, *fixed[self.index + 1 :])

        at, along = vary_alike([fixed[self.index], along])
        return jax.jvp(moved, (at,), (along,))[1]


def _along_parameter(
    slope: Callable[[jax.Array], jax.Array], tangent: jax.Array, batch_axes: int
) -> jax.Array:
    """As a sum over a real basis, so that it is plainly linear in `tangent`."""
    shape = tangent.shape[batch_axes:]
    count = math.prod(shape)
    basis = np.eye(count, dtype=tangent.dtype).reshape(count, *(1,) * batch_axes, *shape)
    weights = tangent.reshape(*tangent.shape[:batch_axes], count)
    if jnp.iscomplexobj(tangent):
        basis = np.concatenate([basis, basis * 1j])
        weights = jnp.concatenate([weights.real, weights.imag], -1)
    slopes = jax.vmap(slope, out_axes=-1)(jnp.asarray(basis))
    return (slopes * weights[..., None, None, :].astype(slopes.dtype)).sum(-1)


def _tangent_terms(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | None], f: ForRules, order: int
) -> Iterator[jax.Array]:
    split = len(primals) - order
    spectrum, parameters, directions = primals[:3], primals[4:split], primals[split:]
    if tangents[0] is not None:
        yield derivative(f.value, spectrum, parameters, [*directions, tangents[0]])
    for i, tangent in enumerate(tangents[4:split]):

        def slope(along: jax.Array, i: int = i) -> jax.Array:
            moved = derivative(_Slope(f.value, i), spectrum, [*parameters, along], directions)
            # A matrix of size 0 has zero vectors, and a stand-in value at which f may be NaN.
            return jnp.where((spectrum[2] != 0).any((-2, -1), keepdims=True), moved, 0)

        if tangent is not None:
            yield _along_parameter(slope, tangent, primals[0].ndim - 2)
    for i, tangent in enumerate(tangents[split:], split):
        if tangent is not None:
            yield from _frechet(*primals[:i], tangent, *primals[i + 1 :], f=f, order=order)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, f: ForRules, order: int
) -> tuple[list[jax.Array], list[Any]]:
    (result,) = _frechet(*primals, f=f, order=order)
    aval = jax.typeof(result)
    with wide.enabled_for(*(x.dtype for x in primals)):
        moved = rule_primitive.nonzero(tangents)
        terms = [shard_like(term, aval) for term in _tangent_terms(primals, moved, f, order)]
        total = functools.reduce(jnp.add, terms) if terms else ad.Zero(aval.to_tangent_aval())
    return [result], [total]


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[jax.Array | None]:
    if type(cotangents[0]) is ad.Zero:
        return [None] * len(operands)
    with wide.enabled_for(cotangents[0].dtype):
        swapped = [cotangents[0].conj() if ad.is_undefined_primal(x) else x for x in operands]
        result = _frechet(*swapped, **params)[0].conj()
    return [shard_like(result, x.aval) if ad.is_undefined_primal(x) else None for x in operands]


_frechet = rule_primitive.define(
    "frechet",
    _compute,
    lambda a, *rest, **_: [result_aval(a, [a, *rest], range(a.ndim - 2))],
    _jvp,
    _transpose,
    routine=_in_thread,
    varies_alike=False,
)
