"""Sending items between the directory and the bucket: uploads, tables, saved models, statistics and spooled engines."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from trtcache.errors import UnavailableError
from trtcache.store.bucket import transfers
from trtcache.store.bucket.bucket import Bucket
from trtcache.store.bucket.objects import ObjectInfo, sharded
from trtcache.store.directory import Directory
from trtcache.store.disk.items import without_checksum
from trtcache.store.disk.spool import LIFETIME_SECONDS
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.manifests import Table
from trtcache.store.names import MANIFEST, is_key, table_name
from trtcache.store.upkeep.space import Space
from trtcache.support import durable
from trtcache.support.checksums import DamagedError, FileDigest

_log = logging.getLogger(__name__)


class SharedItems:
    def __init__(self, directory: Directory, space: Space, bucket: Bucket) -> None:
        self._directory = directory
        self._layout = directory.layout
        self._space = space
        self._bucket = bucket
        self._objects = bucket.objects

    def share(self, kind: Kind, key: str) -> bool:
        """Send this node's item to the bucket. Returns False if it is damaged, or the bucket has a different one."""
        if KINDS[kind].manifest:
            return self._share_folder(kind, key)
        if KINDS[kind].checksum == "name":
            return self._share_blob(kind, key)
        stored = durable.read_if_present(self._layout.item(kind, key))
        if stored is None or without_checksum(kind, stored) is None:
            return False
        self._objects.put(sharded(kind, key), stored)  # Any intact copy will do, so this also repairs a damaged one.
        return True

    def fetch_file(self, kind: Kind, key: str) -> bytes | None:
        """Fetch and keep a small single file, and return it as it is stored."""
        if stored := self._objects.get(sharded(kind, key)):
            self._directory.write_item(kind, key, stored)
            self._bucket.uses.note(kind, key)
        return stored

    def blob_size(self, kind: Kind, key: str) -> int | None:
        return found.size if (found := self._objects.head(sharded(kind, key))) else None

    def send_blob(self, kind: Kind, key: str, path: Path) -> None:
        """Upload a file that is named by its SHA-256. Raises DamagedError if it does not match."""
        self._bucket.uses.claim(kind, key)
        transfers.upload(self._objects, sharded(kind, key), path, FileDigest(size=path.stat().st_size, sha256=key))

    def fetch_blob(self, kind: Kind, key: str, on_arrival: Callable[[], object]) -> bool:
        """Download a file that is named by its SHA-256, unless it is here. False if the bucket has no intact one."""
        path = self._layout.item(kind, key)
        with self._directory.locks.fetching(key):
            if path.exists():
                return True
            if (found := self._objects.head(sharded(kind, key))) is None:
                return False
            expected = FileDigest(size=found.size, sha256=key)
            with self._space.room_for(found.size, "a file from the bucket"), self._layout.scratch.folder() as folder:
                if not transfers.download(self._objects, found.name, folder / key, expected):
                    _log.warning(
                        "The upload sha256:%s in the bucket is damaged. It is removed, and asked for again.", key
                    )
                    self._objects.delete(found.name)
                    return False
                durable.sync(folder / key)
                durable.move_in(folder / key, path)
                on_arrival()
        return True

    def agree_on_table(self, key: str) -> Table | None:
        """Make this node's table the same as the bucket's. The table that reached the bucket first wins."""
        self._bucket.uses.claim("calibration", key)
        return (self.share("calibration", key) and self._directory.table(key)) or self.fetch_table(key)

    def require_shared_table(self, key: str) -> None:
        """Refuse to publish an engine whose table differs from the table with the same key in the bucket."""
        if self._directory.table(key) and not self.share("calibration", key):
            self.fetch_table(key)
            raise UnavailableError(
                f"Another node made the calibration table {key} at the same time, with other scales, and was first. "
                "Repeat the request to build with those."
            )

    def fetch_table(self, key: str) -> Table | None:
        directory, found = self._directory, self._bucket.tables.find(key)
        if found.manifest is None or found.data is None:
            return None
        with self._layout.scratch.folder() as folder:
            if not self._bucket.tables.fetch(key, table_name(key), found.manifest.table, folder / table_name(key)):
                return None
            table = Table(found.manifest, (folder / table_name(key)).read_bytes())
            (folder / MANIFEST).write_bytes(found.data)
            durable.sync_folder(folder)
            with directory.locks.copying(key):
                if directory.table(key) != table:
                    self._layout.scratch.remove(directory.tables.path(key))
                    durable.move_in_first(folder, directory.tables.path(key))
        directory.inventory.refresh("calibration", key)
        return table

    def send_spooled(self, key: str, sha256: str, engine: Path) -> None:
        """Spool an engine in the bucket too, since another node may be asked to hand it over."""
        spool = self._directory.spool
        if not engine.exists() and spool.find(key, sha256):  # This call is being repeated after an outage.
            return
        try:
            digest = FileDigest(size=engine.stat().st_size, sha256=sha256)
            transfers.overwrite(self._objects, _spool_name(key, sha256), engine, digest)  # This renews its time.
        except DamagedError as damage:
            raise UnavailableError(f"Nothing was published, as {damage}. Check the disk, and retry.") from None
        spool.put(key, sha256, engine)

    def fetch_spooled(self, key: str, sha256: str) -> Path | None:
        found, spool = is_key(sha256) and self._objects.head(_spool_name(key, sha256)), self._directory.spool
        if not found or (age := self._objects.now() - found.modified) > LIFETIME_SECONDS:
            return None
        with self._layout.scratch.folder() as folder:
            if transfers.download(self._objects, found.name, folder / key, FileDigest(size=found.size, sha256=sha256)):
                spool.put(key, sha256, folder / key)
        if path := spool.find(key, sha256):
            durable.set_time(path, time.time_ns() - int(age * 1e9))
        return path

    def discard_spooled(self, key: str) -> None:
        for it in list(self._objects.list(f"{sharded('spool', key)}/")):
            self._objects.delete(it.name)
        self._directory.spool.discard(key)

    def expired_spool(self) -> list[ObjectInfo]:
        return [it for it in self._objects.list("spool/") if it.modified < self._objects.now() - LIFETIME_SECONDS]

    def _share_folder(self, kind: Kind, key: str) -> bool:
        folders, manifests = self._directory.folders[kind], self._bucket.manifests[kind]
        if (ours := folders.manifest(key)) is None or folders.essential_fault(ours):
            return False
        self._bucket.uses.claim(kind, key)
        if (theirs := manifests.find(key).manifest) is None:
            if not all((folders.path(key) / name).exists() for name in ours.files):
                return False
            with self._bucket.announcing(key):
                theirs = manifests.publish(folders.path(key), ours, keep_existing=lambda _: True)
        return bool(theirs.files == ours.files)

    def _share_blob(self, kind: Kind, key: str) -> bool:
        """Upload a blob if there is an intact local copy. Returns whether the bucket has it afterwards."""
        self._bucket.uses.claim(kind, key)
        try:
            self.send_blob(kind, key, self._layout.item(kind, key))
        except DamagedError:
            self._directory.remove_item(kind, key)
        except FileNotFoundError:
            pass
        else:
            return True
        return self.blob_size(kind, key) is not None


def _spool_name(key: str, sha256: str) -> str:
    return f"{sharded('spool', key)}/{sha256}"
