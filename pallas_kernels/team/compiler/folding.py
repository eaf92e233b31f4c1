"""Elementwise functions of constants, done in NumPy where that gives the GPU's very result."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, np.floating)


def _of_floats(function: str, dtype: np.dtype, a: np.ndarray, *others: np.ndarray) -> Any:
    if function == "convert_element_type":
        fits = _is_float(dtype) or (dtype.kind == "i" and (abs(a) < np.iinfo(dtype).max).all())
        return a if fits else None
    return a / others[0] if function == "div" else None


def _of_integers(function: str, a: np.ndarray, b: Any = None) -> Any:
    if function == "convert_element_type":
        return a
    if function in ("min", "max"):
        return np.minimum(a, b) if function == "min" else np.maximum(a, b)
    if function in ("div", "rem") and (b > 0).all():
        return np.fmod(a, b) if function == "rem" else (a - np.fmod(a, b)) // b
    if function.startswith("shift") and ((b >= 0) & (b < 8 * a.itemsize)).all():
        kind = "i" if function == "shift_right_arithmetic" else "u"
        a, b = a.view(f"{kind}{a.itemsize}"), b.view(f"{kind}{a.itemsize}")
        return a << b if function == "shift_left" else a >> b
    return None


def evaluate(function: str, dtype: np.dtype, *operands: np.ndarray) -> np.ndarray | None:
    """None for what is left to the GPU."""
    if function == "bitcast_convert_type":
        return operands[0].view(dtype)
    with np.errstate(all="ignore"):
        if function in _EXACT:
            result = _EXACT[function](*operands)
        elif _is_float(operands[0].dtype):
            result = _of_floats(function, dtype, *operands)
        else:
            result = _of_integers(function, *operands)
        return None if result is None else result.astype(dtype)


def is_neutral(function: str, numbers: np.ndarray, on_right: bool) -> bool:
    """Whether this operand leaves the other as it is, be that NaN or a negative zero."""
    if function == "mul" or (function == "div" and on_right):
        return bool((numbers == 1).all())
    if function == "and":
        return not np.invert(numbers).any()
    if function in ("add", "or", "xor") or (function == "sub" and on_right):
        signs_suit = (
            not _is_float(numbers.dtype) or (np.signbit(numbers) == (function == "add")).all()
        )
        return bool(signs_suit and (numbers == 0).all())
    return False


def is_absorbing(function: str, numbers: np.ndarray) -> bool:
    """Whether this operand is the result, whatever the other is."""
    if function == "or":
        return not np.invert(numbers).any()
    return function in ("and", "mul") and not _is_float(numbers.dtype) and not numbers.any()
