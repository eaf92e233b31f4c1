"""Functions of symmetric or Hermitian matrices: V f(w) Vᴴ, of the mean of `a` and its adjoint."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core import eager
from jaxgpuops._core.arguments import as_array
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops._core.sharding import vary_alike
from jaxgpuops.fusion.jaxprs import sample_settings
from jaxgpuops.linalg import in_threads
from jaxgpuops.linalg.arguments import as_square_matrices, over_batch
from jaxgpuops.linalg.eigen import frechet, scalar
from jaxgpuops.linalg.eigen.sizes import as_sizes
from jaxgpuops.linalg.eigen.spectral import MatrixFunction, in_one_kernel


@eager.cached(a=eager.array, floor=eager.array, relative_floor=eager.array, sizes=eager.counts)
def sqrtmh(
    a: Any,
    *,
    floor: Any = None,
    relative_floor: Any = None,
    sizes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The square root of each positive semidefinite matrix.

    Args:
        a: An array of shape `(..., n, n)`. The mean of it and its conjugate transpose is used.
        floor: Eigenvalues are first raised to this: one number, or one for each matrix. With no
            floor, a negative eigenvalue of rounding size counts as zero.
        relative_floor: A floor that is this times each matrix's largest eigenvalue. With `floor`
            too, the higher one counts.
        sizes: Integers of the batch's shape. Only the leading `sizes[i]` square of matrix `i` is
            read, and the result is zero outside it.
        implementation: "auto", "pallas", "interpret" or "reference".
    """
    return _of_positive("sqrtmh", jnp.sqrt, a, {}, floor, relative_floor, sizes, implementation)


@eager.cached(a=eager.array, floor=eager.array, relative_floor=eager.array, sizes=eager.counts)
def inv_sqrtmh(
    a: Any,
    *,
    floor: Any = None,
    relative_floor: Any = None,
    sizes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The inverse square root of each positive definite matrix. The arguments are `sqrtmh`'s."""
    return _of_positive(
        "inv_sqrtmh", lax.rsqrt, a, {}, floor, relative_floor, sizes, implementation
    )


@eager.cached(a=eager.array, floor=eager.array, relative_floor=eager.array, sizes=eager.counts)
def logmh(
    a: Any,
    *,
    floor: Any = None,
    relative_floor: Any = None,
    sizes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The logarithm of each positive definite matrix. The arguments are `sqrtmh`'s."""
    return _of_positive("logmh", jnp.log, a, {}, floor, relative_floor, sizes, implementation)


@eager.cached(
    a=eager.array, p=eager.array, floor=eager.array, relative_floor=eager.array, sizes=eager.counts
)
def powmh(
    a: Any,
    p: Any,
    *,
    floor: Any = None,
    relative_floor: Any = None,
    sizes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Each matrix to the real power `p`: one number, or one for each matrix.

    A whole power takes negative eigenvalues too. The other arguments are `sqrtmh`'s.
    """
    return _of_positive(
        "powmh", scalar.power, a, {"p": p}, floor, relative_floor, sizes, implementation
    )


@eager.cached(a=eager.array, sizes=eager.counts)
def expmh(a: Any, *, sizes: Any = None, implementation: Implementation = "auto") -> jax.Array:
    """The exponential of each matrix. The arguments are `sqrtmh`'s."""
    a, sizes = _checked(a, sizes, implementation)
    return _built_in(MatrixFunction("expmh", (jnp.exp,), implementation), a, [], sizes)


@eager.cached(a=eager.array, sizes=eager.counts)
def project_psd(a: Any, *, sizes: Any = None, implementation: Implementation = "auto") -> jax.Array:
    """The nearest positive semidefinite matrix to each. The arguments are `sqrtmh`'s."""
    a, sizes = _checked(a, sizes, implementation)
    f = MatrixFunction("project_psd", (scalar.positive_part,), implementation)
    return _built_in(f, a, [], sizes)


@eager.cached(a=eager.array, args=eager.array, sizes=eager.counts)
def funmh(
    a: Any,
    f: Callable[..., Any],
    *args: Any,
    sizes: Any = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Each matrix with its eigenvalues `w` replaced by `f(w, *args)`.

    Args:
        a: An array of shape `(..., n, n)`. The mean of it and its conjugate transpose is used.
        f: An elementwise function in JAX, whose values may be complex. It never sees padding.
        *args: Each is one number, or one for each matrix. They are traced and differentiable, as
            are arrays that `f` closes over.
        sizes: As for `sqrtmh`.
        implementation: "auto", "pallas", "interpret" or "reference".
    """
    a, sizes = _checked(a, sizes, implementation)
    parameters = [_as_parameter(f"args[{i}]", x, a) for i, x in enumerate(args)]
    traced = _for_one_thread(f, a, parameters) if in_threads.suits(a, implementation) else None
    fuses, traced = traced is not None, traced or _for_the_batch(f, a, parameters, sizes)
    parameters += [jnp.expand_dims(x, tuple(range(a.ndim - 2))) for x in traced.captured]
    function = MatrixFunction("funmh", traced.parts, implementation)
    if fuses:
        return in_one_kernel(function, a, parameters, sizes)
    return function(a, parameters, sizes)


def _for_one_thread(f: Any, a: jax.Array, parameters: list[jax.Array]) -> scalar.Traced | None:
    """None if it has a side effect or a collective."""
    value = jax.ShapeDtypeStruct((), np.finfo(a.dtype).dtype)
    with sample_settings():
        scalars = [value, *(in_threads.sample_type(x, x.ndim) for x in parameters)]
        # Or each new number in a closure would compile another kernel.
        traced = scalar.trace(f, scalars, captures_numbers=True)
    return None if traced.has_effects else traced


def _for_the_batch(
    f: Any, a: jax.Array, parameters: list[jax.Array], sizes: jax.Array | None
) -> scalar.Traced:
    """Under shard_map, its arguments must vary as the values and the parameters will."""
    like = a if sizes is None else vary_alike([a, sizes])[0]
    value = jnp.zeros_like(like, np.finfo(a.dtype).dtype, shape=())
    return scalar.trace(f, [value, *(jnp.zeros_like(x, shape=()) for x in parameters)])


def _checked(a: Any, sizes: Any, implementation: Any) -> tuple[jax.Array, jax.Array | None]:
    check_implementation(implementation)
    a = as_square_matrices("a", a)
    return a, as_sizes(sizes, a.shape)


def _as_parameter(name: str, value: Any, a: jax.Array) -> jax.Array:
    """With the batch's axes. Python's floats and complex numbers take the precision of `a`."""
    x = over_batch(name, as_array(name, value), a.shape[:-2])
    if jax.typeof(x).weak_type and jnp.issubdtype(x.dtype, np.inexact):
        real = np.finfo(a.dtype).dtype
        return x.astype(np.promote_types(real, np.complex64) if jnp.iscomplexobj(x) else real)
    return x


def _of_positive(
    function_name: str,
    f: frechet.Function,
    a: Any,
    arguments: Mapping[str, Any],
    floor: Any,
    relative_floor: Any,
    sizes: Any,
    implementation: Implementation,
) -> jax.Array:
    a, sizes = _checked(a, sizes, implementation)
    if relative_floor is not None:
        floor = float(np.finfo(a.dtype).min) if floor is None else floor
        f = scalar.RelativelyFloored(f)
        arguments = {**arguments, "floor": floor, "relative_floor": relative_floor}
    elif floor is not None:
        f, arguments = scalar.Floored(f), {**arguments, "floor": floor}
    parameters = []
    for name, value in arguments.items():
        x = _as_parameter(name, value, a)
        if jnp.iscomplexobj(x):
            raise TypeError(f"{name} has dtype {x.dtype}; pass real numbers, or use funmh.")
        parameters.append(x.astype(np.finfo(a.dtype).dtype))
    how = {"rounds_up": floor is None, "has_relative_floor": relative_floor is not None}
    function = MatrixFunction(function_name, (f,), implementation, **how)
    return _built_in(function, a, parameters, sizes)


@functools.partial(jax.jit, static_argnames="f")
def _built_in(
    f: MatrixFunction, a: jax.Array, parameters: list[jax.Array], sizes: jax.Array | None
) -> jax.Array:
    if in_threads.suits(a, f.implementation):
        return in_one_kernel(f, a, parameters, sizes)
    return f(a, parameters, sizes)
