"""Following what other nodes do: by the notes that they leave under `changes/`, and by comparing everything."""

import logging
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from trtcache.errors import TrtcacheError
from trtcache.store import durable
from trtcache.store.bucket.mirror import FOLDERS, Mirror, read_bytes
from trtcache.store.bucket.remote import CHANGES, Remote
from trtcache.store.layout import MANIFEST, is_key, keys_in
from trtcache.store.store import Store
from trtcache.support.checksums import ChecksummedModel, DamagedError

POLL_SECONDS = 2

_NOTE_SECONDS = 600  # how long a note stays
_COMPARE_SECONDS = 900  # for a change whose node died before it could leave a note, and so never acknowledged it
_LATE_SECONDS = 300  # an object has the time at which its put began
_LAST_SECONDS = 5  # for a comparison at the end of the process; it is safe to break off
_THREADS = 16

_log = logging.getLogger(__name__)


class _Notes(ChecksummedModel):
    """All times are by the bucket's clock."""

    seen: tuple[str, ...] = ()
    read_at: float = 0
    unbroken_since: float = 0  # no note has been missed since


class _Comparison(ChecksummedModel):
    checked_at: float = 0  # what the directory had was true then
    filled_at: float = 0  # and it lacked nothing


_State = TypeVar("_State", _Notes, _Comparison)


class BucketSync:
    def __init__(self, store: Store, remote: Remote, mirror: Mirror) -> None:
        self._store = store
        self._objects = remote.objects
        self._mirror = mirror
        self._notes_path = store.layout.root / "bucket-notes.json"
        self._comparison_path = store.layout.root / "bucket-comparison.json"
        self._comparing: threading.Thread | None = None
        self._closing = threading.Event()

    def close(self) -> None:
        self._closing.set()
        if self._comparing:
            self._comparing.join(_LAST_SECONDS)

    def catch_up(self, *, fill: bool) -> None:
        """After this, nothing in the directory is older than the call. With `fill`, it also lists every entry."""
        self._compare(self._read_notes(), fill=fill)

    def poll(self) -> None:
        """A comparison can take minutes, and the notes must not wait for it."""
        since = max(self._read_notes(), self._objects.now() - _COMPARE_SECONDS)
        is_running = self._comparing and self._comparing.is_alive()
        if not is_running and _load(_Comparison, self._comparison_path).filled_at < since:
            self._comparing = threading.Thread(target=self._compare_aside, args=(since,), name="compare", daemon=True)
            self._comparing.start()

    def remove_old_notes(self) -> None:
        old = [it for it in self._objects.list(CHANGES) if it.modified < self._objects.now() - _NOTE_SECONDS]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._objects.delete, (note.name for note in old)))

    def _read_notes(self) -> float:
        """Returns the time since which none has been missed."""
        with self._store.locks.following("notes"):
            old = _load(_Notes, self._notes_path)
            names = tuple(sorted(note.name.removeprefix(CHANGES) for note in self._objects.list(CHANGES)))
            now = self._objects.now()
            self._refresh({name[:64]: set(FOLDERS) for name in set(names) - set(old.seen) if is_key(name[:64])})
            since = old.unbroken_since if abs(now - old.read_at) < _NOTE_SECONDS / 2 else now
            if (names, since) != (old.seen, old.unbroken_since) or now - old.read_at > _NOTE_SECONDS / 10:
                self._save(self._notes_path, _Notes(seen=names, read_at=now, unbroken_since=since))
            return since

    def _compare_aside(self, since: float) -> None:
        try:
            self._compare(since, fill=True)
        except (TrtcacheError, OSError) as error:
            _log.warning("The comparison with the bucket failed, and will be tried again: %s", error)

    def _compare(self, since: float, *, fill: bool) -> None:
        def is_due(last: _Comparison) -> bool:
            return (last.filled_at if fill else last.checked_at) < since

        if not is_due(_load(_Comparison, self._comparison_path)):
            return
        with self._store.locks.following("comparison"):
            if not is_due(last := _load(_Comparison, self._comparison_path)):
                return
            started = max(self._objects.now(), since)  # the bucket tells its time in whole seconds
            self._refresh(self._differences(last.checked_at - _LATE_SECONDS, fill=fill))
            if not self._closing.is_set():
                done = _Comparison(checked_at=started, filled_at=started if fill else last.filled_at)
                self._save(self._comparison_path, done)

    def _differences(self, changed_after: float, *, fill: bool) -> dict[str, set[str]]:
        """The keys that may differ, each with the folders in which."""
        layout = self._store.layout
        ours = {
            "labels": {path.stem for path in layout.root.glob("labels/*/*.json") if is_key(path.stem)},
            "pins": set(keys_in(layout.pins)),
            "models": set(layout.keys("models")),
            "calibration": set(layout.keys("calibration")),
            "engines": set(layout.keys("engines")),
        }
        differences: dict[str, set[str]] = defaultdict(set)
        for folder in FOLDERS if fill or any(ours.values()) else ():
            theirs = self._times(folder)
            keys = {key for key in ours[folder] & theirs.keys() if theirs[key] >= changed_after}
            if folder != "calibration":  # tables are fetched when they are needed, and serve as long as they are here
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
            with suppress(OSError):  # on a full disk the work is done again
                durable.write_file(self._store.layout, path, state.dump())


def _load(form: type[_State], path: Path) -> _State:
    try:
        return form.load(read_bytes(path) or b"")
    except DamagedError:
        return form()
