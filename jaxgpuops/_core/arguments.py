"""Checks that the public functions share. Each error names the argument, its value and the mend."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgpuops._core import alignment, wide

# The kinds of number that kernels multiply, and the least bits of each.
_KINDS = (np.bool_, 1), (np.integer, 8), (np.floating, 16), (np.complexfloating, 64)


X64_MEND = 'turn on 64-bit types with jax.config.update("jax_enable_x64", True)'


def as_array(name: str, value: Any) -> jax.Array:
    """A JAX array that a kernel can take, in which no integer has wrapped around."""
    if isinstance(value, jax.Array) and not wide.are_narrowed(value.dtype):
        return as_narrowed_array(name, alignment.aligned(value))
    array = as_narrowed_array(name, value)
    if array.dtype.kind in "iu":
        for number in _extremes(value):
            if not jnp.iinfo(array.dtype).min <= number <= jnp.iinfo(array.dtype).max:
                raise _too_wide(name, number, array.dtype)
    return array


def _too_wide(name: str, number: int, dtype: np.dtype) -> ValueError:
    mend = "" if jax.config.jax_enable_x64 else f", or {X64_MEND}"
    return ValueError(
        f"{name} has the value {number}, which doesn't fit in {dtype}; convert it to floats{mend}."
    )


def _extremes(value: Any) -> list[int]:
    """The least and the greatest of its 64-bit integers that the host can read, if it has any."""
    numbers = []
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, int):
            numbers.append(leaf)
        elif isinstance(leaf, jax.Array) and leaf.dtype.itemsize < 8:
            continue  # Reading it would wait for the device, and copy it.
        elif is_readable(leaf) and (x := np.asarray(leaf)).dtype.kind in "iu" and x.itemsize == 8:
            numbers += int(x.min(initial=0)), int(x.max(initial=0))
    return [min(numbers), max(numbers)] if numbers else []


def is_readable(leaf: Any) -> bool:
    """Whether NumPy can read it: it is neither traced nor in another library's GPU memory."""
    if isinstance(leaf, jax.Array):
        return not isinstance(leaf, jax.core.Tracer) and leaf.is_fully_addressable
    return not (hasattr(leaf, "__jax_array__") or hasattr(leaf, "__cuda_array_interface__"))


def _in_native_order(leaf: Any) -> Any:
    is_swapped = isinstance(leaf, np.ndarray) and not leaf.dtype.isnative  # As FITS files are read.
    return leaf.astype(leaf.dtype.newbyteorder()) if is_swapped else leaf


def as_narrowed_array(name: str, value: Any) -> jax.Array:
    """As JAX converts it, where NumPy's 64-bit integers may wrap around."""
    try:
        array = jnp.asarray(jax.tree.map(_in_native_order, value))
    except (TypeError, ValueError, OverflowError) as error:
        if isinstance(error, OverflowError) and (numbers := _extremes(value)):
            raise _too_wide(name, max(numbers, key=abs), as_result_type(int)) from None
        raise TypeError(
            f"{name}={reprlib.repr(value)} is not an array of numbers ({error}); pass a NumPy "
            "array, a JAX array or a nested list."
        ) from None
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(f"{name} has dtype {array.dtype}; pass an array of numbers.")
    return array


def _clamp_wide(count: Any) -> Any:
    """Clamps 64-bit integers on the host, which JAX would wrap around as it narrows them."""
    if not isinstance(count, int | np.ndarray | np.integer):
        return count
    wide = np.asarray(count)
    if wide.dtype.kind not in "iu" or wide.dtype.itemsize < 8:
        return count
    bits, widest = (64, np.int64) if jax.config.jax_enable_x64 else (32, np.int32)
    return np.minimum(np.maximum(wide, 0), wide.dtype.type(2 ** (bits - 1) - 1)).astype(widest)


def as_integer_array(name: str, value: Any) -> jax.Array:
    array = as_array(name, value)
    if array.size and not jnp.issubdtype(array.dtype, np.integer):
        raise TypeError(f"{name} has dtype {array.dtype}; pass integers.")
    return array


def as_counts(name: str, value: Any) -> jax.Array:
    """Integers that the caller will clamp."""
    return as_integer_array(name, jax.tree.map(_clamp_wide, value))


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(
            f"{name}={value!r} is not supported; use one of {', '.join(map(repr, choices))}."
        )


def as_list(values: Any) -> list[Any]:
    """Under jit, iterating over even a concrete JAX array would trace its elements."""
    concrete = isinstance(values, jax.Array) and not isinstance(values, jax.core.Tracer)
    return values.tolist() if concrete else list(values)


def as_axes(name: str, value: Any, ndim: int, of: str = "x") -> tuple[int, ...]:
    """One axis or a sequence of them, as distinct axes counted from zero."""
    try:
        axes = tuple(map(operator.index, as_list(value) if np.iterable(value) else [value]))
    except TypeError:
        raise TypeError(
            f"{name}={value!r} must be an integer or a sequence of integers, and static under jit."
        ) from None
    if not all(-ndim <= axis < ndim for axis in axes):
        mend = f"use axes from {-ndim} to {ndim - 1}" if ndim else f"give {of} an axis"
        raise ValueError(
            f"{name}={value!r} is out of range for {of}, which has {ndim} axes; {mend}."
        )
    axes = tuple(axis % ndim for axis in axes)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}={value!r} repeats an axis; name each one once.")
    return axes


def as_fill(value: Any, dtype: np.dtype, name: str = "fill_value") -> np.ndarray | jax.Array:
    """The value as a scalar of `dtype`: a NumPy one unless it is traced."""
    traced = isinstance(value, jax.core.Tracer)
    fill = value if traced else np.asarray(None if isinstance(value, list | tuple) else value)
    if fill.shape or not (fill.dtype == np.bool_ or jnp.issubdtype(fill.dtype, np.number)):
        raise TypeError(
            f"{name}={reprlib.repr(value)} is not a scalar that an array can hold; "
            "pass one float, or an integer of up to 64 bits."
        )
    holds_fractions = jnp.issubdtype(dtype, np.inexact)
    if fill.dtype.kind == "c" and dtype.kind != "c":
        fits = False
    elif traced:
        fits = holds_fractions or not jnp.issubdtype(fill.dtype, np.inexact)
    else:
        with np.errstate(invalid="ignore", over="ignore"):
            held = fill.astype(dtype)
        # Floats may round, but those with no infinity would turn a large value into NaN.
        fits = np.isnan(held) == np.isnan(fill) if holds_fractions else held.item() == fill.item()
    if not fits:
        raise ValueError(
            f"{name}={value!r} does not fit in {dtype}; use a value that does, or convert the data."
        )
    return fill.astype(dtype)


def _kind(dtype: np.dtype) -> int | None:
    for place, (kind, least_bits) in enumerate(_KINDS):
        if jnp.issubdtype(dtype, kind) and jax.dtypes.itemsize_bits(dtype) >= least_bits:
            return place
    return None


def has_arithmetic(dtype: np.dtype) -> bool:
    return _kind(dtype) is not None


def checked_kind(name: str, dtype: np.dtype) -> int:
    if (kind := _kind(dtype)) is None:
        raise TypeError(
            f"{name} has dtype {dtype}; use bool, an integer of 8 bits or more, a float of 16 bits "
            "or more, or a complex type."
        )
    return kind


def as_result_type(preferred: DTypeLike, name: str = "preferred_element_type") -> np.dtype:
    try:
        return np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(np.dtype(preferred).type)))
    except TypeError:
        raise TypeError(
            f"{name}={reprlib.repr(preferred)} is not a dtype; pass one such as float32."
        ) from None


def product_type(operands: Mapping[str, jax.Array], preferred: DTypeLike | None) -> np.dtype:
    """The result's type for sums of products of these operands."""
    kind = max(checked_kind(name, x.dtype) for name, x in operands.items())
    if preferred is None:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(*operands.values())
    dtype = as_result_type(preferred)
    if checked_kind("preferred_element_type", dtype) < kind:
        types = " and ".join(str(x.dtype) for x in operands.values())
        raise TypeError(
            f"preferred_element_type={dtype} can't hold products of {types}; leave it out, and "
            "convert the result."
        )
    return dtype
