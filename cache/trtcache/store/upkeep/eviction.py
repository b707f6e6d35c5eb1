"""Choosing the items to evict, by the order and the protections in the table of kinds."""

import heapq
import math
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass

from trtcache.store.directory import Directory
from trtcache.store.kinds import KINDS, Kind, ProtectedBy
from trtcache.store.upkeep.protection import Protection
from trtcache.store.upkeep.retention import DEFAULT_KEEP_REVISIONS, Retention


@dataclass(frozen=True)
class Victim:
    kind: Kind
    key: str
    used: int
    size: int


class Eviction:
    """One round of eviction. Its callers hold the `space` lock, so no job, pin or alias is added meanwhile."""

    def __init__(
        self,
        directory: Directory,
        keep_revisions: int = DEFAULT_KEEP_REVISIONS,
        *,
        finishing: str | None = None,
        sparing: str | None = None,
    ) -> None:
        """`finishing` is a job whose uploads count as freed but are not deleted. `sparing` is an entry to keep."""
        self._directory = directory
        self._protection = None if directory.has_bucket else Protection.of(directory)  # A tier holds only copies.
        self._retention = self._protection and Retention(self._protection, keep_revisions)
        self._sparing = sparing
        self._needed: set[tuple[Kind, str]] = set()
        self._needed_briefly: set[tuple[Kind, str]] = set()
        self._chosen_entries: set[str] = set()
        for job in directory.jobs.active():
            for need in job.needs():
                if need[0] == "blobs" and job.key == finishing:
                    self._needed_briefly.add(need)
                elif need[0] != "statistics":  # A job can compute its statistics again.
                    self._needed.add(need)

    def choose_victims(
        self, excess: int, chosen: Container[tuple[Kind, str]] = (), *, last_resort: bool = False
    ) -> list[Victim]:
        """Choose items until they add up to `excess` bytes, or until none is left. Those in `chosen` are skipped.

        With `last_resort`, retained items follow when all others are chosen.
        """
        victims = []
        for victim in self._in_order(last_resort) if excess > 0 else ():
            if (victim.kind, victim.key) not in chosen:
                victims.append(self.choose(victim))
                if (excess := excess - victim.size) <= 0:
                    break
        return victims

    def least_used(self, kind: Kind, *, before: float = math.inf, retained: bool = False) -> Iterator[Victim]:
        """The items of one kind that may be evicted, the least recently used first: the retained ones, or the
        others.
        """
        if ProtectedBy.ENTRIES in KINDS[kind].protected_by:
            self._directory.index.check_users_of_tables()
            self._directory.inventory.reconcile()  # An entry that the index does not know yet may refer to the item.
        for used, key in self._by_last_use(kind):
            if used >= before:
                return
            if self._may_go(kind, key) and retained == bool(self._retention and self._retention.retains(kind, key)):
                yield Victim(kind, key, used, self._directory.inventory.size(kind, key))

    def choose(self, victim: Victim) -> Victim:
        """Count an item as gone, so that a table that only chosen entries refer to can be chosen too."""
        if victim.kind == "engines":
            self._chosen_entries.add(victim.key)
        return victim

    def remove(self, victim: Victim) -> bool:
        """Evict an item. Returns False if it has come to be needed since it was chosen."""
        directory, kind, key = self._directory, victim.kind, victim.key
        if (kind, key) in self._needed_briefly:
            return True
        with directory.locks.changing(key):
            if self._is_needed_now(kind, key):
                return False
            if directory.has_bucket and KINDS[kind].is_mirrored:
                directory.evict_files(kind, key)
            elif kind == "engines":
                directory.remove_entry(key)
            else:
                directory.remove_item(kind, key)
            is_built_again = directory.layout.entry(key).exists() or directory.layout.job(key).exists()
            if kind == "damaged" and not (is_built_again or directory.has_bucket):
                directory.labels.remove(key)  # The labels were kept for the engine that would replace this one.
        if kind == "engines":
            directory.usage.count("evictions")
        return True

    def _in_order(self, last_resort: bool) -> Iterator[Victim]:
        now = time.time_ns()
        turns = [(rules.eviction_rank, kind, False) for kind, rules in KINDS.items()]
        turns += [(rules.held_rank, kind, True) for kind, rules in KINDS.items() if rules.held_rank]
        tables: set[Victim] = set()
        for _, kind, is_held in sorted(turns):
            for victim in self.least_used(kind):
                # The last use of a held item lies in the future.
                if KINDS[kind].held_rank is None or (victim.used > now) == is_held:
                    tables |= {victim} if ProtectedBy.ENTRIES in KINDS[kind].protected_by else set()
                    yield victim
        if last_resort:
            for _, kind in sorted((rules.retained_rank, kind) for kind, rules in KINDS.items() if rules.retained_rank):
                yield from self.least_used(kind, retained=True)
            for kind in (kind for kind, rules in KINDS.items() if ProtectedBy.ENTRIES in rules.protected_by):
                yield from (victim for victim in self.least_used(kind) if victim not in tables)

    def _may_go(self, kind: Kind, key: str) -> bool:
        protected_by = KINDS[kind].protected_by
        if (kind, key) in self._needed or (self._protection and self._protection.keeps(kind, key)):
            return False
        if ProtectedBy.REFERENCES in protected_by and key == self._sparing:
            return False
        return (
            ProtectedBy.ENTRIES not in protected_by or self._directory.index.users_of_table(key) <= self._chosen_entries
        )

    def _is_needed_now(self, kind: Kind, key: str) -> bool:
        directory = self._directory
        if kind == "engines":
            job = directory.jobs.get(key)
            return bool(job and job.is_active) or (not directory.has_bucket and directory.pins.has(key))
        return ProtectedBy.ENTRIES in KINDS[kind].protected_by and bool(directory.index.users_of_table(key))

    def _by_last_use(self, kind: Kind) -> Iterator[tuple[int, str]]:
        """A hit does not write to the index, so each item's real last use is read from its file and sorted in."""
        directory = self._directory
        waiting: list[tuple[int, str]] = []
        stale = []
        try:
            # A mirrored item of size 0 has only its manifest left.
            smallest = int(directory.has_bucket and KINDS[kind].is_mirrored)
            for indexed, key in directory.index.least_used(kind, smallest):
                while waiting and waiting[0][0] <= indexed:
                    yield heapq.heappop(waiting)
                used = None
                with suppress(FileNotFoundError):
                    used = directory.layout.item(kind, key).stat().st_mtime_ns
                    heapq.heappush(waiting, (used, key))
                if used != indexed:
                    stale.append(key)
            yield from sorted(waiting)
        finally:
            for key in stale:
                directory.inventory.refresh(kind, key)
