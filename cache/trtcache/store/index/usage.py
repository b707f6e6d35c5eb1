"""Last uses and counters. They are collected in memory and written in batches, so that a hit writes nothing."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from trtcache.store.disk.layout import Layout
from trtcache.store.index.index import Index
from trtcache.store.kinds import Kind
from trtcache.support import durable


class Usage:
    def __init__(self, layout: Layout, index: Index) -> None:
        self._layout = layout
        self._index = index
        self._mutex = threading.Lock()
        self._uses: dict[tuple[Kind, str], int] = {}
        self._amounts: dict[str, float] = defaultdict(float)
        self.on_count: Callable[[str, float], object] | None = None
        self.on_use: Callable[[Kind, str], object] | None = None  # `flush` calls it for each used item.

    def note(self, kind: Kind, key: str) -> None:
        """Record that an item has just been used, which delays its eviction."""
        with self._mutex:
            self._uses[kind, key] = time.time_ns()

    def count(self, name: str, amount: float = 1) -> None:
        with self._mutex:
            self._amounts[name] += amount
        if self.on_count:
            self.on_count(name, amount)

    def count_hit(self, key: str, build_seconds: float) -> None:
        with self._mutex:
            self._uses["engines", key] = time.time_ns()
            self._amounts["hits"] += 1
            self._amounts["seconds_saved"] += build_seconds
        if self.on_count:
            self.on_count("hits", 1)
            self.on_count("seconds_saved", build_seconds)

    def flush(self) -> None:
        """Write the batch. A last use is stored as the item's modification time, which other machines see too."""
        with self._mutex:
            uses, self._uses = self._uses, {}
            amounts, self._amounts = self._amounts, defaultdict(float)
        for (kind, key), when in uses.items():
            if self.on_use:
                self.on_use(kind, key)
            with suppress(OSError):  # Eviction flushes first, and must not fail because a time cannot be set.
                path = self._layout.item(kind, key)
                if path.stat().st_mtime_ns < when:
                    durable.set_time(path, when)
        if amounts:
            self._index.count(amounts)
