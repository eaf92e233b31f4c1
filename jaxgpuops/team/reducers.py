"""How values are joined: `Sum`, `Min`, `Max`, and `Reducer` for any other way."""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import as_array, as_fill
from jaxgpuops._core.eager import fingerprint
from pallas_kernels.team import sum_type
from pallas_kernels.team.compiler.rewrites import extreme


@dataclasses.dataclass(frozen=True, eq=False)
class Reducer:
    """Joins scalars, arrays or pytrees of them, in an order that is the same on every run.

    Args:
        identity: The value that changes nothing when joined. It broadcasts and promotes with the
            values, and one leaf may stand for a whole subtree.
        join: A function of two values, in jnp. It must be associative and commutative.
        final: An optional function of the joined value, whose result is returned instead.
    """

    identity: Any
    join: Callable[[Any, Any], Any]
    final: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.join):
            raise TypeError(f"join={reprlib.repr(self.join)} must be a function of two values.")
        if self.final is not None and not callable(self.final):
            raise TypeError(f"final={reprlib.repr(self.final)} must be a function, or None.")

    def _identity_for(self, shares: Any) -> Any:
        """With the shapes and types that `shares` are joined in."""

        def like(identity: Any, share: Any) -> jax.Array:
            number = isinstance(identity, int) and not isinstance(identity, bool)
            array = as_array("identity", 0 if number else identity)
            with jax.numpy_dtype_promotion("standard"):
                dtype = jnp.result_type(array, share)
            array = jnp.asarray(as_fill(identity, dtype, "identity")) if number else array
            if any(
                1 not in (i, j) and i != j
                for i, j in zip(array.shape[::-1], share.shape[::-1], strict=False)
            ):
                raise mismatch
            return jnp.broadcast_to(
                array.astype(dtype), jnp.broadcast_shapes(array.shape, share.shape)
            )

        mismatch = ValueError(
            f"identity is {describe(self.identity)}, but the values to join are "
            f"{describe(shares)}; give them one structure, and shapes that broadcast."
        )
        try:
            identities = jax.tree.broadcast(self.identity, shares)
        except ValueError:
            raise mismatch from None
        return jax.tree.map(like, identities, shares)

    def _finish(self, total: Any, shares: Any) -> Any:
        return self.final(total) if self.final else total


@dataclasses.dataclass(frozen=True, eq=False)
class _BuiltIn(Reducer):
    """Its `identity` is a function of each leaf's type."""

    name: str = ""

    def _identity_for(self, shares: Any) -> Any:
        return jax.tree.map(lambda x: jnp.broadcast_to(self.identity(x.dtype), x.shape), shares)

    def _finish(self, total: Any, shares: Any) -> Any:
        def rounded(x: jax.Array, share: Any) -> jax.Array:
            return x.astype(share.dtype) if jnp.issubdtype(share.dtype, np.floating) else x

        return jax.tree.map(rounded, total, shares)

    def __repr__(self) -> str:
        return f"team.{self.name}"


def _zero(dtype: np.dtype) -> np.ndarray:
    """Narrow types are summed in 32 bits, so bools are counted."""
    if dtype.itemsize < 4:
        dtype = np.dtype(np.uint32) if dtype.kind == "u" else sum_type(dtype)
    return np.zeros((), dtype)


def _extreme(dtype: np.dtype, highest: bool) -> np.ndarray:
    if dtype.kind == "c":
        raise TypeError(f"reducer can't order values of {dtype}; join their real part or size.")
    return extreme(dtype, highest)


def _leafwise(function: Callable[..., jax.Array]) -> Callable[[Any, Any], Any]:
    return lambda a, b: jax.tree.map(function, a, b)


Sum: Reducer = _BuiltIn(_zero, _leafwise(jnp.add), name="Sum")
Min: Reducer = _BuiltIn(lambda dtype: _extreme(dtype, True), _leafwise(jnp.minimum), name="Min")
Max: Reducer = _BuiltIn(lambda dtype: _extreme(dtype, False), _leafwise(jnp.maximum), name="Max")

fingerprint.register(_BuiltIn)
fingerprint.register(Reducer, lambda r: fingerprint.fingerprint((r.identity, r.join, r.final)))


def describe(values: Any) -> str:
    def leaf(x: Any) -> Any:
        return f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else x

    return str(jax.tree.map(leaf, values)).replace("'", "")


def as_values(name: str, values: Any) -> Any:
    if not jax.tree.leaves(values):
        raise TypeError(f"{name} is {values!r}; give a number, an array or a pytree of them.")
    return jax.tree.map(lambda x: as_array(name, x), values)


class Reduction:
    """A reducer at work on values with the shapes and types of `shares`."""

    def __init__(self, reducer: Any, shares: Any):
        self._reducer, self._shares = check_reducer(reducer), shares
        self.identity = self._reducer._identity_for(shares)
        self.types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.identity)

    def accept(self, share: Any) -> Any:
        return jax.tree.map(
            lambda x, like: jnp.broadcast_to(x.astype(like.dtype), like.shape), share, self.types
        )

    def join(self, a: Any, b: Any) -> Any:
        joined = as_values("The result of join", self._reducer.join(a, b))
        kinds = [
            jax.tree.map(lambda x: (x.shape, jnp.issubdtype(x.dtype, np.inexact)), values)
            for values in (joined, self.types)
        ]
        if kinds[0] != kinds[1]:
            raise TypeError(
                f"join takes two of {describe(self.types)} and returns {describe(joined)}; return "
                "the same, or change the identity."
            )
        return self.accept(joined)

    def finish(self, total: Any) -> Any:
        return self._reducer._finish(total, self._shares)


def check_reducer(reducer: Any) -> Reducer:
    if not isinstance(reducer, Reducer):
        raise TypeError(
            f"reducer={reprlib.repr(reducer)} is not a reducer; pass team.Sum, team.Min, team.Max "
            "or team.Reducer(identity, join)."
        )
    return reducer
