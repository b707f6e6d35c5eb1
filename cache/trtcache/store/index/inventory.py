"""Keeping the index in step with the files, also after a crash or after a change by another machine."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from trtcache.errors import TrtcacheError
from trtcache.store.disk.layout import Layout, keys_in, shard_of
from trtcache.store.disk.locks import Locks
from trtcache.store.disk.scratch import size_of
from trtcache.store.index.index import Index, Item, ListedEntry
from trtcache.store.index.listing import PART
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.names import MANIFEST, is_key

_SETTLED_NS = 2 * 10**9  # A folder that has changed more recently could change again and keep its time.
_PREFIXES = [f"{number:02x}" for number in range(256)]
_SHARDS = {*(shard_of(kind, it) for kind in KINDS for it in _PREFIXES), *(f"labels/{it}" for it in _PREFIXES)}
_log = logging.getLogger(__name__)


class Inventory:
    def __init__(
        self,
        layout: Layout,
        locks: Locks,
        index_path: Path,
        describe: Callable[[str], ListedEntry | None],
        *,
        has_bucket: bool,
    ) -> None:
        """`describe` gives the data by which an entry is listed."""
        self._layout = layout
        self._describe = describe
        self._has_bucket = has_bucket
        self.index = Index(index_path, locks, self._scan)

    def refresh(self, kind: Kind, key: str) -> None:
        """Record a change to an item. The change stands even if the index cannot be written."""
        try:
            self._update(kind, [key])
        except (TrtcacheError, OSError) as error:
            _log.warning("The index lags behind until it can be written: %s", error)

    def size(self, kind: Kind, key: str) -> int:
        """The bytes that evicting an item would free. A mirrored manifest is never evicted."""
        path = self._layout.item(kind, key)
        stays = size_of(path / MANIFEST) if self._has_bucket and KINDS[kind].is_mirrored else 0
        return max(size_of(path) - stays, 0)

    def reconcile(self, *, everything: bool = False) -> None:
        """Read the shard folders whose time has changed, as it does on every rename or removal in them."""
        seen, times = self.index.shard_times(), self._shard_times()
        for path in _SHARDS & (seen.keys() | times.keys()):
            if (changed := times.get(path, 0)) != seen.get(path) or everything:
                self._reconcile_shard(path, since=0 if everything else seen.get(path, 0))
                if changed < time.time_ns() - _SETTLED_NS:
                    self.index.note_shard(path, changed)

    def _update(self, kind: Kind, keys: Iterable[str]) -> None:
        tags: set[str] = set()

        def read(kind: Kind, key: str) -> Item | None:
            if (item := self._read(kind, key)) and item.listed:
                tags.update(tag for tag in item.listed.tags if tag.startswith(PART))
            return item

        self.index.update(kind, keys, read)
        # A part's record names the partitioned models that the index has for it. Servers remember that record until
        # the part's manifest changes, so the manifest is touched whenever such a model is listed.
        for part in filter(is_key, (tag.removeprefix(PART) for tag in tags)):
            with suppress(OSError):
                os.utime(self._layout.entry(part) / MANIFEST)

    def _reconcile_shard(self, path: str, since: int) -> None:
        folder, _, prefix = path.partition("/")
        kind = "engines" if folder == "labels" else folder
        present, stale = set(), set()
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._layout.root / path) as children:
            for child in children:
                if is_key(key := child.name.removesuffix(".json")):
                    present.add(key)
                    with suppress(FileNotFoundError):
                        if child.stat().st_ctime_ns > since:
                            stale.add(key)
        if folder != "labels":
            stale |= present ^ self.index.keys(kind, prefix)
        if stale:
            self._update(kind, stale)

    def _shard_times(self) -> dict[str, int]:
        times: dict[str, int] = {}
        for folder in (*KINDS, "labels"):
            with suppress(FileNotFoundError), os.scandir(self._layout.root / folder) as children:
                if folder in _SHARDS:  # A kind that is not sharded is its own shard.
                    times[folder] = (self._layout.root / folder).stat().st_ctime_ns
                times |= {path: it.stat().st_ctime_ns for it in children if (path := f"{folder}/{it.name}") in _SHARDS}
        return times

    def _scan(self, shard_times: dict[str, int]) -> Iterator[Item]:
        times, settled = self._shard_times(), time.time_ns() - _SETTLED_NS
        shard_times |= {path: changed for path, changed in times.items() if changed < settled}
        for path in times:
            if (kind := path.partition("/")[0]) in KINDS:
                yield from filter(None, (self._read(kind, key) for key in keys_in(self._layout.root / path)))

    def _read(self, kind: Kind, key: str) -> Item | None:
        try:
            used = self._layout.item(kind, key).stat().st_mtime_ns
        except FileNotFoundError:
            return None
        return Item(kind, key, self.size(kind, key), used, self._describe(key) if kind == "engines" else None)
