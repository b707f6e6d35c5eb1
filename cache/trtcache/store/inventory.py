"""Keeping the index in step with the files, also after a crash or a change from another machine."""

import logging
import os
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from trtcache.errors import TrtcacheError
from trtcache.store.entries import Entries
from trtcache.store.index import Index, Item, Listed
from trtcache.store.labels import Labels
from trtcache.store.layout import KINDS, MANIFEST, Kind, Layout, is_key, keys_in
from trtcache.store.listing import part_tag, position_of, tags_of
from trtcache.store.locks import Locks
from trtcache.store.scratch import size_of

_SETTLED_NS = 2 * 10**9  # a folder changed more lately could change again and keep its time
_FOLDERS = (*KINDS, "labels")
_SHARDS = {f"{folder}/{number:02x}" for folder in _FOLDERS for number in range(256)}

_log = logging.getLogger(__name__)


class Inventory:
    def __init__(
        self,
        layout: Layout,
        locks: Locks,
        entries: Entries,
        labels: Labels,
        index_path: Path,
        mirrored: Container[Kind],
    ) -> None:
        self._mirrored = mirrored
        self._layout = layout
        self._entries = entries
        self._labels = labels
        self.index = Index(index_path, locks, self._scan)

    def refresh(self, kind: Kind, key: str) -> None:
        """After a change to an item. The change stands whether or not the index takes it."""
        try:
            self.index.update(kind, [key], self._read)
        except (TrtcacheError, OSError) as error:
            _log.warning("The index lags behind until it can be written: %s", error)

    def size(self, kind: Kind, key: str) -> int:
        """What evicting an item would free."""
        path = self._layout.item(kind, key)
        return max(size_of(path) - (size_of(path / MANIFEST) if kind in self._mirrored else 0), 0)

    def reconcile(self, *, everything: bool = False) -> None:
        """Look into the shards whose time has changed, which any rename or removal in them does."""
        seen, times = self.index.shard_times(), self._shard_times()
        for path in _SHARDS & (seen.keys() | times.keys()):
            if (changed := times.get(path, 0)) != seen.get(path) or everything:
                self._reconcile_shard(path, since=0 if everything else seen.get(path, 0))
                if changed < time.time_ns() - _SETTLED_NS:
                    self.index.note_shard(path, changed)

    def _reconcile_shard(self, path: str, since: int) -> None:
        folder, shard = path.split("/")
        kind: Kind = "engines" if folder == "labels" else cast(Kind, folder)
        present, stale = set(), set()
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._layout.root / path) as children:
            for child in children:
                if is_key(key := child.name.removesuffix(".json")):
                    present.add(key)
                    with suppress(FileNotFoundError):
                        if child.stat().st_ctime_ns > since:
                            stale.add(key)
        if folder != "labels":
            stale |= present ^ self.index.keys(kind, shard)
        if stale:
            self.index.update(kind, stale, self._read)

    def _shard_times(self) -> dict[str, int]:
        times: dict[str, int] = {}
        for folder in _FOLDERS:
            with suppress(FileNotFoundError), os.scandir(self._layout.root / folder) as children:
                times |= {path: it.stat().st_ctime_ns for it in children if (path := f"{folder}/{it.name}") in _SHARDS}
        return times

    def _scan(self, shard_times: dict[str, int]) -> Iterator[Item]:
        times, settled = self._shard_times(), time.time_ns() - _SETTLED_NS
        shard_times |= {path: changed for path, changed in times.items() if changed < settled}
        for kind in KINDS:
            for path in (path for path in times if path.startswith(kind)):
                yield from filter(None, (self._read(kind, key) for key in keys_in(self._layout.root / path)))

    def _read(self, kind: Kind, key: str) -> Item | None:
        path = self._layout.item(kind, key)
        try:
            used = path.stat().st_mtime_ns
        except FileNotFoundError:
            return None
        listed = None
        if kind == "engines" and (manifest := self._entries.manifest(key)):
            tags = tags_of(manifest.spec, self._labels.get(key), self._entries.known_types(manifest))
            tags.update(map(part_tag, manifest.part_keys))
            listed = Listed(
                created=position_of(manifest.created_at, key)[0],
                tags=tags | ({f"digest:{manifest.engine.sha256}"} if manifest.engine else set()),
                calibration=manifest.calibration.key if manifest.calibration else None,
            )
        return Item(kind, key, self.size(kind, key), used, listed)
