"""When each item in the bucket was last used. S3 cannot touch an object, so an empty one under `uses/` tells it."""

import time
from concurrent.futures import ThreadPoolExecutor

from trtcache.store.bucket.guards import Leases
from trtcache.store.bucket.objects import Objects, sharded

GRACE_SECONDS = 3600  # `prune` takes nothing that was written or used more lately

_RENEW_SECONDS = GRACE_SECONDS / 6
_FLUSH_SECONDS = 3
_BATCH = 100
_THREADS = 8
_MAX_REMEMBERED = 100_000

_Item = tuple[str, str]  # kind and key


def use_name(kind: str, key: str) -> str:
    return sharded(f"uses/{kind}", key)


class Uses:
    def __init__(self, objects: Objects, guards: Leases) -> None:
        self._objects = objects
        self._guards = guards
        self._marked = _Recent()
        self._claimed = _Recent()
        self._noted: set[_Item] = set()

    def note(self, kind: str, key: str) -> None:
        """Costs no request; `flush` writes it."""
        if (kind, key) not in self._marked:
            self._noted.add((kind, key))

    def flush(self) -> None:
        """Only for a short time and without waiting for guards, as the same thread must soon read the notes again."""
        deadline = time.monotonic() + _FLUSH_SECONDS

        def mark_in_time(item: _Item) -> None:
            if time.monotonic() < deadline:  # A throttled put takes seconds.
                self._mark(item)
                self._noted.discard(item)

        with ThreadPoolExecutor(_THREADS) as pool:
            while (batch := list(self._noted)[:_BATCH]) and time.monotonic() < deadline:
                list(pool.map(mark_in_time, batch))

    def claim(self, kind: str, key: str) -> None:
        """If the item is found in the bucket after this, it stays for most of the grace period at least.

        `prune` looks at the mark while it holds the key's guard. So it has either seen the mark, or finished by now.
        """
        if (item := (kind, key)) not in self._claimed:
            self._mark(item)
            self._guards.wait_for(key)
            self._claimed.add(item)

    def _mark(self, item: _Item) -> None:
        if item not in self._marked:
            self._objects.put(use_name(*item), b"")
            self._marked.add(item)


class _Recent:
    """A set that forgets each item when its mark is due again."""

    def __init__(self) -> None:
        self._times: dict[_Item, float] = {}

    def add(self, item: _Item) -> None:
        if len(self._times) >= _MAX_REMEMBERED:
            self._times.clear()
        self._times[item] = time.time()

    def __contains__(self, item: _Item) -> bool:
        return 0 <= time.time() - self._times.get(item, 0) < _RENEW_SECONDS
