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


class Network(NamedTuple):
    """Comparisons in a fixed order. The inputs are numbered first, and then each step's result."""

    steps: tuple[tuple[bool, int, int], ...]  # Whether it takes the greater, and of which two.
    outputs: tuple[int, ...]


def emit(greatest: bool, element: np.dtype, a: ir.Value, b: ir.Value) -> ir.Value:
    name, bits = "max" if greatest else "min", 8 * element.itemsize
    if element == np.bool_:
        text = f"{'or' if greatest else 'and'}.b32 $0, $1, $2;"
    elif element == np.float64:  # It has no form that keeps a NaN.
        text = (
            f"{{.reg .pred p; setp.nan.f64 p, $1, $2; {name}.f64 $0, $1, $2; "
            "selp.f64 $0, 0d7FF8000000000000, $0, p;}"
        )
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
