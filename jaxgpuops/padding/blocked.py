"""`to_blocked`, `from_blocked` and `zero_pad`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgpuops._core import eager
from jaxgpuops._core.arguments import as_array
from jaxgpuops._core.choice import Implementation, check_implementation
from jaxgpuops._core.sharding import call_moving_axes
from jaxgpuops.padding.bits import as_bits, from_bits, is_narrow_float
from jaxgpuops.padding.layout import BlockedLayout, nesting_of, outer_axes_of, tails_of
from jaxgpuops.padding.primitive import zeroing


@eager.cached(x=eager.array)
def to_blocked(
    x: Any, layout: BlockedLayout, *, implementation: Implementation = "auto"
) -> jax.Array:
    """Copies `x`, of `layout.shape`, to an array of `layout.physical_shape` with zero padding.

    It is one transposition by XLA, whatever the `implementation`.
    """
    return _reorder(_block, _checked("x", x, layout, "shape", implementation), layout)


@eager.cached(y=eager.array)
def from_blocked(
    y: Any, layout: BlockedLayout, *, implementation: Implementation = "auto"
) -> jax.Array:
    """Copies `y`, of `layout.physical_shape`, to an array of `layout.shape`. Padding is dropped.

    It is one transposition by XLA, whatever the `implementation`.
    """
    return _reorder(_unblock, _checked("y", y, layout, "physical_shape", implementation), layout)


@eager.cached(y=eager.array)
def zero_pad(
    y: Any, layout: BlockedLayout, *, implementation: Implementation = "auto"
) -> jax.Array:
    """Zeroes each element of `y` that is outside `layout.shape`, and changes no other bit.

    It selects and never multiplies, in its derivatives too, so NaN in the padding goes nowhere. On
    a donated or intermediate buffer the kernel works in place, and visits only padded blocks.

    Args:
        y: An array of any dtype, with the shape `layout.physical_shape`.
        layout: A `BlockedLayout`.
        implementation: "auto", "pallas", "interpret" or "reference".
    """
    y = _checked("y", y, layout, "physical_shape", implementation)
    tails = tails_of(layout)
    return zeroing(y, tails=tails, implementation=implementation)[0] if tails else y


def _checked(name: str, value: Any, layout: Any, which: str, implementation: Any) -> jax.Array:
    check_implementation(implementation)
    if not isinstance(layout, BlockedLayout):
        raise TypeError(f"layout={layout!r} is not a layout; pass BlockedLayout(tag, shape).")
    array, expected = as_array(name, value), getattr(layout, which)
    if array.shape != expected:
        raise ValueError(
            f"{name} has shape {array.shape}, but the {which} of {layout} is {expected}; pass an "
            "array of that shape, or use vmap for a batch of them."
        )
    return array


def _block(x: jax.Array, layout: BlockedLayout) -> jax.Array:
    nesting = nesting_of(layout)
    margins = [(0, padded - n, 0) for padded, n in zip(layout.padded_shape, x.shape, strict=True)]

    def block(x: jax.Array) -> jax.Array:
        x = lax.pad(x, np.zeros((), x.dtype), margins)
        x = x.reshape([layout.physical_shape[axis] for axis in nesting])
        return x.transpose(np.argsort(nesting).tolist())

    moves = {logical: physical for physical, logical in outer_axes_of(layout).items()}
    return call_moving_axes(block, x, layout.physical_shape, moves)


def _unblock(y: jax.Array, layout: BlockedLayout) -> jax.Array:
    def unblock(y: jax.Array) -> jax.Array:
        y = y.transpose(nesting_of(layout)).reshape(layout.padded_shape)
        return lax.slice(y, [0] * y.ndim, layout.shape)

    return call_moving_axes(unblock, y, layout.shape, outer_axes_of(layout))


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def _reorder(move: Callable[..., jax.Array], x: jax.Array, layout: BlockedLayout) -> jax.Array:
    if not is_narrow_float(x.dtype):
        return move(x, layout)
    # Bits have no derivative, so give them the move's.
    exact = jax.custom_jvp(lambda x: from_bits(move(as_bits(x), layout), x.dtype))
    exact.defjvps(lambda tangent, *_: move(tangent, layout))
    return exact(x)
