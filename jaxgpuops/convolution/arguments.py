"""Checks a layer's geometry. Each error names the argument, its value and the mend."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgpuops._core import compat
from jaxgpuops._core.arguments import as_array
from jaxgpuops.convolution.layer import Precision
from pallas_kernels.convolution.problem import Axis

Padding = str | list[tuple[int, int]]

DISTANCES = range(1, 2**31)  # Strides and dilations, whose products must fit a 64-bit index.


def _integer(value: Any) -> int:
    if isinstance(value, bool | np.bool_):
        raise TypeError
    return operator.index(value)


def as_count(name: str, value: Any) -> int:
    try:
        count = _integer(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} must be an integer, and static under jit.") from None
    if count < 1:
        raise ValueError(f"{name}={value!r} is not positive; use 1 or more.")
    return count


def for_each_axis(name: str, value: Any, rank: int, allowed: range = DISTANCES) -> tuple[int, ...]:
    """An integer for all spatial axes, or a sequence of one for each."""
    try:
        numbers = tuple(map(_integer, value)) if np.iterable(value) else (_integer(value),) * rank
    except TypeError:
        raise TypeError(
            f"{name}={value!r} must be an integer or a sequence of integers, and static under jit."
        ) from None
    if len(numbers) != rank:
        raise ValueError(
            f"{name}={value!r} has {len(numbers)} entries for {rank} spatial axes; give one for "
            "each, or a single integer."
        )
    if any(number not in allowed for number in numbers):
        raise ValueError(
            f"{name}={value!r} is out of range; use {allowed[0]} to {allowed[-1]} on every axis."
        )
    return numbers


def as_padding(value: Any, rank: int, names: Sequence[str]) -> Padding:
    """One of `names`, or a (low, high) pair for each axis."""
    forms = (
        f"{', '.join(map(repr, names))}, an integer, or a list with an integer or a (low, high) "
        f"pair for each spatial axis, such as {[(1, 2)] * rank}"
    )
    if isinstance(value, str):
        if value.upper() not in names:
            raise ValueError(f"padding={value!r} is not supported; use {forms}.")
        return value.upper()
    try:
        entries = list(value) if np.iterable(value) else [_integer(value)] * rank
        pairs = [tuple(map(_integer, e if np.iterable(e) else (e, e))) for e in entries]
    except TypeError:
        raise TypeError(f"padding={value!r} must be {forms}, and static under jit.") from None
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding={value!r} does not suit {rank} spatial axes; use {forms}.")
    return [(low, high) for low, high in pairs]


def as_precision(value: Any) -> Precision:
    """As lax reads it now, since `jax.default_matmul_precision` may change before lowering."""
    try:
        precision = compat.canonicalize_precision(value)
    except (TypeError, ValueError):
        raise ValueError(
            f'precision={value!r} is not supported; use None, "default", "high", "highest", or a '
            "pair of those."
        ) from None
    if precision is None or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return lax.Precision.DEFAULT, lax.Precision.DEFAULT  # As in lax's convolution.
    first, second = precision
    return first, second


def has_fixed_sizes(sizes: Sequence[Any]) -> bool:
    return not any(map(jax.export.is_symbolic_dim, sizes))


def check_fixed_sizes(name: str, data: jax.Array, w: jax.Array) -> None:
    if not has_fixed_sizes((*data.shape[1:], *w.shape)):
        raise ValueError(
            f"{name} has shape {data.shape} and w has {w.shape}; fix their symbolic sizes, and "
            "leave only the batch symbolic."
        )


def as_bias(bias: Any, channels: int) -> dict[str, jax.Array]:
    if bias is None:
        return {}
    bias = as_array("bias", bias)
    if bias.shape != (channels,):
        raise ValueError(
            f"bias has shape {bias.shape}, and the result has {channels} channels; "
            f"give it shape ({channels},)."
        )
    return {"bias": bias}


def extent(count: int, distance: int) -> int:
    """From the first of `count` elements to the last."""
    return max((count - 1) * distance + 1, 0)


def margins(padding: Padding, a: int, size: int, window: int, stride: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        return padding[a]
    if padding == "VALID":
        return 0, 0
    if padding == "CAUSAL":
        return max(window - 1, 0), 0
    total = max((-(-size // stride) - 1) * stride + window - size, 0)
    low = (total + (padding == "SAME_LOWER")) // 2
    return low, total - low


def spatial_axes(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    spreads: Sequence[int] | None = None,
    boundaries: Sequence[str] | None = None,
) -> tuple[Axis, ...]:
    axes = []
    columns = sizes, taps, strides, dilations, spreads or [1] * len(sizes)
    for a, (size, count, stride, dilation, spread) in enumerate(zip(*columns, strict=True)):
        window = extent(count, dilation)
        low, high = margins(padding, a, size, window, stride)
        outputs = max((low + extent(size, spread) + high - window) // stride + 1, 0)
        boundary = boundaries[a] if boundaries else "constant"
        axes.append(Axis(size, count, outputs, stride, dilation, low, spread, boundary))
    return tuple(axes)
