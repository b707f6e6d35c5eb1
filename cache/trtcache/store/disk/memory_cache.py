"""The in-memory cache of parsed files, and of the answers that are computed from them.

Nothing in it expires by time. Each value is checked against its files whenever it is used, so a change that another
process makes is seen at once. Callers share the values, and must not change them.
"""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from trtcache.support.file_state import SETTLED_NS, Watch, state_of

_Parsed = TypeVar("_Parsed")

# Parsed files have a budget of their own, because they are large and would push out the answers that hits need.
MAX_PARSED_BYTES = 32 << 20
MAX_ANSWER_BYTES = 128 << 20
_PARSED_PER_BYTE = 6  # A parsed model takes about this many times the size of its JSON.
_BYTES_PER_ITEM = 500
_BYTES_PER_PATH = 400


class MemoryCache:
    def __init__(self) -> None:
        self._parsed = _LeastRecentlyUsed(MAX_PARSED_BYTES)
        self._answers = _LeastRecentlyUsed(MAX_ANSWER_BYTES)

    def parse(self, path: Path, parse: Callable[[bytes], _Parsed]) -> _Parsed:
        """Read and parse a file, unless that was done before and the file has not changed since."""
        with path.open("rb", buffering=0) as file:
            state = state_of(status := os.fstat(file.fileno()))
            parsed: _Parsed | None = self._parsed.get((state, parse))
            if parsed is None:
                is_settled = status.st_ctime_ns < time.time_ns() - SETTLED_NS
                parsed = parse(file.read())
                if is_settled:
                    self._parsed.put((state, parse), parsed, status.st_size * _PARSED_PER_BYTE)
            return parsed

    def recall(self, question: Hashable) -> Any:
        """The remembered answer, or None if there is none or one of its files has changed."""
        found = self._answers.get(question)
        return found[0] if found and found[1].holds() else None

    def remember(self, question: Hashable, answer: object, watch: Watch | None, size: int = 0) -> None:
        """Keep an answer for as long as `watch` holds. `size` is the bytes in the question and the answer."""
        if watch is not None:
            self._answers.put(question, (answer, watch), size + len(watch) * _BYTES_PER_PATH)


class _LeastRecentlyUsed:
    def __init__(self, max_bytes: int) -> None:
        self._room = self._max_bytes = max_bytes
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._mutex = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._mutex:
            if (item := self._items.get(key)) is None:
                return None
            self._items.move_to_end(key)
            return item[0]

    def put(self, key: Hashable, value: object, size: int) -> None:
        with self._mutex:
            self._room += self._items.pop(key, (None, 0))[1]
            if (size := size + _BYTES_PER_ITEM) <= self._max_bytes // 8:
                self._items[key] = value, size
                self._room -= size
            while self._room < 0:
                self._room += self._items.popitem(last=False)[1][1]
