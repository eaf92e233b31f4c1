"""Makes a repeated eager call one lookup and one dispatch, with none of the function's checks.

Each argument has a reader, which returns its part of the cache key. A reader whose argument is to
be traced also appends it to the call's operands. Whatever a reader or the trace can't handle goes
to the plain function, which gives the result or the proper error.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxgpuops._core import alignment, narrowing, wide
from jaxgpuops._core.arguments import as_array, as_counts
from jaxgpuops._core.compat import ConcreteArray, runs_eagerly, trace_context
from jaxgpuops._core.eager import replay
from jaxgpuops._core.eager.cache import Cache
from jaxgpuops._core.eager.fingerprint import MOST_BYTES, MOST_ITEMS, Unknowable, fingerprint

Function = TypeVar("Function", bound=Callable[..., Any])
Reader = Callable[[Any, list[Any]], Hashable]

MOST_PARTS = 4  # A longer sequence of counts is one array, and not one for each axis.
_NUMBERS = frozenset((bool, int, float, complex))

# Each has a program and its constants, or nothing if the call is left to the plain function.
_calls = Cache[tuple[Any, ...]](1024)
_host_values = Cache[jax.Array](256)


def static(value: Any, operands: list[Any]) -> Hashable:
    """The default: the function gets the value itself, so a new one means a new trace."""
    return value if type(value) is str or type(value) is int else fingerprint(value)


def array(value: Any, operands: list[Any]) -> Hashable:
    """For None, or what the function hands straight to `as_array`."""
    kind = type(value)
    if kind is ConcreteArray:
        operands.append(alignment.aligned(value))
        return value.aval
    if value is None:
        return None
    on_host = kind is np.ndarray or isinstance(value, np.generic)
    if on_host and value.dtype.isnative and value.nbytes <= MOST_BYTES and _keeps_values(value):
        operands.append(value.copy())  # The program may read it after the caller has changed it.
        return value.shape, value.dtype
    return array(_converted(as_array, value), operands)


def _keeps_values(x: Any) -> bool:
    """A program would narrow 64-bit integers with no look at them."""
    return x.dtype.kind not in "iu" or not wide.are_narrowed(x.dtype)


def factor(value: Any, operands: list[Any]) -> Hashable:
    """`array`, for a function whose integer sums `narrowing` must check against the values."""
    if type(value) is ConcreteArray:  # As in `array`, which is one call too many for this path.
        operands.append(alignment.aligned(value))
        return value.aval
    if all(x.dtype.kind in "biu" for x in operands) and narrowing.is_narrowed(value):
        raise Unknowable
    return array(value, operands)


def counts(value: Any, operands: list[Any]) -> Hashable:
    """For None, what the function hands to `as_counts`, or a short sequence of those."""
    kind = type(value)
    if kind is ConcreteArray or value is None:
        return array(value, operands)
    if (kind is not tuple and kind is not list) or len(value) > MOST_PARTS:
        return array(_converted(as_counts, value), operands)
    parts: list[Any] = []
    key = kind, *[counts(part, parts) for part in value]
    if len(parts) != len(value):
        raise Unknowable
    operands.append(kind(parts))
    return key


def tree(value: Any, operands: list[Any]) -> Hashable:
    """For an argument of a user's function: JAX arrays in plain containers, or else no arrays."""
    if type(value) is ConcreteArray:
        return array(value, operands)
    if not any(isinstance(x, jax.Array | np.ndarray) for x in jax.tree.leaves(value)):
        return fingerprint(value)
    key = _tree_of_arrays(value)
    operands.append(jax.tree.map(alignment.aligned, value))
    return key


def _tree_of_arrays(value: Any) -> Hashable:
    kind = type(value)
    if kind is ConcreteArray:
        return value.aval
    if kind is dict:
        return kind, *[(fingerprint(name), _tree_of_arrays(x)) for name, x in value.items()]
    if kind is tuple or kind is list:
        return kind, *map(_tree_of_arrays, value)
    raise Unknowable


def _converted(convert: Callable[[str, Any], jax.Array], value: Any) -> jax.Array:
    """Keeps small values from the host, since copying one costs more than a dispatch."""
    if type(value) is np.ndarray:
        keep = value.nbytes <= MOST_BYTES
    elif type(value) is list or type(value) is tuple:
        leaves = jax.tree.leaves(value)
        keep = len(leaves) <= MOST_ITEMS and _NUMBERS.issuperset(map(type, leaves))
    else:
        keep = type(value) in _NUMBERS
    key = (convert, fingerprint(value), trace_context()) if keep else None
    if keep and (kept := _host_values.get(key)) is not None:
        return kept
    # A copy, since an array on a CPU may share the memory of a NumPy one that changes later.
    result = convert("value", value.copy() if keep and type(value) is np.ndarray else value)
    if type(result) is not ConcreteArray:
        raise Unknowable
    return _host_values.add(key, result) if keep else result


def cached(**readers: Reader) -> Callable[[Function], Function]:
    """Decorates a public function, given the readers of its parameters that aren't `static`."""

    def decorate(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        by_name = {name: readers.get(name, static) for name in parameters}
        by_place = [by_name[p.name] for p in parameters.values() if p.kind < p.VAR_POSITIONAL]
        rest = next(
            (by_name[p.name] for p in parameters.values() if p.kind == p.VAR_POSITIONAL), static
        )

        def record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
            given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
            in_order = itertools.chain(by_place, itertools.repeat(rest))
            operands: list[Any] = []
            places: list[Any] = []
            for place, value in given.items():
                read = by_name[place] if place in kwargs else next(in_order)
                read(value, operands)
                places += [place] * (len(operands) - len(places))

            def of_operands(*traced: Any) -> Any:
                values = given | dict(zip(places, traced, strict=True))
                with jax.enable_x64(x64):
                    return function(*[values.pop(i) for i in range(len(args))], **values)

            x64, narrowed = jax.config.jax_enable_x64, jax.tree.map(_as_jit_takes, operands)
            # A function that sums in 64 bits has constants that must reach the device whole.
            with contextlib.suppress(Exception), jax.enable_x64(True):
                return replay.record(function.__name__, of_operands, narrowed) or ()
            return ()

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            recorded = None
            if runs_eagerly():
                operands: list[Any] = []
                try:
                    parts = [function, trace_context(), len(args)]
                    for i, value in enumerate(args):
                        parts.append((by_place[i] if i < len(by_place) else rest)(value, operands))
                    for name, value in kwargs.items():
                        parts += name, by_name[name](value, operands)
                    if (recorded := _calls.get(key := tuple(parts))) is None:
                        recorded = _calls.add(key, record(args, kwargs))
                except Exception:
                    pass
            if recorded:
                program, constants = recorded
                try:
                    return program(*constants, *operands)
                except (RuntimeError, ValueError):
                    if not _forget_if_deleted([*constants, *operands]):
                        raise
            return function(*args, **kwargs)

        return cast(Function, call)

    return decorate


def _as_jit_takes(x: Any) -> Any:
    return (
        x if type(x) is ConcreteArray else np.empty(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))
    )


def _forget_if_deleted(arguments: list[Any]) -> bool:
    """Some programs free memory by deleting all of `jax.live_arrays()`, and so ours too."""
    if not any(type(x) is ConcreteArray and x.is_deleted() for x in jax.tree.leaves(arguments)):
        return False
    _calls.cache_clear()
    _host_values.cache_clear()
    return True
