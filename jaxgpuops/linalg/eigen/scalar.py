"""Functions of one eigenvalue, whose derivatives of every order hold wherever they exist."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxprs_in_params

from jaxgpuops._core.eager.replay import without_literals


def positive_part(x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, x, 0)


@jax.custom_jvp
def power(x: jax.Array, p: jax.Array, allowance: jax.Array | float = 0.0) -> jax.Array:
    """JAX's own gives 0 * inf in the high derivatives of a whole power at zero.

    In the slope along `p`, an x down to -allowance counts as zero, as it does for a fractional `p`.
    """
    return x**p


def _power_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
    (x, p, allowance), (dx, dp, _) = primals, tangents
    result, terms = power(x, p, allowance), []
    if not isinstance(dx, SymbolicZero):
        terms.append(dx * p * power(x, jnp.where((x == 0) & (p == 0), 0, p - 1), allowance))
    if not isinstance(dp, SymbolicZero):
        terms.append(dp * result * jnp.log(jnp.where((x <= 0) & (x >= -allowance), 1, x)))
    return result, sum(terms)


power.defjvp(_power_jvp, symbolic_zeros=True)


@dataclasses.dataclass(frozen=True)
class Floored:
    """f of the larger of x and a new last parameter, with no slope in x where they are equal."""

    f: Callable[..., jax.Array]

    def __call__(self, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        *others, floor = parameters
        above = x > floor
        # Selecting last keeps an infinite slope at the floor out of the derivative in x. The
        # unused branch takes 1, where no f has a NaN for jax_debug_nans to find.
        return jnp.where(above, self.f(jnp.where(above, x, 1), *others), self.f(floor, *others))


@dataclasses.dataclass(frozen=True)
class RelativelyFloored:
    """`Floored`, with one more parameter: the same floor as it follows the matrix, or else zero.

    A floor of zero never does, since f may have an infinite slope there.
    """

    f: Callable[..., jax.Array]

    def __call__(self, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        *others, floor, following = parameters
        follows = following != 0
        raised = self.f(jnp.where(follows, following, 1), *others)
        return jnp.where(follows & (x <= floor), raised, Floored(self.f)(x, *others, floor))


def _takes_one_for_many(equation: Any) -> bool:
    if equation.primitive.name in ("sort", "argmax", "argmin"):
        return equation.invars[0].aval.size == 1
    return equation.primitive.name.startswith("reduce_") and equation.params.get("axes") == ()


def _reduces_a_scalar(jaxpr: Any) -> bool:
    return any(
        _takes_one_for_many(equation)
        or any(map(_reduces_a_scalar, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _not_elementwise(f: Any, symptom: str) -> ValueError:
    return ValueError(
        f"f={getattr(f, '__name__', f)} is not elementwise: {symptom}. funmh calls it on one "
        "eigenvalue at a time, so it can't see the others. Pass numbers that differ between "
        "matrices in args, or call eigh to work on the whole spectrum."
    )


def _takes_a_spectrum(f: Any, scalars: Sequence[Any]) -> bool:
    try:
        jax.eval_shape(lambda x, *others: f(jnp.stack([x] * 8), *others), *scalars)
    except (IndexError, TypeError, ValueError):
        return False
    return True


def _trace_elementwise(f: Any, scalars: Sequence[Any]) -> Any:
    if not callable(f):
        raise TypeError(f"f must be a function, not {type(f).__name__}; call funmh(a, f, *args).")
    try:
        traced, result = jax.make_jaxpr(lambda *x: f(*x), return_shape=True)(*scalars)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"f={f!r} can't be traced; write it with jax.numpy, and use jnp.where to branch."
        ) from error
    except (IndexError, TypeError, ValueError) as error:
        if _takes_a_spectrum(f, scalars):
            raise _not_elementwise(f, "it needs an array of eigenvalues") from error
        raise
    if not isinstance(result, jax.ShapeDtypeStruct) or result.shape:
        shapes = jax.tree.map(lambda x: x.shape, result)
        raise _not_elementwise(f, f"for one eigenvalue it returns shape {shapes}, not one number")
    if _reduces_a_scalar(traced.jaxpr):  # As w / w.sum() does, which would quietly give 1.
        raise _not_elementwise(f, "it takes a sum, a rank or an extreme of its eigenvalues")
    return traced


class Traced(NamedTuple):
    parts: tuple[Callable[..., jax.Array], ...]  # The real part, and then any imaginary part.
    captured: list[jax.Array]  # Each part takes these after the parameters.
    has_effects: bool


def trace(f: Any, scalars: Sequence[Any], captures_numbers: bool = False) -> Traced:
    """A user's function of one value and the parameters, for which `scalars` stand.

    Derivatives call its parts later, when `f` itself might see other variables. With
    `captures_numbers`, all its constants count as captured, and not only the tracers.
    """
    traced = _trace_elementwise(f, scalars)
    jaxpr, count = traced.jaxpr, len(scalars)
    captured: list[Any] = [x for x in traced.consts if isinstance(x, jax.core.Tracer)]
    constants = [None if isinstance(x, jax.core.Tracer) else x for x in traced.consts]
    if captures_numbers:
        jaxpr, values = without_literals(traced)
        pairs = zip(values, jaxpr.invars, strict=False)
        captured = [x if isinstance(x, jax.Array) else np.array(x, v.aval.dtype) for x, v in pairs]
        constants = [None] * len(captured)

    def part(take: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
        def evaluate(*inputs: jax.Array) -> jax.Array:
            given = iter(inputs[count:])
            filled = [next(given) if x is None else x for x in constants]
            operands, split = [*filled, *inputs[:count]], len(jaxpr.constvars)
            (value,) = jax.core.eval_jaxpr(jaxpr, operands[:split], *operands[split:])
            return take(value).astype(inputs[0].dtype)

        return evaluate

    is_complex = jnp.issubdtype(traced.out_avals[0].dtype, jnp.complexfloating)
    parts = tuple(map(part, [jnp.real, jnp.imag] if is_complex else [jnp.asarray]))
    return Traced(parts, captured, bool(jaxpr.effects))
