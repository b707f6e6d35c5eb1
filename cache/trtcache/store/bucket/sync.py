"""Keeping the mirror up to date with what other nodes do.

A node leaves a change note under `changes/` for each key that it changes, and the others poll those notes. A full
comparison with the bucket covers the time in which a node was not polling.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from trtcache.errors import TrtcacheError
from trtcache.store.bucket.bucket import CHANGES, Bucket
from trtcache.store.bucket.mirror import FOLDERS, Mirror
from trtcache.store.directory import Directory
from trtcache.store.disk.layout import keys_in
from trtcache.store.kinds import KINDS
from trtcache.store.names import MANIFEST, is_key
from trtcache.support import durable
from trtcache.support.checksums import ChecksummedModel, DamagedError

POLL_SECONDS = 2

_NOTE_SECONDS = 600  # A note is deleted after this time.
_COMPARE_SECONDS = 900  # The comparison finds changes whose node died before it could leave a note.
_LATE_SECONDS = 300  # An object's time is when its put began, which can be long before it appeared.
_LAST_SECONDS = 5  # An ending process waits this long for a comparison, which is safe to interrupt.
_THREADS = 16

_log = logging.getLogger(__name__)


class _Notes(ChecksummedModel):
    """The change notes that this node has read. All times are by the bucket's clock."""

    seen: tuple[str, ...] = ()
    read_at: float = 0
    unbroken_since: float = 0  # No note has been missed since this time.


class _Comparison(ChecksummedModel):
    checked_at: float = 0  # At this time, everything in the directory was up to date.
    filled_at: float = 0  # At this time, the directory also lacked nothing.


_State = TypeVar("_State", _Notes, _Comparison)


class BucketSync:
    def __init__(self, directory: Directory, bucket: Bucket, mirror: Mirror) -> None:
        self._directory = directory
        self._objects = bucket.objects
        self._mirror = mirror
        self._notes_path = directory.layout.root / "bucket-notes.json"
        self._comparison_path = directory.layout.root / "bucket-comparison.json"
        self._comparing: threading.Thread | None = None
        self._closing = threading.Event()

    def close(self) -> None:
        self._closing.set()
        if self._comparing:
            self._comparing.join(_LAST_SECONDS)

    def catch_up(self, *, fill: bool = True) -> None:
        """Update all that the directory has. With `fill`, also copy the manifests that it does not have yet."""
        self._compare(self._read_notes(), fill=fill)

    def poll(self) -> None:
        """Read the notes. A comparison that is due runs in another thread, because it can take minutes."""
        since = max(self._read_notes(), self._objects.now() - _COMPARE_SECONDS)
        is_running = self._comparing and self._comparing.is_alive()
        if not is_running and _load(_Comparison, self._comparison_path).filled_at < since:
            self._comparing = threading.Thread(
                target=self._compare_in_background, args=(since,), name="compare", daemon=True
            )
            self._comparing.start()

    def remove_old_notes(self) -> None:
        old = [it for it in self._objects.list(CHANGES) if it.modified < self._objects.now() - _NOTE_SECONDS]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._objects.delete, (note.name for note in old)))

    def _read_notes(self) -> float:
        """Apply the new notes, and return the time since which no note has been missed."""
        with self._directory.locks.following("notes"):
            old = _load(_Notes, self._notes_path)
            names = tuple(sorted(note.name.removeprefix(CHANGES) for note in self._objects.list(CHANGES)))
            now = self._objects.now()
            self._refresh({name[:64]: set(FOLDERS) for name in set(names) - set(old.seen) if is_key(name[:64])})
            since = old.unbroken_since if abs(now - old.read_at) < _NOTE_SECONDS / 2 else now
            if (names, since) != (old.seen, old.unbroken_since) or now - old.read_at > _NOTE_SECONDS / 10:
                self._save(self._notes_path, _Notes(seen=names, read_at=now, unbroken_since=since))
            return since

    def _compare_in_background(self, since: float) -> None:
        try:
            self._compare(since, fill=True)
        except (TrtcacheError, OSError) as error:
            _log.warning("The comparison with the bucket failed, and will be tried again: %s", error)

    def _compare(self, since: float, *, fill: bool) -> None:
        def is_due(last: _Comparison) -> bool:
            return (last.filled_at if fill else last.checked_at) < since

        if not is_due(_load(_Comparison, self._comparison_path)):
            return
        with self._directory.locks.following("comparison"):
            if not is_due(last := _load(_Comparison, self._comparison_path)):
                return
            started = max(self._objects.now(), since)  # The bucket gives its time in whole seconds.
            self._refresh(self._differences(last.checked_at - _LATE_SECONDS, fill=fill))
            if not self._closing.is_set():
                done = _Comparison(checked_at=started, filled_at=started if fill else last.filled_at)
                self._save(self._comparison_path, done)

    def _differences(self, changed_after: float, *, fill: bool) -> dict[str, set[str]]:
        """The keys that may differ from the bucket, each with the folders in which it may differ."""
        layout = self._directory.layout
        ours = {folder: set(layout.keys(folder)) for folder in FOLDERS if folder in KINDS}
        ours |= {"labels": set(layout.labelled_keys()), "pins": set(keys_in(layout.pins))}
        differences: dict[str, set[str]] = defaultdict(set)
        for folder in FOLDERS if fill or any(ours.values()) else ():
            theirs = self._times(folder)
            keys = {key for key in ours[folder] & theirs.keys() if theirs[key] >= changed_after}
            # An item that is not mirrored is fetched when it is needed, and stays valid after the bucket has lost it.
            if folder not in KINDS or KINDS[folder].is_mirrored:
                lacking = theirs.keys() - ours[folder]
                keys |= (ours[folder] - theirs.keys()) | (lacking if fill else lacking & ours["engines"])
            for key in keys:
                differences[key].add(folder)
        return differences

    def _times(self, folder: str) -> dict[str, float]:
        times = {}
        for it in self._objects.list(f"{folder}/"):
            if is_key(key := it.name.removesuffix(f"/{MANIFEST}").removesuffix(".json").rpartition("/")[2]):
                times[key] = it.modified
        return times

    def _refresh(self, folders_by_key: Mapping[str, set[str]]) -> None:
        def refresh(key: str) -> None:
            if not self._closing.is_set():
                self._mirror.refresh(key, folders_by_key[key])

        with ThreadPoolExecutor(_THREADS, thread_name_prefix="mirror") as pool:
            list(pool.map(refresh, folders_by_key))

    def _save(self, path: Path, state: ChecksummedModel) -> None:
        if not self._closing.is_set():
            with suppress(OSError):  # On a full disk, the same work is just done again.
                self._directory.layout.scratch.write_file(path, state.dump())


def _load(form: type[_State], path: Path) -> _State:
    try:
        return form.load(durable.read_if_present(path) or b"")
    except DamagedError:
        return form()
