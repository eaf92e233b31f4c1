"""Cache keys that are equal only for values that no trace could tell apart.

Equality won't do: 1, 1.0 and True are equal, as are 0.0 and -0.0, and a function stays equal to
itself while the variables that it reads change.
"""

import dis
import enum
import functools
import itertools
import struct
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxgpuops._core import compat
from jaxgpuops._core.eager.cache import Cache

MOST_BYTES = 2**15  # Past these, reading a value costs about as much as checking it again.
MOST_ITEMS = 256

_SELF_EVIDENT = frozenset((int, str, type(None)))  # Equal to nothing of another type here.

# Besides JAX's and `math`'s, the functions whose results depend only on their arguments.
_PURE_NAMES = {
    "builtins": {"abs", "all", "any", "divmod", "isinstance", "len", "max", "min", "pow", "sum"},
    "numpy": {"arange", "array", "asarray", "eye", "full", "linspace", "ones", "zeros"},
}
_IMPURE_OPCODES = {"IMPORT_NAME", "LOAD_BUILD_CLASS", "STORE_ATTR", "STORE_GLOBAL"}
_ATTRIBUTE_OPCODES = {"LOAD_ATTR", "LOAD_METHOD"}

# By id: a weak reference to a JAX array, and its contents, which are slow to fetch.
_fetched = Cache[tuple[Callable[[], Any], Hashable]](256)


class Unknowable(Exception):
    """A value could change without its fingerprint changing."""


def fingerprint(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind in _SELF_EVIDENT:
        return value
    return kind, _CONTENTS.get(kind, _of_other)(value)


def register(kind: type, contents: Callable[[Any], Hashable] = lambda value: value) -> None:
    """Admits a class. By default it must be immutable, with an equality that can be trusted."""
    _CONTENTS[kind] = contents


def _of_items(values: Any) -> Hashable:
    if len(values) > MOST_ITEMS:
        raise Unknowable
    if _SELF_EVIDENT.issuperset(map(type, values)):
        return tuple(values)
    return tuple(map(fingerprint, values))


def _of_array(x: Any) -> Hashable:
    if x.nbytes > MOST_BYTES or x.dtype == object:
        raise Unknowable
    return x.dtype, x.shape, x.tobytes()


def _of_jax_array(x: Any) -> Hashable:
    if (known := _fetched.get(id(x))) and known[0]() is x:
        return known[1]
    if x.nbytes > MOST_BYTES or x.committed:  # Such an array also chooses the device.
        raise Unknowable
    contents = x.aval, np.asarray(x).tobytes()
    _fetched.add(id(x), (weakref.ref(x), contents))
    return contents


def _of_other(value: Any) -> Hashable:
    if isinstance(value, np.generic):
        return _of_array(value)
    # A user's named tuple or enum may have methods, which could read anything.
    if type(value).__module__.partition(".")[0] in ("jax", "pallas_kernels"):
        if isinstance(value, tuple):
            return _of_items(value)
        if isinstance(value, enum.Enum):
            return value
    if isinstance(value, np.dtype) or _is_from_a_library(value):
        return value
    raise Unknowable


def _is_from_a_library(value: Any) -> bool:
    """Whether it is a pure function or a type, under its own name, and so wraps nobody else's."""
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    if isinstance(value, types.ModuleType):
        return name.partition(".")[0] == "jax"
    pure = (
        module.partition(".")[0] in ("jax", "math")
        or name in _PURE_NAMES.get(module, ())
        or (module in _PURE_NAMES and isinstance(value, type | np.ufunc))
    )
    return pure and getattr(sys.modules.get(module), name, None) is value


@functools.lru_cache(maxsize=1024)
def _outer_reads(code: types.CodeType) -> tuple[tuple[int | None, str, str | None], ...]:
    """For each outer variable: its cell if it is no global, its name, and the attribute taken."""
    reads = set()
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        is_free = "DEREF" in this.opname and this.argval in code.co_freevars
        if this.opname in _IMPURE_OPCODES or (is_free and this.opname != "LOAD_DEREF"):
            raise Unknowable
        if is_free or this.opname == "LOAD_GLOBAL":
            attribute = following.argval if following.opname in _ATTRIBUTE_OPCODES else None
            reads.add((is_free, this.argval, attribute))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            reads |= {
                (cell is not None, name, attribute)
                for cell, name, attribute in _outer_reads(inner)
                if cell is None or name in code.co_freevars
            }
    return tuple(
        (code.co_freevars.index(name) if is_free else None, name, attribute)
        for is_free, name, attribute in sorted(reads, key=str)
    )


def _of_function(f: Any) -> Hashable:
    """Its code, and everything outside itself that the code can read."""
    if f.__globals__.get("__name__", "").startswith("jax.") or f.__dict__:
        return _of_other(f)
    contents = [f.__code__, f.__name__]
    if f.__defaults__ or f.__kwdefaults__:
        contents.append(fingerprint((f.__defaults__, f.__kwdefaults__)))
    for cell, name, attribute in _outer_reads(f.__code__):
        if cell is not None:
            value = f.__closure__[cell].cell_contents
        else:
            value = f.__globals__[name] if name in f.__globals__ else f.__builtins__[name]
        if attribute and type(value) is types.ModuleType:
            value = getattr(value, attribute)
        elif attribute and type(value) in (list, dict):  # Such as `append`, which must be run.
            raise Unknowable
        contents.append(fingerprint(value))
    return tuple(contents)


_CONTENTS: dict[type, Callable[[Any], Hashable]] = {
    bool: bool,
    float: struct.Struct("d").pack,
    complex: lambda z: struct.pack("dd", z.real, z.imag),
    tuple: _of_items,
    list: _of_items,
    dict: lambda mapping: _of_items(mapping.items()),
    range: lambda r: (r.start, r.stop, r.step),
    np.ndarray: _of_array,
    compat.ConcreteArray: _of_jax_array,
    types.FunctionType: _of_function,
    functools.partial: lambda f: _of_items((f.func, f.args, f.keywords, f.__dict__)),
}
register(jax.sharding.NamedSharding)
register(jax.sharding.PartitionSpec)
