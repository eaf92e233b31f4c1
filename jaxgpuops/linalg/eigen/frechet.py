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
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxgpuops._core import axes
from jaxgpuops._core.choice import Implementation
from jaxgpuops._core.operation import ForRules, Operation
from jaxgpuops._core.primitive import define
from jaxgpuops._core.sharding import shard_batch_like, shard_like, vary_alike
from jaxgpuops.linalg.eigen.differences import divided_differences
from jaxgpuops.linalg.matrices import adjoint, hermitian, product
from pallas_kernels import team
from pallas_kernels.linalg.eigen import plan, register_products

# f(one eigenvalue, *parameters) -> a real scalar.
Function = Callable[..., jax.Array]


def derivative(
    f: Function,
    spectrum: Sequence[jax.Array],
    parameters: Sequence[jax.Array],
    directions: Sequence[jax.Array],
    implementation: Implementation,
) -> jax.Array:
    """`spectrum` is (a, w, v). A parameter leads with the batch's axes, or axes of one for them."""
    a, w, v = spectrum
    order = len(directions)

    def table_of(w: jax.Array, *parameters: jax.Array) -> jax.Array:
        if w.ndim == 1:
            return divided_differences(f, w, *parameters, order=order)
        shared = [p.shape[0] == 1 for p in parameters]
        return jax.vmap(table_of, [0, *(None if same else 0 for same in shared)])(
            w, *(p[0] if same else p for p, same in zip(parameters, shared, strict=True))
        )

    parameters = [shard_batch_like(p, jax.typeof(w), w.ndim - 1) for p in parameters]
    table = table_of(*lax.stop_gradient((w, *parameters)))
    # Under shard_map, w and the parameters keep the types that a user's f was traced with.
    a, v, table, *directions = vary_alike([a, v, table, *directions])
    # The decomposition has honoured "pallas". Products with no kernel of ours are XLA's to do.
    how = (
        "auto" if implementation != "reference" and _unsupported(a, order=order) else implementation
    )
    operands = a, w, v, table, *parameters, *directions
    return _frechet.bind(*operands, f=ForRules(f), order=order, implementation=how)[0]


def _reference(
    a: jax.Array, w: jax.Array, v: jax.Array, table: jax.Array, *rest: jax.Array, order: int, f: Any
) -> list[jax.Array]:
    if not order:
        return [hermitian(product(v * table[..., None, :], adjoint(v)), None)]
    batch = a.ndim - 2
    in_basis = [product(adjoint(v), product(hermitian(e, None), v)) for e in rest[-order:]]

    def link(i: int, e: jax.Array) -> jax.Array:
        """Along the table's axes i and i + 1."""
        return jnp.expand_dims(e, [batch + j for j in range(order + 1) if j not in (i, i + 1)])

    chains = sum(
        math.prod(itertools.starmap(link, enumerate(ordering)))
        for ordering in itertools.permutations(in_basis)
    )
    middle = (table * chains).sum(range(batch + 1, batch + order))
    return [hermitian(product(v, product(middle, adjoint(v))), None)]


def _unsupported(a: Any, *_: Any, order: int, **__: Any) -> str | None:
    return plan.unsupported_products(a.shape[-1], a.dtype, order)


def _kernel(
    chosen: plan.ProductPlan, target: team.Target, *operands: jax.Array, order: int, f: Any
) -> list[jax.Array]:
    inputs = {"v": operands[2], "table": operands[3]}
    if order:
        inputs["direction"] = operands[-1]
    return register_products.from_basis(chosen, target, inputs)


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


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    *,
    f: ForRules,
    order: int,
    implementation: Implementation,
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    (result,) = _frechet.bind(*primals, f=f, order=order, implementation=implementation)
    split = len(primals) - order
    spectrum, parameters, directions = primals[:3], primals[4:split], primals[split:]
    terms = []
    if tangents[0] is not None:
        terms.append(
            derivative(f.value, spectrum, parameters, [*directions, tangents[0]], implementation)
        )
    for i, tangent in enumerate(tangents[4:split]):

        def slope(along: jax.Array, i: int = i) -> jax.Array:
            moved = derivative(
                _Slope(f.value, i), spectrum, [*parameters, along], directions, implementation
            )
            # A matrix of size 0 has zero vectors, and a stand-in value at which f may be NaN.
            return jnp.where((spectrum[2] != 0).any((-2, -1), keepdims=True), moved, 0)

        if tangent is not None:
            terms.append(_along_parameter(slope, tangent, result.ndim - 2))
    for i, tangent in enumerate(tangents[split:], split):
        if tangent is not None:
            operands = *primals[:i], tangent, *primals[i + 1 :]
            terms += _frechet.bind(*operands, f=f, order=order, implementation=implementation)
    terms = [shard_like(term, jax.typeof(result)) for term in terms]
    return [result], [functools.reduce(jnp.add, terms) if terms else None]


def _transpose(
    cotangents: Sequence[jax.Array], *operands: Any, **params: Any
) -> list[jax.Array | None]:
    swapped = [cotangents[0].conj() if ad.is_undefined_primal(x) else x for x in operands]
    result = _frechet.bind(*swapped, **params)[0].conj()
    return [result if ad.is_undefined_primal(x) else None for x in operands]


# Call it by `bind`, since a plain call would make w and the parameters vary as the rest do.
_frechet = define(
    Operation(
        name="matrix_function",
        result_types=lambda a, *_, **__: [jax.ShapeDtypeStruct(a.shape, a.dtype)],
        axes=lambda a, *_, **__: [axes.Batch()] * (a.ndim - 2),
        reference=_reference,
        plan=lambda target, a, *_, **__: plan.ProductPlan(
            math.prod(a.shape[:-2]), a.shape[-1], np.dtype(a.dtype)
        ),
        kernel=_kernel,
        jvp=_jvp,
        transpose=_transpose,
        unsupported=_unsupported,
    )
)
