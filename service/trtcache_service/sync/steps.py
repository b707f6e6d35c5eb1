"""What `trtcache sync` does for each engine: build it, check it, fetch it or unpin it."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from trtcache.client.files import OnProgress, file_sha256
from trtcache.client.submission import Submission
from trtcache.errors import ForbiddenError, NotFoundError, TrtcacheError, UnauthorizedError, UnavailableError, listed
from trtcache.record import Failure, Record
from trtcache.request import OPTIONAL_PARTS
from trtcache_service.sources import submission_of
from trtcache_service.sync.lock import LockedEngine, LockedEngines, engine_path
from trtcache_service.sync.matrix import MatrixEntry

if TYPE_CHECKING:
    from trtcache_service.local_cache import Cache

_MAX_PENDING = 32  # This keeps a server's workers busy, and still leaves room in its queue for others.


class Outcome(BaseModel):
    """What happened to one engine."""

    name: str
    state: Literal["built", "cached", "fetched", "present", "current", "absent", "stale", "dropped", "failed"]
    key: str | None = None
    sha256: str | None = None
    path: str | None = None
    detail: str | None = None
    warnings: list[str] = []
    error: Failure | None = None


class SyncSteps:
    """Each method reports an `Outcome` for every engine. One engine's failure does not stop the others."""

    def __init__(self, cache: "Cache", report: Callable[[Outcome], None], progress: OnProgress) -> None:
        self._cache = cache
        self._report = report
        self._progress = progress

    def build(self, entries: Sequence[MatrixEntry]) -> LockedEngines:
        """Build and pin the engines, and return those that succeeded. Several builds are queued at a time."""
        lock: LockedEngines = {}
        pending: deque[tuple[str, Record]] = deque()

        def finish(name: str, first: Record) -> None:
            with self._reporting_failure(name):
                record = self._cache.wait(first.key, progress=self._progress) if first.is_active else first
                record.raise_if_failed()
                self._cache.pin(record.key)
                lock[name] = locked = LockedEngine.of(record)
                warnings = list(dict.fromkeys(record.warnings + first.warnings))
                state: Any = "cached" if first.cached else "built"
                self._report(Outcome(name=name, state=state, key=locked.key, sha256=locked.sha256, warnings=warnings))

        for name, submission in self._submissions(entries):
            with self._reporting_failure(name):
                pending.append((name, self._cache.build(submission, wait=False, progress=self._progress)))
            while pending and (len(pending) >= _MAX_PENDING or not pending[0][1].is_active):
                finish(*pending.popleft())
        while pending:
            finish(*pending.popleft())
        return lock

    def check(self, entries: Sequence[MatrixEntry], lock: LockedEngines, *, must_be_there: bool) -> None:
        """Compare the lock file with the matrix. With `must_be_there`, an engine that the cache lacks is stale."""
        for name, submission in self._submissions(entries):
            with self._reporting_failure(name):
                record = self._cache.why(submission, progress=self._progress)
                state: Any = "stale"
                if (locked := lock.get(name)) is None:
                    detail = "The lock file lacks it."
                elif record.key != locked.key:
                    detail = f"It differs from the locked engine in {self._changes(locked, record)}."
                elif record.engine is None:
                    state = "stale" if must_be_there else "absent"
                    detail = "Its key is right, but the cache does not have the engine."
                elif (record.engine.sha256, record.engine.size) != (locked.sha256, locked.size):
                    detail = "Its key is right, but the cache has other bytes for it, from another build."
                else:
                    state, detail = "current", None
                sha256 = record.engine.sha256 if record.engine else None
                self._report(Outcome(name=name, state=state, key=record.key, sha256=sha256, detail=detail))
        for name in sorted(lock.keys() - {entry.name for entry in entries}):
            self._report(Outcome(name=name, state="stale", key=lock[name].key, detail="The matrix no longer has it."))

    def fetch(self, lock: LockedEngines, folder: Path) -> None:
        """Write the locked engines into a folder. A file that already has the right SHA-256 is left alone."""
        for name, locked in sorted(lock.items()):
            with self._reporting_failure(name):
                path = engine_path(folder, name)
                is_present = (
                    path.is_file() and path.stat().st_size == locked.size and file_sha256(path) == locked.sha256
                )
                if not is_present:
                    self._cache.fetch(locked.key, path, sha256=locked.sha256, progress=self._progress)
                else:
                    self._cache.check_signature(locked.key, locked.sha256)
                state: Any = "present" if is_present else "fetched"
                self._report(Outcome(name=name, state=state, key=locked.key, sha256=locked.sha256, path=str(path)))

    def release(self, old: LockedEngines, new: LockedEngines, *, unpin: bool) -> None:
        """Report the engines that have left the lock file.

        They stay pinned unless `unpin` is set, because the lock file of another branch may still need them.
        """
        seen = {locked.key for locked in new.values()}
        for name, locked in sorted(old.items()):
            if locked.key in seen:
                continue
            seen.add(locked.key)
            with self._reporting_failure(name):
                detail = "It is not pinned."
                if (record := self._record(locked.key)) and record.pinned:
                    detail = f"It stays pinned. To let it be evicted: trtcache unpin {locked.key}"
                    if unpin:
                        self._cache.unpin(locked.key)
                        detail = "It is unpinned."
                self._report(Outcome(name=name, state="dropped", key=locked.key, sha256=locked.sha256, detail=detail))

    def _submissions(self, entries: Sequence[MatrixEntry]) -> Iterator[tuple[str, Submission]]:
        """Yield each engine's name and submission. A model's files are hashed once for all of its engines."""
        for model, group in groupby(entries, lambda entry: entry.name.partition("/")[0]):
            own = list(group)
            files = {part: path for entry in own for part, path in entry.files.items()}
            with self._reporting_failure(model), submission_of(own[0].model, own[0].options, **files) as whole:
                for entry in own:
                    submission = copy.copy(whole)
                    unused = {part: None for part in OPTIONAL_PARTS if part not in entry.files}
                    submission.request = whole.request.model_copy(update={"options": entry.options, **unused})
                    yield entry.name, submission

    def _changes(self, locked: LockedEngine, record: Record) -> str:
        was: dict[str, Any] = {"graph_hash": locked.graph_hash, "target": locked.target.model_dump()}
        now = {part: record.key_parts[part] for part in was}
        if old := self._record(locked.key):
            was, now = old.key_parts, record.key_parts
        names = ("the model" if name == "graph_hash" else name for name in _differing(was, now))
        return listed(name.removeprefix("options.") for name in names) or "its options, data or plugins"

    def _record(self, key: str) -> Record | None:
        try:
            return self._cache.record(key)
        except NotFoundError:
            return None

    @contextmanager
    def _reporting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except (UnavailableError, UnauthorizedError, ForbiddenError):  # Every other engine would fail alike.
            raise
        except TrtcacheError as error:
            self._report(Outcome(name=name, state="failed", error=Failure.of(error)))


def _differing(was: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for name in sorted(was.keys() | now.keys()):
        before, after = was.get(name), now.get(name)
        if before != after and all(isinstance(it, dict | None) for it in (before, after)):
            yield from (f"{name}.{inner}" for inner in _differing(before or {}, after or {}))
        elif before != after:
            yield name
