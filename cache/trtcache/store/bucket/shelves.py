"""Entries, tables and saved models in the bucket.

Each file lies under its own digest, beside the manifest that lists it, so two publishers of one key cannot mix their
files. The manifest goes in last, by conditional put, and comes out first.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Generic, TypeVar

from trtcache.errors import UnavailableError, listed
from trtcache.store.bucket import transfers
from trtcache.store.bucket.guards import Leases
from trtcache.store.bucket.objects import Objects, sharded
from trtcache.store.layout import MANIFEST, MANIFEST_BACKUP, Kind, checked_key, is_key, table_name
from trtcache.store.manifest import EngineManifest, TableManifest
from trtcache.store.models import ModelManifest
from trtcache.support.checksums import DamagedError, FileDigest, UnknownFormatError

Manifest = TypeVar("Manifest", EngineManifest, TableManifest, ModelManifest)

_THREADS = 16

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found(Generic[Manifest]):
    manifest: Manifest | None  # None if there is none, or if it cannot be read
    data: bytes | None
    etag: str | None
    is_damaged: bool = False  # and not merely a newer trtcache's


def key_of(manifest: EngineManifest | TableManifest | ModelManifest) -> str:
    return manifest.spec.key if isinstance(manifest, EngineManifest) else manifest.key


def files_of(manifest: EngineManifest | TableManifest | ModelManifest) -> dict[str, FileDigest]:
    return {table_name(manifest.key): manifest.table} if isinstance(manifest, TableManifest) else manifest.files


class ManifestStore(Generic[Manifest]):
    def __init__(self, objects: Objects, guards: Leases, kind: Kind, form: type[Manifest]) -> None:
        self._objects = objects
        self._guards = guards
        self.kind: Kind = kind
        self.form: type[Manifest] = form

    def manifest_name(self, key: str) -> str:
        return f"{sharded(self.kind, checked_key(key))}/{MANIFEST}"

    def backup_name(self, key: str) -> str:
        """Only entries have one. It stands in for a damaged manifest, never for one that was removed."""
        return f"{sharded(self.kind, checked_key(key))}/{MANIFEST_BACKUP}"

    def file_name(self, key: str, name: str, digest: FileDigest) -> str:
        return f"{sharded(self.kind, key)}/{digest.sha256}/{name}"

    def find(self, key: str) -> Found[Manifest]:
        if (stored := self._objects.read(self.manifest_name(key))) is None:
            return Found(None, None, None)
        try:
            return Found(self._parse(key, stored.data), stored.data, stored.etag)
        except DamagedError as damage:
            is_damaged = not isinstance(damage, UnknownFormatError)
            with suppress(DamagedError):
                if is_damaged and (backup := self._objects.get(self.backup_name(key))):
                    manifest = self._parse(key, backup)
                    _log.warning("%s in the bucket is damaged, and its backup is used.", self.manifest_name(key))
                    return Found(manifest, backup, stored.etag, is_damaged)
            _log.warning("%s in the bucket is taken for absent: %s.", self.manifest_name(key), damage)
            return Found(None, stored.data, stored.etag, is_damaged)

    def _parse(self, key: str, data: bytes) -> Manifest:
        manifest = self.form.load(data)
        if key_of(manifest) != key or any("/" in name for name in files_of(manifest)):
            raise DamagedError("it is another key's")
        return manifest

    def set_aside_manifest(self, key: str) -> Manifest | None:
        with suppress(DamagedError):
            return self._parse(key, self._objects.get(self._set_aside_name(key)) or b"")
        return None

    def send(self, key: str, folder: Path, files: Mapping[str, FileDigest]) -> None:
        for name, digest in files.items():
            try:
                transfers.upload(self._objects, self.file_name(key, name, digest), folder / name, digest)
            except DamagedError as damage:
                raise UnavailableError(f"Nothing was published, as {damage}. Check the disk, and retry.") from None

    def publish(self, folder: Path, manifest: Manifest, stands: Callable[[Manifest], bool]) -> Manifest:
        """Returns the manifest that the key now has: the one before, if that `stands`."""
        key, files = key_of(manifest), files_of(manifest)
        while True:
            if (first := self.find(key)).manifest and (first.manifest == manifest or stands(first.manifest)):
                return first.manifest
            self.send(key, folder, files)
            if self.replace(first, manifest, files):
                return manifest

    def replace(self, old: Found[Manifest], new: Manifest, added: Mapping[str, FileDigest]) -> bool:
        """False if the manifest has changed, or if a removal has taken one of the added files."""
        key = key_of(new)
        with self._guards.holding(key):
            are_there = all(self._objects.head(self.file_name(key, *file)) for file in added.items())
            return are_there and self._put(key, new.dump(), old.etag)

    def _put(self, key: str, manifest: bytes, etag: str | None) -> bool:
        """Call while holding the key's guard."""
        if (is_stored := self._objects.put_if(self.manifest_name(key), manifest, etag)) and self.kind == "engines":
            self._objects.put(self.backup_name(key), manifest)
        return is_stored

    def fetch(self, key: str, name: str, digest: FileDigest, path: Path) -> bool:
        """False if the file has gone, or is damaged. Then no manifest in the bucket lists it any more."""
        where = self.file_name(key, name, digest)
        before = self._objects.head(where)
        if before and transfers.download(self._objects, where, path, digest):
            return True
        with self._guards.holding(key):
            is_mended = self._objects.head(where) != before
            found = self.find(key)
            if not is_mended and found.manifest and files_of(found.manifest).get(name) == digest:
                self._give_up(key, found, [name])
                self._objects.delete(where)  # or the next publisher of these bytes would take it for them
        return is_mended and transfers.download(self._objects, where, path, digest)

    def check(self, *, dry_run: bool) -> Iterator[tuple[str, str | None]]:
        """Each key, with its fault if a file of its manifest is missing or has another size."""
        sizes = {it.name: it.size for it in self._objects.list(f"{self.kind}/")}

        def size_now(name: str) -> int | None:
            return found.size if (found := self._objects.head(name)) else None

        def check(key: str) -> tuple[str, str | None]:
            lacks_backup = self.kind == "engines" and self.backup_name(key) not in sizes
            found = self.find(key)
            if not (found.is_damaged or self._lost_files(key, found, sizes.get) or (lacks_backup and not dry_run)):
                return key, None
            with self._guards.holding(key):  # it may have been published since the listing
                lost = self._lost_files(key, found := self.find(key), size_now)
                if not dry_run and (lost or (found.is_damaged and found.manifest is None)):
                    self._give_up(key, found, lost)
                elif not dry_run and found.manifest and found.data:
                    self._put(key, found.data, found.etag)
            faults = [f"{MANIFEST} is damaged"] * found.is_damaged
            return key, "; ".join(faults + [f"{name} is missing or has another size" for name in lost]) or None

        keys = [key for name in sizes if is_key(key := name.removesuffix(f"/{MANIFEST}")[-64:])]
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from pool.map(check, [key for key in keys if self.manifest_name(key) in sizes])

    def _lost_files(self, key: str, found: Found[Manifest], size_of: Callable[[str], int | None]) -> list[str]:
        files = files_of(found.manifest) if found.manifest else {}
        return [name for name, digest in files.items() if size_of(self.file_name(key, name, digest)) != digest.size]

    def _give_up(self, key: str, found: Found[Manifest], lost: list[str]) -> None:
        """An entry stays if it has lost only its log or info file. Call while holding the key's guard."""
        entry = found.manifest
        if isinstance(entry, EngineManifest) and not any(map(entry.is_essential, lost)):
            _log.warning("%s of %s in the bucket is damaged. It is dropped, and the engine stays.", listed(lost), key)
            self._put(key, reduce(EngineManifest.without_file, lost, entry).dump(), found.etag)
        else:
            self.set_aside(key, found.data or b"", f"{listed(lost) or MANIFEST} is missing or damaged")

    def set_aside(self, key: str, manifest: bytes, fault: str) -> None:
        """Call while holding the key's guard. Its pin and labels stay, and `prune` takes its files."""
        _log.warning("%s/%s in the bucket is set aside, and will be made again: %s.", self.kind, key, fault)
        self._objects.put(self._set_aside_name(key), manifest)
        self._delete_manifest(key)

    def _set_aside_name(self, key: str) -> str:
        return f"{sharded('damaged', key)}/{self.kind}.json"

    def _delete_manifest(self, key: str) -> None:
        if self.kind == "engines":
            self._objects.delete(self.backup_name(key))
        self._objects.delete(self.manifest_name(key))

    def remove(self, key: str) -> bool:
        """Call while holding the key's guard. Files that the manifest does not list may be another's, on their way."""
        if (found := self.find(key)).data is None:
            return False
        self._delete_manifest(key)
        for file in files_of(found.manifest).items() if found.manifest else ():
            self._objects.delete(self.file_name(key, *file))
        return True
