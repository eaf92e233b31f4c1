"""A bounded cache that threads may share."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from jaxgpuops._core import compat

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """Drops its oldest entry when full, and all of them on `jax.clear_caches()`."""

    def __init__(self, capacity: int):
        self._entries: dict[Hashable, Value] = {}
        self._capacity, self._lock = capacity, threading.Lock()
        self.get = self._entries.get
        compat.register_cache(self, "jaxgpuops")

    def add(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            if len(self._entries) >= self._capacity:
                del self._entries[next(iter(self._entries))]
            self._entries[key] = value
        return value

    def cache_clear(self) -> None:
        with self._lock:
            self._entries.clear()
