"""A dict that starts over when it is large, for programs that keep making new shapes or code."""

from collections.abc import Iterable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")
_MAX_ENTRIES = 30_000


class Cache(dict[K, V]):
    def put(self, key: K, value: V) -> V:
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        self[key] = value
        return value

    def put_all(self, items: Iterable[tuple[K, V]]) -> None:
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        self.update(items)
