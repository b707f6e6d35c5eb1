"""Which items go first, and which never do."""

import heapq
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

from trtcache.store.layout import Kind

if TYPE_CHECKING:
    from trtcache.store.store import Store


@dataclass(frozen=True)
class Victim:
    kind: Kind
    key: str
    used: int
    size: int


class Eviction:
    """One round of it. Make and use it while holding the `space` lock."""

    def __init__(self, store: "Store", *, finishing: str | None = None, sparing: str | None = None) -> None:
        """The inputs of the job `finishing` count as free, but stay until it has ended."""
        self._store = store
        self._protection = store.eviction_protection()
        self._sparing = sparing
        self._needed: set[tuple[Kind, str]] = set()
        self._needed_briefly: set[tuple[Kind, str]] = set()
        self._chosen_entries: set[str] = set()
        for job in filter(lambda job: job.is_active, store.jobs.all()):
            inputs: set[tuple[Kind, str]] = {("blobs", it.removeprefix("sha256:")) for it in job.request.digests()}
            (self._needed_briefly if job.spec.key == finishing else self._needed).update(inputs)
            self._needed.update([("engines", job.spec.key), ("models", job.spec.key)])
            if job.spec.calibration:
                self._needed.add(("calibration", job.spec.calibration.key))

    def in_order(self) -> Iterator[Victim]:
        """All that may go: the cheapest kind to lose first, and within a kind the least recently used."""
        now = time.time_ns()
        yield from self.least_used("damaged")
        yield from takewhile(lambda blob: blob.used <= now, self.least_used("blobs"))
        yield from self.least_used("models")
        yield from self.least_used("engines")
        yield from (blob for blob in self.least_used("blobs") if blob.used > now)  # held for a request to come
        yield from self.least_used("statistics")
        yield from self.least_used("calibration")

    def least_used(self, kind: Kind) -> Iterator[Victim]:
        if kind == "calibration":
            self._store.index.check_users_of_tables()
            self._store.inventory.reconcile()  # an entry that the index lacks may refer to a table
        for used, key in self._by_true_use(kind):
            if self._may_go(kind, key):
                yield Victim(kind, key, used, self._store.inventory.size(kind, key))

    def choose(self, victim: Victim) -> Victim:
        """From now on, a table that only chosen entries refer to may go too."""
        if victim.kind == "engines":
            self._chosen_entries.add(victim.key)
        return victim

    def remove(self, victim: Victim) -> bool:
        """False if it has come to be needed since it was chosen."""
        store, kind, key = self._store, victim.kind, victim.key
        if (kind, key) in self._needed_briefly:
            return True
        with store.locks.changing(key):
            if kind == "engines":
                if ((job := store.jobs.get(key)) and job.is_active) or not store.evict(kind, key):
                    return False
                store.usage.count("evictions")
            elif kind == "calibration" and store.index.users_of_table(key):
                return False
            else:
                store.evict(kind, key)
        return True

    def _may_go(self, kind: Kind, key: str) -> bool:
        protection = self._protection
        if (kind, key) in self._needed or (kind == "damaged" and protection and key in protection.pinned_wholes):
            return False
        if kind in ("engines", "models") and (key == self._sparing or (protection and protection.reason(key))):
            return False
        return kind != "calibration" or self._store.index.users_of_table(key) <= self._chosen_entries

    def _by_true_use(self, kind: Kind) -> Iterator[tuple[int, str]]:
        """A hit does not write to the index, so an item that was used since waits here for its real turn."""
        waiting: list[tuple[int, str]] = []
        stale = []
        try:
            for indexed, key in self._store.index.least_used(kind, smallest=int(kind in self._store.mirrored)):
                while waiting and waiting[0][0] <= indexed:
                    yield heapq.heappop(waiting)
                used = None
                with suppress(FileNotFoundError):
                    used = self._store.layout.item(kind, key).stat().st_mtime_ns
                    heapq.heappush(waiting, (used, key))
                if used != indexed:
                    stale.append(key)
            yield from sorted(waiting)
        finally:
            for key in stale:
                self._store.inventory.refresh(kind, key)
