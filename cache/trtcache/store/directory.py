"""One cache directory: its files and its index, wired together. This class knows nothing of a bucket."""

import hashlib
import logging
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from trtcache.errors import TrtcacheError, UnavailableError
from trtcache.store.disk.aliases import AliasHistory, RevisionFolders
from trtcache.store.disk.damage import DamageLog
from trtcache.store.disk.items import Folders
from trtcache.store.disk.job_files import JobFiles
from trtcache.store.disk.labels import LabelFiles, PinFiles
from trtcache.store.disk.layout import Layout
from trtcache.store.disk.locks import Locks
from trtcache.store.disk.memory_cache import MemoryCache
from trtcache.store.disk.spool import Spool
from trtcache.store.index.index import ListedEntry
from trtcache.store.index.inventory import Inventory
from trtcache.store.index.listing import PARTITIONED, part_tag, position_of, tags_of
from trtcache.store.index.usage import Usage
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.manifests import EngineManifest, Table, TableManifest
from trtcache.store.names import MANIFEST, table_name
from trtcache.support import durable
from trtcache.support.checksums import DamagedError, FileDigest, unreadable_as_damaged

_log = logging.getLogger(__name__)


class Directory:
    def __init__(self, cache_dir: Path, index_dir: Path | None, *, has_bucket: bool = False) -> None:
        """With `has_bucket`, the directory holds copies from a bucket, so eviction loses nothing."""
        self.has_bucket = has_bucket
        self.layout = layout = Layout(cache_dir)
        self.locks = Locks(layout)
        self.memory = memory = MemoryCache()
        self.damage = damage = DamageLog(lambda: self.usage.count("damaged"))
        self.spool = Spool(layout.cache_dir)
        self.folders: dict[Kind, Folders[Any]] = {
            kind: Folders(layout, kind, memory, damage, is_mirror=has_bucket and rules.is_mirrored)
            for kind, rules in KINDS.items()
            if rules.manifest
        }
        self.entries: Folders[EngineManifest] = self.folders["engines"]
        self.tables: Folders[TableManifest] = self.folders["calibration"]
        self.labels = LabelFiles(layout, memory, damage)
        self.pins = PinFiles(layout)
        self.revisions = RevisionFolders(layout, memory)
        self.aliases = AliasHistory(self.revisions, damage)
        self.jobs = JobFiles(layout, memory)
        self.inventory = Inventory(
            layout, self.locks, self._index_path(index_dir), self._describe, has_bucket=has_bucket
        )
        self.index = self.inventory.index
        self.usage: Usage = Usage(layout, self.index)
        # The number types that were read out of older entries, by key and time of publishing.
        self.older_types: dict[tuple[str, datetime], tuple[str, ...]] = {}
        self._use: int | None = None

    def open(self) -> None:
        """Open the directory for use without a bucket."""
        self.layout.create()
        with suppress(OSError):  # A disk with no room for the lock's file can still serve hits.
            if not self.try_use():
                raise UnavailableError(
                    f"The cache directory {self.layout.cache_dir} is being moved into a bucket. Wait for `trtcache "
                    "move-in` to end, and set TRTCACHE_BUCKET."
                )
        if self.layout.binding.exists():  # The next sync with the bucket would undo any change made here.
            raise UnavailableError(
                f"The cache directory {self.layout.cache_dir} holds copies from the bucket that {self.layout.binding} "
                "names. Set TRTCACHE_BUCKET to that, or choose another directory with --cache-dir."
            )
        self.index.open()

    def try_use(self, *, alone: bool = False) -> bool:
        """Register as a user until `close`. A move into a bucket needs the directory `alone`."""
        if self._use is None:
            self._use = self.locks.try_use_directory(alone=alone)
        return self._use is not None

    def close(self) -> None:
        with suppress(TrtcacheError, OSError):  # Lost counters and times are not worth an error.
            self.usage.flush()
        self.index.close()
        if (use := self._use) is not None:
            self._use = None
            os.close(use)

    def known_types(self, manifest: EngineManifest) -> tuple[str, ...] | None:
        """An entry's number types, or None for an older entry whose files have not been searched yet."""
        if manifest.spec.number_types is not None:
            return manifest.spec.number_types
        return self.older_types.get((manifest.key, manifest.created_at))

    def table(self, key: str) -> Table | None:
        """Read and verify a calibration table."""
        try:
            with unreadable_as_damaged():
                manifest = self.memory.parse(self.tables.path(key) / MANIFEST, TableManifest.load)
                text = (self.tables.path(key) / table_name(key)).read_bytes()
            if manifest.key != key or FileDigest.of_bytes(text) != manifest.table:
                raise DamagedError("the table does not match its digest")
        except FileNotFoundError:
            return None
        except DamagedError:
            self.damage.report(f"The calibration table {key}", "The next request with its data makes it again.")
            return None
        self.damage.clear(f"The calibration table {key}")
        return Table(manifest, text)

    def write_item(self, kind: Kind, key: str, stored: bytes) -> None:
        self.layout.scratch.write_file(self.layout.item(kind, key), stored)
        self.inventory.refresh(kind, key)

    def remove_item(self, kind: Kind, key: str) -> None:
        if (path := self.layout.item(kind, key)).exists():
            self.layout.scratch.remove(path)
        self.inventory.refresh(kind, key)

    def remove_entry(self, key: str) -> bool:
        """Remove a key's entry, job, labels and saved model, but not its table. Returns False if it had none."""
        with self.locks.changing(key):
            existed = self.layout.job(key).exists() or self.layout.entry(key).exists()
            self.jobs.remove(key)
            self.layout.scratch.remove(self.layout.entry(key))
            self.spool.discard(key)
            self.labels.remove(key)
            if self.layout.item("models", key).exists():
                self.remove_item("models", key)
            self.inventory.refresh("engines", key)
        return existed

    def evict_files(self, kind: Kind, key: str) -> None:
        """Remove the files of a mirrored item, and keep its manifest. Files that are open stay readable."""
        with self.locks.copying(key), suppress(FileNotFoundError):
            for path in self.layout.item(kind, key).iterdir():
                if path.name != MANIFEST:
                    self.layout.scratch.remove(path)
        self.inventory.refresh(kind, key)

    def set_aside(self, key: str, fault: str) -> None:
        """Move a damaged entry out of the way. Its pin and labels stay for the engine that is built in its place."""
        _log.warning("Entry %s is set aside, and will be built again: %s.", key, fault)
        aside = self.layout.item("damaged", key)
        with self.locks.changing(key):
            self.layout.scratch.remove(aside)
            with suppress(FileNotFoundError):
                durable.move_in(self.layout.entry(key), aside)
                os.utime(aside)
        self.usage.count("damaged")
        self.inventory.refresh("damaged", key)
        self.inventory.refresh("engines", key)

    def log_and_info_faults(self, manifest: EngineManifest) -> dict[str, str]:
        """Hash an entry's log and info file again, and return their faults by name."""
        names = [] if self.has_bucket else [name for name in manifest.files if not manifest.is_essential(name)]
        return {name: fault for name in names if (fault := self.entries.file_fault(manifest, name, reread=True))}

    def drop_file(self, manifest: EngineManifest, name: str) -> EngineManifest:
        """Take a damaged log or info file out of an entry."""
        self.damage.report(f"{name} of {manifest.key}", "It is dropped, and the engine stays.")
        self.entries.rewrite_manifest(manifest := manifest.without_file(name))
        (self.layout.entry(manifest.key) / name).unlink(missing_ok=True)
        return manifest

    def _describe(self, key: str) -> ListedEntry | None:
        if (manifest := self.entries.manifest(key)) is None:
            return None
        tags = tags_of(
            manifest.spec, self.labels.get_if_readable(key), self.known_types(manifest), manifest.source_name
        )
        tags.update(map(part_tag, manifest.part_keys), [PARTITIONED] if manifest.parts else [])
        return ListedEntry(
            created=position_of(manifest.created_at, key)[0],
            tags=tags | ({f"digest:{manifest.engine.sha256}"} if manifest.engine else set()),
            calibration=manifest.calibration.key if manifest.calibration else None,
        )

    def _index_path(self, index_dir: Path | None) -> Path:
        if index_dir is None:
            return self.layout.root / "index.sqlite"
        # Several cache directories may share one folder for their indexes.
        name = hashlib.sha256(os.fsencode(self.layout.root.resolve())).hexdigest()[:16]
        return index_dir / f"index-{name}.sqlite"
