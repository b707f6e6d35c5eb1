"""The last use of each item. S3 cannot update an object's time, so an empty use mark under `uses/` records it."""

import time
from concurrent.futures import ThreadPoolExecutor

from trtcache.store.bucket.leases import Leases
from trtcache.store.bucket.objects import Objects, sharded

GRACE_SECONDS = 3600  # `prune` removes nothing that was written or used more recently.

_RENEW_SECONDS = GRACE_SECONDS / 6
_FLUSH_SECONDS = 3
_BATCH = 100
_THREADS = 8
_MAX_REMEMBERED = 100_000

_Item = tuple[str, str]  # These are the kind and the key.


def use_name(kind: str, key: str) -> str:
    return sharded(f"uses/{kind}", key)


class UseMarks:
    def __init__(self, objects: Objects, leases: Leases) -> None:
        self._objects = objects
        self._leases = leases
        self._marked = _Recent()
        self._claimed = _Recent()
        self._noted: set[_Item] = set()

    def note(self, kind: str, key: str) -> None:
        """Remember a use, without a request. `flush` writes its mark."""
        if (kind, key) not in self._marked:
            self._noted.add((kind, key))

    def flush(self) -> None:
        """Write the marks of recent uses. It stops after a few seconds, and the next call writes the rest."""
        deadline = time.monotonic() + _FLUSH_SECONDS

        def mark_in_time(item: _Item) -> None:
            if time.monotonic() < deadline:  # A throttled put takes seconds.
                self._mark(item)
                self._noted.discard(item)

        with ThreadPoolExecutor(_THREADS) as pool:
            while (batch := list(self._noted)[:_BATCH]) and time.monotonic() < deadline:
                list(pool.map(mark_in_time, batch))

    def claim(self, kind: str, key: str) -> None:
        """Mark an item as used now. If it is in the bucket afterwards, it stays for most of the grace period.

        `prune` reads the mark under the key's lease. So it will see the mark, or has finished when this returns.
        """
        if (item := (kind, key)) not in self._claimed:
            self._mark(item)
            self._leases.wait_for(key)
            self._claimed.add(item)

    def _mark(self, item: _Item) -> None:
        if item not in self._marked:
            self._objects.put(use_name(*item), b"")
            self._marked.add(item)


class _Recent:
    """A set that forgets each item when its mark needs renewing."""

    def __init__(self) -> None:
        self._times: dict[_Item, float] = {}

    def add(self, item: _Item) -> None:
        if len(self._times) >= _MAX_REMEMBERED:
            self._times.clear()
        self._times[item] = time.time()

    def __contains__(self, item: _Item) -> bool:
        return 0 <= time.time() - self._times.get(item, 0) < _RENEW_SECONDS
