"""This module has an LRU cache that is bounded in bytes."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LruCache(Generic[Value]):
    """An LruCache evicts the least recently used entries first. The latest stays, however large."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._entries: OrderedDict[bytes, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def pop(self, key: bytes) -> Value | None:
        with self._lock:
            value, num_bytes = self._entries.pop(key, (None, 0))
            self._room += num_bytes
            return value

    def put(self, key: bytes, value: Value, num_bytes: int) -> None:
        with self._lock:
            self._room += self._entries.pop(key, (None, 0))[1] - num_bytes
            self._entries[key] = value, num_bytes
            while self._room < 0 and len(self._entries) > 1:
                self._room += self._entries.popitem(last=False)[1][1]
