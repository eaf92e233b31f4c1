"""Turns problems and tilings into short JSON values and back, by their type annotations.

A record is the list of its fields, less any last ones that have their defaults. So stored values
stay readable when a record gains a last field with a default.
"""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


@functools.cache
def _fields(record: type) -> list[inspect.Parameter]:
    return list(inspect.signature(record).parameters.values())


def _options(kind: Any) -> list[Any]:
    """The types in a union, but for None."""
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return [k for k in typing.get_args(kind) if k is not type(None)] if is_union else [kind]


def _element_types(kind: Any, count: int) -> Sequence[Any]:
    kinds = typing.get_args(kind)
    return kinds[:1] * count if kinds[-1] is ... else kinds


def encode(value: Any, kind: Any, known: Sequence[Any] = ()) -> Any:
    """A record that is among the `known` ones is stored as its place there."""
    if value is None:
        return None
    kind, *others = _options(kind)
    if others:
        return [type(value).__name__, *encode(value, type(value), known)]
    if _is_record(kind):
        if value in known:
            return known.index(value)
        fields = list(_fields(kind))
        while fields and fields[-1].default is not inspect.Parameter.empty:
            if getattr(value, fields[-1].name) != fields[-1].default:
                break
            fields.pop()
        return [encode(getattr(value, field.name), field.annotation, known) for field in fields]
    if typing.get_origin(kind) is tuple:
        pairs = zip(value, _element_types(kind, len(value)), strict=True)
        return [encode(*pair, known) for pair in pairs]
    if kind is range:
        return [value.start, value.stop]
    if kind is np.dtype:
        return np.dtype(value).name
    return kind(value) if kind in (int, bool) else value


def decode(data: Any, kind: Any, known: Sequence[Any] = ()) -> Any:
    if data is None:
        return None
    kind, *others = options = _options(kind)
    if others:
        name, *data = data
        kind = {option.__name__: option for option in options}[name]
    if _is_record(kind):
        if isinstance(data, int):
            return known[data]
        pairs = zip(data, _fields(kind), strict=False)
        return kind(*(decode(each, field.annotation, known) for each, field in pairs))
    if typing.get_origin(kind) is tuple:
        elements = zip(data, _element_types(kind, len(data)), strict=True)
        return tuple(decode(*pair, known) for pair in elements)
    if kind is range:
        return range(*data)
    return jnp.dtype(data) if kind is np.dtype else data
