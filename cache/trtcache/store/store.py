"""One cache directory, with its parts wired together."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from trtcache.errors import TrtcacheError, UnavailableError
from trtcache.precisions import in_table_order
from trtcache.store import durable
from trtcache.store.aliases import StoredAliases
from trtcache.store.blobs import Blobs
from trtcache.store.damage import DamageLog
from trtcache.store.entries import Entries
from trtcache.store.inventory import Inventory
from trtcache.store.jobs import Job, Jobs
from trtcache.store.labels import Labels
from trtcache.store.layout import Kind, Layout, info_name
from trtcache.store.listing import TYPED
from trtcache.store.locks import Locks
from trtcache.store.manifest import EngineManifest
from trtcache.store.models import SavedModels
from trtcache.store.older_types import read_number_types
from trtcache.store.pins import Pins
from trtcache.store.protection import Protection
from trtcache.store.removal import Removal
from trtcache.store.space import Space
from trtcache.store.spool import Spool
from trtcache.store.statistics import StoredStatistics
from trtcache.store.summaries import Summaries
from trtcache.store.tables import Tables
from trtcache.store.usage import Usage
from trtcache.support.checksums import FileDigest

_log = logging.getLogger(__name__)


class Store:
    mirrored: tuple[Kind, ...] = ()  # the kinds whose manifests stay when their files are evicted

    def __init__(self, cache_dir: Path, index_dir: Path | None = None, max_size: int | None = None) -> None:
        self.layout = layout = Layout(cache_dir)
        self.locks = Locks(layout)
        self.spool = Spool(layout.cache_dir)
        self.damage = DamageLog(lambda: self.usage.count("damaged"))
        self.entries = Entries(layout, self.spool, self.damage)
        self.labels = Labels(layout, self.damage)
        self.pins = Pins(layout)
        self.aliases = StoredAliases(layout, self.damage)
        self.jobs = Jobs(layout)
        self.index_path = self._index_path(index_dir)
        self.inventory = Inventory(layout, self.locks, self.entries, self.labels, self.index_path, self.mirrored)
        self.index = self.inventory.index
        self.blobs = Blobs(layout, self.inventory.refresh)
        self.tables = Tables(layout, self.locks, self.inventory.refresh, self.damage)
        self.statistics = StoredStatistics(layout, self.inventory.refresh)
        self.models = SavedModels(layout, self.inventory.refresh)
        self.summaries = Summaries(self.index)
        self.usage = Usage(layout, self.index)
        self.space = Space(self, max_size)
        self._use: int | None = None

    def open(self) -> None:
        self.layout.create()
        with suppress(OSError):  # a disk with no room for the lock's file still serves
            if not self.try_use():
                raise UnavailableError(
                    f"The cache directory {self.layout.cache_dir} is being moved into a bucket. Wait for `trtcache "
                    "move-in` to end, and set TRTCACHE_BUCKET."
                )
        if self.layout.binding.exists():  # what is done here without the bucket would be undone by it
            raise UnavailableError(
                f"The cache directory {self.layout.cache_dir} holds copies from the bucket that {self.layout.binding} "
                "names. Set TRTCACHE_BUCKET to that, or choose another directory with --cache-dir."
            )
        self.index.open()

    def try_use(self, *, alone: bool = False) -> bool:
        """Keeps a move into a bucket apart from all other use, until `close`."""
        if self._use is None:
            self._use = self.locks.try_use_directory(alone=alone)
        return self._use is not None

    def close(self) -> None:
        with suppress(TrtcacheError, OSError):  # counters and times are not worth a failure
            self.usage.flush()
        self.index.close()
        if (use := self._use) is not None:
            self._use = None
            os.close(use)

    def whole_entry(self, key: str) -> EngineManifest | None:
        """An entry whose engine is sound. If the engine is damaged, the entry is set aside."""
        if self.entry_fault(key) is not None:
            with self.locks.changing(key):  # it may have been in the middle of a change
                if fault := self.entry_fault(key):
                    self.set_aside(key, fault)
                    return None
        manifest = self.entries.manifest(key)
        # An entry that is not yet checked may have come just now.
        return manifest if manifest and self.entries.file_fault(manifest) is None else None

    def entry_fault(self, key: str, *, reread: bool = False) -> str | None:
        """What is wrong with the key's entry. None if it is whole, or if there is none."""
        if (manifest := self.entries.manifest(key)) is None:
            return self.entries.manifest_fault(key)
        return self.entries.file_fault(manifest, reread=reread)

    def set_aside(self, key: str, fault: str) -> None:
        """Its pin and labels stay, for the engine that is built in its place. Call while `changing` the key."""
        _log.warning("Entry %s is set aside, and will be built again: %s.", key, fault)
        aside = self.layout.item("damaged", key)
        durable.remove(self.layout, aside)
        with suppress(FileNotFoundError):
            durable.move_in(self.layout.entry(key), aside)
            os.utime(aside)
        self.usage.count("damaged")
        self.inventory.refresh("damaged", key)
        self.inventory.refresh("engines", key)

    def drop_damaged_files(self, key: str) -> EngineManifest | None:
        """Take a damaged log or info file out of the entry, and write the info again if the log has it."""
        with self.locks.changing(key):
            manifest = self.entries.manifest(key)
            for name in self.entries.side_faults(manifest) if manifest else ():
                manifest = manifest and self.entries.drop_file(manifest, name)
            if manifest and info_name(key) in manifest.lost_files:
                manifest = self.entries.add_info(manifest)
            self.inventory.refresh("engines", key)
        return manifest

    def number_types(self, manifest: EngineManifest) -> tuple[str, ...]:
        """The types in the entry's engine that not every GPU has."""
        if (types := self.entries.known_types(manifest)) is None:
            types = read_number_types(manifest, partial(self.entries.open_in_place, manifest))
            if parts := [*filter(None, map(self.entries.manifest, manifest.part_keys))]:
                types = in_table_order(name for part in parts for name in self.number_types(part))
            self.entries.older_types[manifest.spec.key, manifest.created_at] = types
        return types

    def list_older_types(self) -> None:
        """Before a listing by precision, so that entries of an older trtcache are found by their true one."""
        for key in self.index.keys_without(TYPED):
            if manifest := self.entries.manifest(key):
                self.number_types(manifest)
                self.inventory.refresh("engines", key)

    def list_entry(self, manifest: EngineManifest, labels: dict[str, str]) -> None:
        """Merge labels into an entry's and bring the index up to date. Call while `changing` the key."""
        self.labels.merge(manifest.spec.key, labels)
        self.inventory.refresh("engines", manifest.spec.key)

    def remove(self, key: str) -> bool:
        """Remove a key's entry, job, labels and saved model, but not its table. Call while `changing` the key."""
        had_job = self.layout.job(key).exists()
        self.jobs.remove(key)
        had_entry = self.entries.remove(key)
        self.labels.remove(key)
        self.models.remove(key)
        self.inventory.refresh("engines", key)
        return had_job or had_entry

    def protection(self) -> Protection:
        return Protection(self.pins.all(), self.aliases, self.entries.manifest, self.entries.set_aside_manifest)

    def eviction_protection(self) -> Protection | None:
        return self.protection()

    @contextmanager
    def holding_references(self) -> Iterator[None]:
        """Until the block ends, no other process or node pins, cancels, deletes or moves an alias."""
        with self.locks.space():
            yield

    def evict(self, kind: Kind, key: str) -> bool:
        """False if it has been pinned meanwhile. Call while `changing` the key."""
        if kind != "engines":
            durable.remove(self.layout, self.layout.item(kind, key))
            self.inventory.refresh(kind, key)
            if kind == "damaged" and not (self.layout.entry(key).exists() or self.layout.job(key).exists()):
                self.labels.remove(key)  # they were kept for an engine that nobody has built again
        elif self.pins.has(key):
            return False
        else:
            self.remove(key)
        return True

    # The rest is for a store with a bucket behind it. A directory on its own has everything already.

    def fetch_inputs(self, job: Job) -> None:
        """Before a worker runs, which cannot reach the bucket: all that it needs or could reuse."""

    def share_results(self, job: Job) -> None:
        """While a worker runs, and however it has ended: its table, statistics, analysis and saved model."""

    def send_ahead(self, key: str, folder: Path, files: Mapping[str, FileDigest]) -> None:
        """The slow part of publishing an entry, to be done before a lock is taken."""

    def fetch_entry(self, key: str) -> None:
        """Have all the files of an entry in its folder. Call with no lock held."""

    def look_again(self, key: str) -> None:
        """Learn now what other nodes have done to a key's entry, labels, pin and saved model."""

    def catch_up(self) -> None:
        """Learn now what other nodes have done to any key."""

    def chores(self) -> dict[Callable[[], object], float]:
        """What a lasting process does from time to time, and the seconds between."""
        return {}

    def collect(self, unused_for: float | None, dry_run: bool) -> list[Removal]:
        """The bucket's share of `trtcache prune`."""
        return []

    def check_bucket(self, dry_run: bool) -> Iterable[tuple[str, str, str | None]]:
        """The bucket's share of `trtcache verify`: the kind, key and fault of each item."""
        return ()

    def signed_url(self, key: str, name: str, digest: FileDigest) -> str | None:
        """Where a file of an entry can be fetched without this node, for a short time."""
        return None

    def _index_path(self, index_dir: Path | None) -> Path:
        if index_dir is None:
            return self.layout.root / "index.sqlite"
        # Several cache directories may share one folder for their indexes.
        name = hashlib.sha256(os.fsencode(self.layout.root.resolve())).hexdigest()[:16]
        return index_dir / f"index-{name}.sqlite"
