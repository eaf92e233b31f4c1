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
from jaxgpuops._core.sharding import shard_batch_like
from jaxgpuops.linalg.arguments import as_square_matrices, over_batch
from jaxgpuops.linalg.eigen import frechet, scalar
from jaxgpuops.linalg.eigen.primitive import solve_at
from jaxgpuops.linalg.eigen.radius import spectral_radius
from jaxgpuops.linalg.eigen.sizes import as_sizes, leading_square, leading_values

# In ε. A covariance that is summed over m samples in turn errs by up to 0.2 √m of them.
SUMMING_ERROR = 64


@eager.cached(a=eager.array, floor=eager.array, sizes=eager.counts)
def sqrtmh(
    a: Any, *, floor: Any = None, sizes: Any = None, implementation: Implementation = "auto"
) -> jax.Array:
    """The square root of each positive semidefinite matrix.

    Args:
        a: An array of shape `(..., n, n)`. The mean of it and its conjugate transpose is used.
        floor: Eigenvalues are first raised to this: one number, or one for each matrix. With no
            floor, a negative eigenvalue of rounding size counts as zero.
        sizes: Integers of the batch's shape. Only the leading `sizes[i]` square of matrix `i` is
            read, and the result is zero outside it.
        implementation: "auto", "pallas", "interpret" or "reference".
    """
    return _of_positive(jnp.sqrt, a, {}, floor, sizes, implementation)


@eager.cached(a=eager.array, floor=eager.array, sizes=eager.counts)
def inv_sqrtmh(
    a: Any, *, floor: Any = None, sizes: Any = None, implementation: Implementation = "auto"
) -> jax.Array:
    """The inverse square root of each positive definite matrix. The arguments are `sqrtmh`'s."""
    return _of_positive(lax.rsqrt, a, {}, floor, sizes, implementation)


@eager.cached(a=eager.array, floor=eager.array, sizes=eager.counts)
def logmh(
    a: Any, *, floor: Any = None, sizes: Any = None, implementation: Implementation = "auto"
) -> jax.Array:
    """The logarithm of each positive definite matrix. The arguments are `sqrtmh`'s."""
    return _of_positive(jnp.log, a, {}, floor, sizes, implementation)


@eager.cached(a=eager.array, p=eager.array, floor=eager.array, sizes=eager.counts)
def powmh(
    a: Any, p: Any, *, floor: Any = None, sizes: Any = None, implementation: Implementation = "auto"
) -> jax.Array:
    """Each matrix to the real power `p`: one number, or one for each matrix.

    A whole power takes negative eigenvalues too. The other arguments are `sqrtmh`'s.
    """
    return _of_positive(scalar.power, a, {"p": p}, floor, sizes, implementation)


@eager.cached(a=eager.array, sizes=eager.counts)
def expmh(a: Any, *, sizes: Any = None, implementation: Implementation = "auto") -> jax.Array:
    """The exponential of each matrix. The arguments are `sqrtmh`'s."""
    a, sizes = _checked(a, sizes, implementation)
    return _built_in(jnp.exp, a, [], sizes, implementation)


@eager.cached(a=eager.array, sizes=eager.counts)
def project_psd(a: Any, *, sizes: Any = None, implementation: Implementation = "auto") -> jax.Array:
    """The nearest positive semidefinite matrix to each. The arguments are `sqrtmh`'s."""
    a, sizes = _checked(a, sizes, implementation)
    return _built_in(scalar.positive_part, a, [], sizes, implementation)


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
    spectrum = _decompose(a, sizes, implementation)
    parts, captured = scalar.trace(f, spectrum[1], parameters)
    parameters += [jnp.expand_dims(x, tuple(range(a.ndim - 2))) for x in captured]
    results = [_apply(part, spectrum, parameters, sizes, implementation) for part in parts]
    if len(results) == 1:
        return results[0]
    real, imaginary = (x.astype(np.promote_types(a.dtype, np.complex64)) for x in results)
    return real + imaginary * 1j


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
    f: frechet.Function,
    a: Any,
    arguments: Mapping[str, Any],
    floor: Any,
    sizes: Any,
    implementation: Implementation,
) -> jax.Array:
    a, sizes = _checked(a, sizes, implementation)
    if floor is not None:
        f, arguments = scalar.Floored(f), {**arguments, "floor": floor}
    parameters = []
    for name, value in arguments.items():
        x = _as_parameter(name, value, a)
        if jnp.iscomplexobj(x):
            raise TypeError(f"{name} has dtype {x.dtype}; pass real numbers, or use funmh.")
        parameters.append(x.astype(np.finfo(a.dtype).dtype))
    return _built_in(f, a, parameters, sizes, implementation, round_up=floor is None)


@functools.partial(jax.jit, static_argnames=("f", "implementation", "round_up"))
def _built_in(
    f: frechet.Function,
    a: jax.Array,
    parameters: list[jax.Array],
    sizes: jax.Array | None,
    implementation: Implementation,
    round_up: bool = False,
) -> jax.Array:
    a, w, v = _decompose(a, sizes, implementation)
    if round_up and w.size:
        allowance = _rounding_allowance(w, sizes)
        counts_as_zero = (w < 0) & (w >= -allowance[..., None])
        if f is scalar.power:  # A whole power takes a negative value as it is.
            p = shard_batch_like(parameters[0], jax.typeof(w), w.ndim - 1)
            counts_as_zero &= (p != jnp.round(p))[..., None]
            parameters = [p, allowance]
        w = jnp.where(counts_as_zero, 0, w)
    return _apply(f, (a, w, v), parameters, sizes, implementation)


def _rounding_allowance(w: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """How far below zero rounding may put a value of a positive semidefinite matrix."""
    n = w.shape[-1] if sizes is None else sizes.astype(w.dtype)
    return (n + SUMMING_ERROR) * float(jnp.finfo(w.dtype).eps) * spectral_radius(w)


def _decompose(
    a: jax.Array, sizes: jax.Array | None, implementation: Implementation
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """(a, w, v). Derivatives go through `a` alone, and the padding repeats the first value."""
    w, v = solve_at(a, sizes, implementation=implementation)
    if sizes is not None:
        w = leading_values(w, sizes, jnp.where(sizes[..., None] > 0, w[..., :1], 1))
    return leading_square(a, sizes), w, v


def _apply(
    f: frechet.Function,
    spectrum: tuple[jax.Array, jax.Array, jax.Array],
    parameters: list[jax.Array],
    sizes: jax.Array | None,
    implementation: Implementation,
) -> jax.Array:
    if 0 in spectrum[0].shape:
        return spectrum[0]
    return leading_square(frechet.derivative(f, spectrum, parameters, [], implementation), sizes)
