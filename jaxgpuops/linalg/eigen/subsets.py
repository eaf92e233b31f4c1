"""The derivative of a subset of the pairs, which needs the other vectors only for some things.

A value's first derivative needs only its own vector, but all else needs the whole decomposition.
So both ways are traced, and two primitives choose between them as the derivative is transposed or
differentiated again. The compiler then drops the way that nothing uses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxgpuops._core import rule_primitive
from jaxgpuops._core.sharding import shard_batch_like, shard_like
from jaxgpuops.linalg.eigen.sizes import leading_square
from jaxgpuops.linalg.matrices import hermitian, product
from pallas_kernels.linalg.eigen import plan

Rule = Callable[[Sequence[Any]], tuple[Sequence[jax.Array], Sequence[Any]]]


def saves_work(a: jax.Array) -> bool:
    """Otherwise the solver finds all the vectors at once, and a subset is a slice of them."""
    return isinstance(a.shape[-1], int) and plan.divides(a.shape[-1], a.dtype)


def picked(x: jax.Array, subset: range | None) -> jax.Array:
    return x if subset is None else x[..., subset.start : subset.stop]


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _fork_transpose(cotangents: Sequence[Any], _: Any) -> list[Any]:
    short, whole = cotangents
    return [whole] if _is_zero(short) else _join(short, ad.instantiate_zeros(whole))


def _join_transpose(cotangents: Sequence[Any], *_: Any) -> list[Any]:
    own, *watched = cotangents
    if _is_zero(own) or not all(map(_is_zero, watched)):
        return [None, own, *watched]
    return [*_fork(own), *watched]


# One copy for the short way, and one for the whole decomposition's.
_fork: Callable[..., list[jax.Array]] = rule_primitive.define(
    "fork",
    lambda x: [x, x],
    lambda x: [x, x],
    lambda primals, tangents: (_fork(*primals), [*tangents, *tangents]),
    _fork_transpose,
)
# (short, whole, *watched) -> (short, *watched), but with the derivative of `whole`. The transpose
# takes the short way unless something watched has a cotangent.
_join: Callable[..., list[jax.Array]] = rule_primitive.define(
    "join",
    lambda short, _, *watched: [short, *watched],
    lambda short, _, *watched: [short, *watched],
    lambda primals, tangents: (_join(*primals), list(tangents[1:])),
    _join_transpose,
)


def jvp(
    whole_rule: Rule,
    tangents: Sequence[jax.Array | None],
    solution: Sequence[jax.Array],
    sizes: jax.Array | None,
    *,
    subset: range,
    triangle: str | None,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The tangents are A's, and any B's. `solution` is the subset's, with no derivatives."""
    w, v = solution
    if 0 in v.shape:
        empty = list(solution[: len(whole_rule(tangents)[0])])
        return empty, list(map(jnp.zeros_like, empty))
    short, whole = zip(*([None] * 2 if x is None else _fork(x) for x in tangents), strict=True)
    results, (dw, *dv) = ([picked(x, subset) for x in xs] for xs in whole_rule(whole))

    def form(tangent: jax.Array) -> jax.Array:
        tangent = shard_batch_like(tangent, jax.typeof(v), v.ndim - 2)
        moved = product(leading_square(hermitian(tangent, triangle), sizes), v)
        return (v.conj() * moved).sum(-2).real

    terms = [-w * form(x) if of_b else form(x) for of_b, x in enumerate(short) if x is not None]
    short_dw = shard_like(sum(terms[1:], terms[0]), jax.typeof(dw))
    results = [_join(x, y)[0] for x, y in zip(solution, results, strict=False)]
    return results, _join(short_dw, dw, *dv)
