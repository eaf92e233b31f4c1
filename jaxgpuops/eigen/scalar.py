"""Functions of one eigenvalue, whose derivatives of every order hold wherever they exist."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


def positive_part(x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, x, 0)


@jax.custom_jvp
def power(x: jax.Array, p: jax.Array) -> jax.Array:
    """JAX's own gives 0 * inf in the high derivatives of a whole power at zero."""
    return x**p


def _power_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
    (x, p), (dx, dp) = primals, tangents
    result, terms = power(x, p), []
    if not isinstance(dx, SymbolicZero):
        terms.append(dx * p * power(x, jnp.where((x == 0) & (p == 0), 0, p - 1)))
    if not isinstance(dp, SymbolicZero):
        terms.append(dp * result * jnp.log(jnp.where(x == 0, 1, x)))
    return result, sum(terms)


power.defjvp(_power_jvp, symbolic_zeros=True)


@dataclasses.dataclass(frozen=True)
class Floored:
    """f of the larger of x and a new last parameter, with no slope in x where they are equal."""

    f: Callable[..., jax.Array]

    def __call__(self, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        *others, floor = parameters
        # Selecting last keeps an infinite slope at the floor out of the derivative in x.
        return jnp.where(x > floor, self.f(x, *others), self.f(floor, *others))


def trace(
    f: Any, w: jax.Array, parameters: Sequence[jax.Array]
) -> tuple[list[Callable[..., jax.Array]], list[jax.Array]]:
    """A user's function as its real part, then any imaginary part; and the tracers it captures.

    Each part takes those after the parameters. Derivatives call it later, when `f` itself might
    see other variables.
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {type(f).__name__}; call funmh(a, f, *args).")

    def checked(*scalars: jax.Array) -> jax.Array:
        value = f(*scalars)
        if not isinstance(value, jax.typing.ArrayLike) or jnp.shape(value):  # type: ignore[arg-type]
            raise ValueError(
                f"f returned {jax.tree.map(jax.typeof, value)} for one eigenvalue; it must be "
                "elementwise. Pass values that differ between matrices in args."
            )
        return jnp.asarray(value)

    scalars = [jnp.zeros_like(x, shape=()) for x in (w, *parameters)]
    traced = jax.make_jaxpr(checked)(*scalars)
    jaxpr, count = traced.jaxpr, len(scalars)
    captured: list[jax.Array] = [x for x in traced.consts if isinstance(x, jax.core.Tracer)]
    constants = [None if isinstance(x, jax.core.Tracer) else x for x in traced.consts]

    def part(take: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
        def evaluate(*inputs: jax.Array) -> jax.Array:
            given = iter(inputs[count:])
            filled = [next(given) if x is None else x for x in constants]
            (value,) = jax.core.eval_jaxpr(jaxpr, filled, *inputs[:count])
            return take(value).astype(inputs[0].dtype)

        return evaluate

    is_complex = jnp.issubdtype(traced.out_avals[0].dtype, jnp.complexfloating)
    return list(map(part, [jnp.real, jnp.imag] if is_complex else [jnp.asarray])), captured
