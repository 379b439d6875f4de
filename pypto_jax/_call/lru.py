"""A cache that forgets what was used least recently, for values that are slow to make."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Values are made outside the lock, since that may run the user's code."""

    def __init__(self, size: int, on_eviction: Callable[[], None] = lambda: None) -> None:
        self._entries: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._size, self._on_eviction, self._lock = size, on_eviction, threading.Lock()
        self.clear = self._entries.clear

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        entry = self._entries.get(key)
        if entry is None:
            entry = make()
        with self._lock:
            entry = self._entries.setdefault(key, entry)
            self._entries.move_to_end(key)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
                self._on_eviction()
        return entry
