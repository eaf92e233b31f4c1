"""The static params that the filters' primitives share.

`windows` describes an array's trailing axes: a Window where the filter slides, and None for a batch
axis, on which the operands broadcast. Leading axes are batch axes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core import axes
from pallas_kernels.filtering.problem import Window
from pallas_kernels.team import is_complex

Windows = tuple[Window | None, ...]

ZERO_FILL = "0"


def for_every_axis(windows: Windows, x: Any) -> Windows:
    return (None,) * (x.ndim - len(windows)) + windows


def role_of(window: Window | None, taps: int) -> axes.Role:
    if window is None:
        return axes.Batch(broadcasts=True)
    return axes.Window(window.low, taps - 1 - window.low, window.boundary)


def with_static_fill(
    x: jax.Array, windows: Windows, fill: np.ndarray | jax.Array, sums: np.dtype
) -> tuple[jax.Array, Windows, str]:
    """The fill as text. As a number, a NaN would equal no cached parameter.

    A traced fill is data, with a derivative of its own, so it takes a padded copy.
    """
    filled = {axis: w for axis, w in enumerate(windows) if w and not w.repeats_data}
    if not isinstance(fill, jax.Array):
        is_read = fill and any(w.low or w.high for w in filled.values())
        return x, windows, repr(fill.item() + 0) if is_read else ZERO_FILL  # True + 0 is 1.
    margins = [(w.low, w.high, 0) if w else (0, 0, 0) for w in map(filled.get, range(x.ndim))]
    inside = lax.pad(jnp.ones_like(x, bool), False, margins)
    padded = jnp.where(inside, lax.pad(x.astype(sums), sums.type(0), margins), fill.astype(sums))
    rest = tuple(Window(0, 0, "constant") if a in filled else w for a, w in enumerate(windows))
    return padded, rest, ZERO_FILL


def decode_fill(fill: str, dtype: np.dtype) -> np.ndarray:
    parse = {"i": int, "f": float, "c": complex}[dtype.kind]
    return np.asarray(parse(fill)).astype(dtype)


def cotangent_type(operand: Any, dtype: np.dtype) -> np.dtype:
    """The `dtype` of a transpose: the operand's, unless that is real and the result's complex."""
    return np.dtype(dtype if is_complex(dtype) and not is_complex(operand.dtype) else operand.dtype)


def as_cotangent(result: jax.Array, operand: Any) -> jax.Array:
    """A real operand takes the real part of a complex cotangent."""
    return (result if is_complex(operand.dtype) else result.real).astype(operand.dtype)
