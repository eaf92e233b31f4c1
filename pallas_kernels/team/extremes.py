"""The lesser or the greater of two words, for one lane of a GPU and for the interpreter.

A word is one `element`, or a uint32 that packs two of 16 bits or 32 bools. A NaN wins either way,
and -0 is less than +0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.mlir import ir

from pallas_kernels.team import ptx
from pallas_kernels.team.compiler.float_functions import as_bits, total_order

PACKS_INTEGERS_FROM = 9, 0  # Older GPUs compare only floats in pairs.

# No instruction for float64 keeps a NaN. Between equal numbers, joining the bits orders the zeros.
_OF_DOUBLES = (
    "{{.reg .pred first, equal; .reg .b32 a, b, sign_a, sign_b, low, high; "
    "setp.nan.f64 first, $1, $1; setp.{0}.or.f64 first, $1, $2, first; setp.eq.f64 equal, $1, $2; "
    "mov.b64 {{a, sign_a}}, $1; mov.b64 {{b, sign_b}}, $2; "
    "selp.b32 low, a, b, first; selp.b32 high, sign_a, sign_b, first; "
    "@equal {1}.b32 high, sign_a, sign_b; mov.b64 $0, {{low, high}};}}"
)


class Network(NamedTuple):
    """Comparisons in a fixed order. The inputs are numbered first, and then each step's result."""

    steps: tuple[tuple[bool, int, int], ...]  # Whether it takes the greater, and of which two.
    outputs: tuple[int, ...]


def emit(greatest: bool, element: np.dtype, a: ir.Value, b: ir.Value) -> ir.Value:
    name, bits = "max" if greatest else "min", 8 * element.itemsize
    if element == np.bool_:
        text = f"{'or' if greatest else 'and'}.b32 $0, $1, $2;"
    elif element == np.float64:
        text = _OF_DOUBLES.format(*(("gt", "and") if greatest else ("lt", "or")))
    else:
        kinds = {"i": f"s{bits}", "u": f"u{bits}"}
        kind = kinds.get(element.kind, f"NaN.{ptx.HALF_TYPES.get(element, 'f32')}")
        text = f"{name}.{kind}{'x2' * (bits == 16)} $0, $1, $2;"
    return ptx.inline(text, [a, b], [a.type], pure=True)[0]


def interpret(greatest: Any, element: np.dtype, a: jax.Array, b: jax.Array) -> jax.Array:
    """By their bits, since a CPU takes a subnormal number for zero."""
    if element == np.bool_:
        return jnp.where(greatest, a | b, a & b)
    x, y = (lax.bitcast_convert_type(word, element) for word in (a, b))
    takes_first = (x != x) | ((y == y) & ((total_order(x) > total_order(y)) == greatest))
    return lax.bitcast_convert_type(jnp.where(takes_first, as_bits(x), as_bits(y)), a.dtype)
