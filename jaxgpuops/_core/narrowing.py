"""Keeps an integer result that NumPy would hold in 64 bits from wrapping around in 32.

Without `jax_enable_x64`, that is a result of NumPy's int64, of Python's integers, of uint32 with a
signed type, or of a request for int64. Most such results fit, and a bound shows it at little cost.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import wide
from jaxgpuops._core.arguments import X64_MEND, is_readable

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = Mapping[str, Any]


def _parts(value: Any) -> list[Any]:
    """Its arrays. A list of plain numbers is one."""
    leaves = jax.tree.leaves(value)
    if all(isinstance(leaf, int | float | complex) for leaf in leaves):
        return [np.asarray(leaves)]
    return [x if isinstance(x, jax.Array) or not is_readable(x) else np.asarray(x) for x in leaves]


def _numpy_type(*values: Any) -> np.dtype:
    parts = [x for value in values for x in _parts(value)]
    return np.result_type(
        *((x if isinstance(x, np.ndarray) else jnp.asarray(x)).dtype for x in parts)
    )


def is_narrowed(value: Any) -> bool:
    """Whether it has 64-bit integers, of which JAX would keep 32."""
    return (dtype := _numpy_type(value)).kind in "iu" and wide.are_narrowed(dtype)


def _largest(x: Any, reads_devices: bool) -> float:
    """The greatest magnitude in `x`, or else the greatest that its type allows."""
    if isinstance(x, np.ndarray) or (reads_devices and is_readable(x)):
        with jax.core.eval_context():
            return max(-float(x.min()), float(x.max())) if x.size else 0
    dtype = jnp.asarray(x).dtype
    if dtype.kind in "iu":
        return float(max(-jnp.iinfo(dtype).min, jnp.iinfo(dtype).max))
    return 1 if dtype.kind == "b" else math.inf


class Magnitudes:
    """Bounds on a call's arguments, by name. One that is absent or None counts as zero."""

    def __init__(self, arguments: Arguments, reads_devices: bool):
        self.arguments, self._reads_devices = arguments, reads_devices

    def _parts(self, name: str) -> list[Any]:
        return _parts(self.arguments.get(name))

    def largest(self, *names: str) -> float:
        return max(_largest(x, self._reads_devices) for name in names for x in self._parts(name))

    def total(self, name: str) -> float:
        """Of the magnitudes of all its elements."""
        parts = self._parts(name)
        if not all(isinstance(np.size(x), int) for x in parts):
            return math.inf
        if all(isinstance(x, np.ndarray) for x in parts):
            return sum(float(abs(x.astype(float)).sum()) for x in parts)
        return sum(map(np.size, parts)) * self.largest(name)


def checked(
    *operands: str, requested: str | None = None, bound: Callable[[Magnitudes], float]
) -> Callable[[Function], Function]:
    """Decorates a public function, under `eager.cached`, whose `operands` have `eager.factor`.

    Args:
        *operands: The parameters whose types set the result's.
        requested: The parameter that overrides them with a dtype.
        bound: Gives a magnitude that no sum exceeds.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            results = function(*args, **kwargs)
            result = results[0] if type(results) is tuple else results  # The rest hold no sums.
            if jax.config.jax_enable_x64 or not wide.is_wide_integer(result.dtype):
                return results
            given = signature.bind(*args, **kwargs).arguments
            names = [name for name in operands if given.get(name) is not None]
            values = [given[name] for name in names]
            asked = given.get(requested) if requested else None
            wanted = _numpy_type(*values) if asked is None else np.dtype(asked)
            limits = np.iinfo(result.dtype)
            if wanted.itemsize < 8 or not result.size:
                return results
            # A look at an array on a device waits for it, so its type alone is tried first.
            if any(bound(Magnitudes(given, reads)) <= limits.max for reads in (False, True)):
                return results

            problem = (
                f"The result of {' and '.join(names)} is {wanted} in NumPy and {result.dtype} "
                "here, and {}; use floats, or " + X64_MEND + "."
            )
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(dict(given))):
                if asked is None and _is_traced_as(result.dtype, values):
                    return results
                raise ValueError(problem.format("its traced values may not fit"))
            # JAX knows a NumPy array by its identity, and would reuse the narrowed copy.
            args, kwargs = jax.tree.map(_renewed, (args, kwargs))
            with jax.enable_x64(True), jax.core.eval_context():  # Under jit too, it runs now.
                exact, *_ = jax.tree.leaves(function(*args, **kwargs))
                for number in int(exact.min()), int(exact.max()):
                    if not limits.min <= number <= limits.max:
                        raise ValueError(problem.format(f"its value {number} doesn't fit"))
                exact = exact.astype(result.dtype)
            return (exact, *results[1:]) if type(results) is tuple else exact

        return cast(Function, call)

    return decorate


def _renewed(leaf: Any) -> Any:
    return leaf.view() if isinstance(leaf, np.ndarray) else leaf


def _is_traced_as(dtype: np.dtype, values: list[Any]) -> bool:
    """Whether the traced operands ask for this type themselves, as int32 under a list of taps does.

    An array of another type beside them may ask for more: int64 does, and so does uint32.
    """
    leaves = jax.tree.leaves(values)
    traced = [x for x in leaves if isinstance(x, jax.core.Tracer)]
    typed = [x.dtype for x in leaves if hasattr(x, "dtype")]
    return any(x.dtype == dtype for x in traced) and np.result_type(*typed) == dtype


def checked_products(
    data: str, weights: str, *, fill: str = "fill_value", requested: str | None = None
) -> Callable[[Function], Function]:
    """`checked`, for sums of products in which each weight has one term, and perhaps a `bias`."""

    def bound(of: Magnitudes) -> float:
        return of.largest(data, fill) * of.total(weights) + of.largest("bias")

    return checked(data, weights, "bias", requested=requested, bound=bound)
