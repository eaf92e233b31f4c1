"""Reverse mode at tied eigenvalues, where the cotangent tells whether there is a gradient.

With G = Vᴴ V̄ and its skew part K, a pair of vectors adds K / gap to the gradient. At a tie both are
near zero. The quotient is kept if rounding has spared it, is zero if the function can't depend on
how the pair is turned, and is otherwise NaN.

The primitive takes (dw, X, N, O, *constants). X and O are the coordinates of dV and V in a fixed
basis, and N is the tangent's part within ties. It returns the first two unchanged. Its transpose
takes their cotangents and the same last operands, and asks a judge. For `eigh` the constants are
(w, tied). A larger basis gives X more rows, after those of the vectors themselves.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives
from jax.interpreters import ad

from jaxgpuops._core import rule_primitive
from jaxgpuops.linalg.eigen.mixing import with_rows
from jaxgpuops.linalg.matrices import adjoint, on_diagonal, over_real, product

PRODUCT_ERROR = 16  # Of an entry of G, in ε times the length of its column.
# A quotient that is this much above the rest of the gradient comes from a gap that is only noise.
LARGEST_QUOTIENT = 16


def _column_lengths(g: jax.Array) -> jax.Array:
    sizes = jnp.abs(g)
    largest = jnp.maximum(sizes.max(-2), float(jnp.finfo(g.dtype).tiny))
    return largest * jnp.sqrt(jnp.square(sizes / largest[..., None, :]).sum(-2))


def is_noise(g: jax.Array, sizes: jax.Array | None = None) -> jax.Array:
    """Marks the pairs whose K may be truly zero. A small gap would magnify its rounding.

    If G is a sum that may cancel, or only some rows of a cotangent, `sizes` has the whole's sizes.
    """
    sizes = jnp.abs(g) if sizes is None else sizes
    eps, lengths = float(jnp.finfo(g.dtype).eps), _column_lengths(sizes)
    pair_length = lengths[..., None, :] + lengths[..., :, None]
    own = with_rows(sizes, g.shape[-2])
    noise = jnp.minimum(PRODUCT_ERROR * eps * pair_length, eps ** (1 / 3) * own)
    return jnp.abs((g - adjoint(g)) / 2) <= jnp.minimum(noise, noise.mT)


def _may_hide_vectors(w_bar: jax.Array, lengths: jax.Array, w: jax.Array, is_tangent: bool) -> Any:
    """Whether a pair of equal values may matter, though its vectors have no cotangent.

    V f(w) Vᴴ gives them none where f is zero. That shows in the values' cotangents, or in there
    being no other use of the vectors.
    """
    row, column = w_bar[..., :, None], w_bar[..., None, :]
    no_vector, no_value = ((x == 0).all(-1)[..., None, None] for x in (lengths, w_bar))
    hides = (row != column) | ((row != 0) & (no_vector | (w[..., None] == 0)))
    return hides if is_tangent else hides | (no_vector & no_value)


def judge(
    w_bar: jax.Array,
    g: jax.Array,
    w: jax.Array,
    tied: jax.Array,
    *,
    sizes: jax.Array | None = None,
    uses_values: bool,
    is_tangent: bool = False,
) -> list[jax.Array]:
    """The cotangents of dw, X and N. `sizes` is as for `is_noise`."""
    eps = float(jnp.finfo(w.dtype).eps)
    gaps, skew = w[..., None, :] - w[..., :, None], (g - adjoint(g)) / 2
    lengths = _column_lengths(g if sizes is None else sizes)
    pair_length = lengths[..., None, :] + lengths[..., :, None]
    typical_entry = pair_length * lax.rsqrt(jnp.asarray(w.shape[-1], w.dtype))
    divisors = jnp.where(gaps == 0, 1, gaps)
    quotients = over_real(skew, divisors)

    # The norm of the gradient's other terms.
    apart = jnp.hypot(_column_lengths(jnp.where(tied, 0, quotients)), w_bar)
    rest = _column_lengths(apart[..., None])[..., None]
    is_accurate = (
        (gaps != 0)
        & (eps * typical_entry / jnp.abs(divisors) <= eps**0.5 * rest)
        & (jnp.abs(quotients) <= LARGEST_QUOTIENT * rest)
    )
    if uses_values:
        hides_use = (gaps == 0) & _may_hide_vectors(w_bar, lengths, w, is_tangent)
        adds_nothing = (pair_length == 0) & ~hides_use
    else:
        # In float32 this leaves room for a caller's products in TF32.
        adds_nothing = jnp.abs(skew) <= 2 * eps**0.5 * typical_entry
        g = jnp.where(~tied & is_noise(g, sizes), 0, g)
    within_ties = jnp.where(is_accurate, quotients, np.nan)
    return [w_bar, g, jnp.where(tied & ~on_diagonal(g) & ~adds_nothing, within_ties, 0)]


def _tangents_of(
    bind: Any, linear: int, primals: Sequence[jax.Array], tangents: Sequence[Any], **how: Any
) -> Any:
    return bind(*map(ad.instantiate_zeros, tangents[:linear]), *primals[linear:], **how)


def _only_linear(results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    pairs = itertools.zip_longest(results, operands)
    return [result if ad.is_undefined_primal(x) else None for result, x in pairs]


def _drop_unused_vectors(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """Or else a gradient of the values alone would solve for the vectors' too, on zeros."""
    count = len(equation.invars)
    if used[1]:
        return [True] * count, equation
    of_values = equation.replace(
        primitive=primitives.copy_p, invars=equation.invars[:1], outvars=equation.outvars[:1]
    )
    return [used[0]] + [False] * (count - 1), of_values if used[0] else None


def _first_two(dw: Any, x: Any, *_: Any) -> list[Any]:
    return [dw, x]


def define(name: str, judge: Callable[..., list[jax.Array]]) -> Callable[..., list[jax.Array]]:
    """The primitive, for a function that takes the two cotangents and the constants."""

    def forward_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        return forward(*primals), _tangents_of(forward, 3, primals, tangents)

    def judged_jvp(
        primals: Sequence[jax.Array], tangents: Sequence[Any], **how: Any
    ) -> tuple[Any, Any]:
        results = judged(*primals, **how)
        dw_bar, dg, dn_bar = _tangents_of(
            judged, 2, primals, tangents, **how | {"is_tangent": True}
        )
        if not how["uses_values"] and type(turning := tangents[2]) is not ad.Zero:
            # What was dropped from G adds nothing only so long as it turns with the vectors.
            dropped = with_rows(lax.stop_gradient(results[1] - primals[1]), dg.shape[-1])
            dg += product(turning.conj(), dropped)
        return results, [dw_bar, dg, dn_bar]

    def forward_transpose(cotangents: Sequence[Any], *operands: Any) -> list[Any]:
        w_bar, g = cotangents
        if type(g) is ad.Zero:
            return _only_linear([w_bar], operands)
        uses_values = type(w_bar) is not ad.Zero
        results = judged(ad.instantiate_zeros(w_bar), g, *operands[3:], uses_values=uses_values)
        return _only_linear([results[0] if uses_values else None, *results[1:]], operands)

    def judged_transpose(cotangents: Sequence[Any], *operands: Any, **_: Any) -> list[Any]:
        linear = map(ad.instantiate_zeros, cotangents)
        return _only_linear(forward(*linear, *operands[2:]), operands)

    forward = rule_primitive.define(
        f"{name}_tangents",
        _first_two,
        _first_two,
        forward_jvp,
        forward_transpose,
        _drop_unused_vectors,
    )
    judged = rule_primitive.define(
        f"{name}_cotangents",
        lambda w_bar, g, _, *constants, **how: judge(w_bar, g, *constants, **how),
        lambda w, g, *_, **__: [w, g, g],
        judged_jvp,
        judged_transpose,
    )
    return forward


judged_in_reverse = define("eigh", judge)
