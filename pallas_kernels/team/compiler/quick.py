"""A member's `rsqrt`, `reciprocal` and `power_of_two`, for routines that are written in plain JAX.

None has a branch for special values, so a caller must scale its numbers first.
"""

from collections.abc import Callable

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

PRIMITIVES: dict[Primitive, str] = {}  # To the name of the member's method.


def _define(method: str, exact: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    primitive = Primitive(f"quick_{method}")
    primitive.def_impl(exact)
    primitive.def_abstract_eval(lambda x: x)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(exact, multiple_results=False))
    PRIMITIVES[primitive] = method
    return primitive.bind


rsqrt = _define("rsqrt", lax.rsqrt)
reciprocal = _define("reciprocal", lax.reciprocal)
power_of_two = _define("power_of_two", lax.exp2)
