"""Alias revisions in a bucket, and how a node knows the newest one without asking for every request.

Each move is added to one small object, the change log. A node trusts what it knows for TRUST_SECONDS after it began
to read that log, and a move is acknowledged only TRUST_SECONDS after it was logged. So once a move is acknowledged,
every node answers with it.
"""

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from trtcache.errors import TrtcacheError
from trtcache.store.bucket.objects import Objects
from trtcache.store.disk.aliases import (
    ALIAS_BACKUP,
    ALIAS_FILE,
    ALIAS_FILES,
    ATTESTATION_FILE,
    StoredRevision,
    alias_folder,
    alias_in,
)
from trtcache.store.disk.memory_cache import MemoryCache
from trtcache.support.checksums import ChecksummedModel, DamagedError
from trtcache.support.file_state import Watch

TRUST_SECONDS = 0.25
# A full listing finds the moves that were not logged: those of a node that died, or of a trtcache before 0.2.
LISTING_SECONDS = 30
_CHANGE_LOG = "alias-changes.json"
_LOGGED_MOVES = 100


class _ChangeLog(ChecksummedModel):
    id: str = ""  # It changes if the log is lost and started again.
    count: int = 0
    recent: list[tuple[str, int]] = []  # These are the names and revision numbers of the last moves.


class BucketRevisions:
    def __init__(self, objects: Objects, memory: MemoryCache) -> None:
        self._objects = objects
        self._memory = memory
        self._mutex = threading.Lock()  # It guards the members below, and is never held during a request.
        self._log = _ChangeLog()
        self._newest: dict[str, int] = {}  # This is replaced on every change, as callers compare its identity.
        self._is_complete = False
        self._resets = 0
        self._listed_at = time.monotonic()
        self._trusted_until = 0.0
        self._reading_log = threading.Lock()

    def trusted_newest(self, name: str) -> int | None:
        """The newest number if it is known without a request. The log is read again before the trust runs out."""
        left = self._trusted_until - time.monotonic()
        if 0 < left < TRUST_SECONDS * 0.4 and self._reading_log.acquire(blocking=False):
            threading.Thread(target=self._renew_trust, name="alias-log", daemon=True).start()
        return self._newest.get(name) if left > 0 else None

    def newest(self, name: str, *, exact: bool) -> int:
        self._follow_log()
        if not exact and (known := self._newest.get(name)):
            return known
        resets, listed = self._resets, next(iter(self.numbers(name)), 0)
        self._learn({name: listed} if listed else {}, resets)
        return max(listed, self._newest.get(name, 0))

    def all_newest(self, *, exact: bool) -> Mapping[str, int]:
        self._follow_log()
        with self._mutex:
            before, resets = self._newest, self._resets
            if self._is_complete and not exact:
                return before
        started = time.monotonic()
        listed = {name: max(numbers) for name, numbers in self._list("aliases/").items()}
        with self._mutex:
            if resets != self._resets:
                return listed
            moved = {name: it for name, it in self._newest.items() if it != before.get(name) or name in listed}
            merged = listed | {name: max(number, listed.get(name, 0)) for name, number in moved.items()}
            self._newest = self._newest if merged == self._newest else merged
            self._is_complete, self._listed_at = True, started
            return self._newest

    def numbers(self, name: str) -> list[int]:
        return sorted(self._list(f"aliases/{alias_folder(name)}/").get(name, ()), reverse=True)

    def load(self, name: str, number: int, file: str) -> StoredRevision:
        """A revision never changes, so each is fetched only once."""
        stored: StoredRevision | None = self._memory.recall(path := _path(name, number, file))
        if stored is None:
            stored = StoredRevision.load(data := self._objects.get(path) or b"")
            self._memory.remember(path, stored, Watch(), len(data) * 6)
        return stored

    def is_loaded(self, name: str, number: int) -> bool:
        return self._memory.recall(_path(name, number, ALIAS_FILE)) is not None

    def read_bytes(self, name: str, number: int, file: str) -> bytes | None:
        return self._objects.get(_path(name, number, file))

    def write_bytes(self, name: str, number: int, file: str, data: bytes) -> None:
        self._objects.put(_path(name, number, file), data)

    def written_at(self, name: str, number: int) -> datetime:
        times = [it.modified for it in self._objects.list(_path(name, number, ""))]
        return datetime.fromtimestamp(max(times, default=self._objects.now()), UTC)

    def add(self, name: str, number: int, data: bytes, attestation: bytes | None = None) -> bool:
        """The attestation goes first, so that no node finds a signed revision without it.

        The caller holds the lease on references, so no other node takes the number between the two writes.
        """
        if attestation and self._objects.head(_path(name, number, ALIAS_FILE)) is None:
            self.write_bytes(name, number, ATTESTATION_FILE, attestation)
        if is_first := self._objects.put_if(_path(name, number, ALIAS_FILE), data, None):
            self.write_bytes(name, number, ALIAS_BACKUP, data)
        return is_first

    def log_move(self, name: str, number: int) -> None:
        """Add a move to the change log. The caller holds the lease on references, so no two writes cross."""
        log = self._read_log()
        recent = [*log.recent, (name, number)][-_LOGGED_MOVES:]
        self._objects.put(
            _CHANGE_LOG, _ChangeLog(id=log.id or secrets.token_hex(8), count=log.count + 1, recent=recent).dump()
        )

    def wait_until_seen(self) -> None:
        """Wait until no node trusts what it knew before the last `log_move`."""
        time.sleep(TRUST_SECONDS)

    def _follow_log(self) -> None:
        asked_at = time.monotonic()
        if asked_at >= self._trusted_until:
            with self._reading_log:
                if asked_at >= self._trusted_until:  # Threads that have waited for the lock share one read.
                    self._apply_log()

    def _renew_trust(self) -> None:
        try:
            with suppress(TrtcacheError):  # The trust then runs out, and the next request reports the error.
                self._apply_log()
        finally:
            self._reading_log.release()

    def _apply_log(self) -> None:
        started = time.monotonic()
        log = self._read_log()
        with self._mutex:
            new = log.count - self._log.count
            has_gap = self._log.id not in ("", log.id) or not 0 <= new <= len(log.recent)
            if has_gap or started - self._listed_at > 2 * LISTING_SECONDS:
                self._newest, self._is_complete, self._listed_at = {}, False, started
                self._resets += 1
            self._log = log
        if new and not has_gap:
            self._learn(dict(log.recent[-new:]), self._resets)
        self._trusted_until = started + TRUST_SECONDS

    def _learn(self, numbers: dict[str, int], resets: int) -> None:
        """Record newer revisions, unless moves may have been missed since they were looked up."""
        with self._mutex:
            newer = {name: it for name, it in numbers.items() if it > self._newest.get(name, 0)}
            if newer and resets == self._resets:
                self._newest = self._newest | newer

    def _read_log(self) -> _ChangeLog:
        if (data := self._objects.get(_CHANGE_LOG)) is None:
            return _ChangeLog()
        try:
            return _ChangeLog.load(data)
        except DamagedError:  # A new id at every read makes nodes trust nothing until the next move repairs the log.
            return _ChangeLog(id=secrets.token_hex(8), count=_LOGGED_MOVES + 1)

    def _list(self, prefix: str) -> dict[str, set[int]]:
        numbers: dict[str, set[int]] = defaultdict(set)
        for it in self._objects.list(prefix):
            match it.name.split("/"):
                case [_, folder, number, file] if file in ALIAS_FILES and number.isascii() and number.isdigit():
                    if name := alias_in(folder):
                        numbers[name].add(int(number))
        return numbers


def _path(name: str, number: int, file: str) -> str:
    return f"aliases/{alias_folder(name)}/{number}/{file}"
