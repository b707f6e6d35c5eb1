"""The items in a bucket that have a manifest: entries, calibration tables and saved models.

Each file is stored under its own digest, beside the manifest, so two publishers of one key cannot mix their files. The
manifest is written last, by a conditional put, and is deleted first.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Generic, cast

from trtcache.errors import UnavailableError, listed
from trtcache.store.bucket import transfers
from trtcache.store.bucket.leases import Leases
from trtcache.store.bucket.objects import Objects, sharded
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.manifests import AnyManifest, EngineManifest
from trtcache.store.names import MANIFEST, MANIFEST_BACKUP, checked_key, is_key
from trtcache.support.checksums import DamagedError, FileDigest, UnknownFormatError

_THREADS = 16

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found(Generic[AnyManifest]):
    manifest: AnyManifest | None  # It is None if there is no manifest, or if it cannot be read.
    data: bytes | None
    etag: str | None
    is_damaged: bool = False  # This is false for a manifest that a newer trtcache wrote.


class ManifestStore(Generic[AnyManifest]):
    def __init__(self, objects: Objects, leases: Leases, kind: Kind) -> None:
        self._objects = objects
        self._leases = leases
        self.kind: Kind = kind
        self._form = cast(type[AnyManifest], KINDS[kind].manifest)
        self._has_backup = KINDS[kind].has_backup

    def manifest_name(self, key: str) -> str:
        return f"{sharded(self.kind, checked_key(key))}/{MANIFEST}"

    def backup_name(self, key: str) -> str:
        """The backup replaces a damaged manifest, but never a manifest that was deleted."""
        return f"{sharded(self.kind, checked_key(key))}/{MANIFEST_BACKUP}"

    def file_name(self, key: str, name: str, digest: FileDigest) -> str:
        return f"{sharded(self.kind, key)}/{digest.sha256}/{name}"

    def find(self, key: str) -> Found[AnyManifest]:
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

    def _parse(self, key: str, data: bytes) -> AnyManifest:
        manifest = self._form.load(data)
        if manifest.key != key or any("/" in name for name in manifest.files):
            raise DamagedError("it belongs to another key")
        return manifest

    def set_aside_manifest(self, key: str) -> AnyManifest | None:
        with suppress(DamagedError):
            return self._parse(key, self._objects.get(self._set_aside_name(key)) or b"")
        return None

    def send(self, key: str, folder: Path, files: Mapping[str, FileDigest]) -> None:
        for name, digest in files.items():
            try:
                transfers.upload(self._objects, self.file_name(key, name, digest), folder / name, digest)
            except DamagedError as damage:
                raise UnavailableError(f"Nothing was published, as {damage}. Check the disk, and retry.") from None

    def publish(self, folder: Path, manifest: AnyManifest, keep_existing: Callable[[AnyManifest], bool]) -> AnyManifest:
        """Publish a folder, unless the key has a manifest for which `keep_existing` is true.

        Returns the manifest that the key now has.
        """
        key, files = manifest.key, manifest.files
        while True:
            if (first := self.find(key)).manifest and (first.manifest == manifest or keep_existing(first.manifest)):
                return first.manifest
            self.send(key, folder, files)
            if self.replace(first, manifest, files):
                return manifest

    def replace(self, old: Found[AnyManifest], new: AnyManifest, added: Mapping[str, FileDigest]) -> bool:
        """Replace a manifest. Returns False if it has changed, or if one of the added files has been removed."""
        key = new.key
        with self._leases.holding(key):
            are_there = all(self._objects.head(self.file_name(key, *file)) for file in added.items())
            return are_there and self._put(key, new.dump(), old.etag)

    def _put(self, key: str, manifest: bytes, etag: str | None) -> bool:
        if (is_stored := self._objects.put_if(self.manifest_name(key), manifest, etag)) and self._has_backup:
            self._objects.put(self.backup_name(key), manifest)
        return is_stored

    def fetch(self, key: str, name: str, digest: FileDigest, path: Path) -> bool:
        """Download a file. If it is missing or damaged, its item is changed not to list it, and False is returned."""
        where = self.file_name(key, name, digest)
        before = self._objects.head(where)
        if before and transfers.download(self._objects, where, path, digest):
            return True
        with self._leases.holding(key):
            is_mended = self._objects.head(where) != before
            found = self.find(key)
            if not is_mended and found.manifest and found.manifest.files.get(name) == digest:
                self._handle_lost_files(key, found, [name])
                self._objects.delete(where)  # Otherwise the next publisher would skip uploading these bytes.
        return is_mended and transfers.download(self._objects, where, path, digest)

    def check(self, *, dry_run: bool) -> Iterator[tuple[str, str | None]]:
        """Yield each key with its fault, if any. Only sizes are checked, since each node hashes what it fetches."""
        sizes = {it.name: it.size for it in self._objects.list(f"{self.kind}/")}

        def size_now(name: str) -> int | None:
            return found.size if (found := self._objects.head(name)) else None

        def check(key: str) -> tuple[str, str | None]:
            lacks_backup = self._has_backup and self.backup_name(key) not in sizes
            found = self.find(key)
            if not (found.is_damaged or self._lost_files(key, found, sizes.get) or (lacks_backup and not dry_run)):
                return key, None
            with self._leases.holding(key):  # The item may have been published since the listing.
                lost = self._lost_files(key, found := self.find(key), size_now)
                if not dry_run and (lost or (found.is_damaged and found.manifest is None)):
                    self._handle_lost_files(key, found, lost)
                elif not dry_run and found.manifest and found.data:
                    self._put(key, found.data, found.etag)
            faults = [f"{MANIFEST} is damaged"] * found.is_damaged
            return key, "; ".join(faults + [f"{name} is missing or has another size" for name in lost]) or None

        keys = [key for name in sizes if is_key(key := name.removesuffix(f"/{MANIFEST}")[-64:])]
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from pool.map(check, [key for key in keys if self.manifest_name(key) in sizes])

    def _lost_files(self, key: str, found: Found[AnyManifest], size_of: Callable[[str], int | None]) -> list[str]:
        files = found.manifest.files if found.manifest else {}
        return [name for name, digest in files.items() if size_of(self.file_name(key, name, digest)) != digest.size]

    def _handle_lost_files(self, key: str, found: Found[AnyManifest], lost: list[str]) -> None:
        """Set an item aside because it has lost files. An entry stays if it has lost only its log or info file."""
        entry = found.manifest
        if isinstance(entry, EngineManifest) and not any(map(entry.is_essential, lost)):
            _log.warning("%s of %s in the bucket is damaged. It is dropped, and the engine stays.", listed(lost), key)
            self._put(key, reduce(EngineManifest.without_file, lost, entry).dump(), found.etag)
        else:
            self._set_aside(key, found.data or b"", f"{listed(lost) or MANIFEST} is missing or damaged")

    def _set_aside(self, key: str, manifest: bytes, fault: str) -> None:
        """Move the manifest to `damaged/`. The pin and labels stay, and `prune` removes the files later."""
        _log.warning("%s/%s in the bucket is set aside, and will be made again: %s.", self.kind, key, fault)
        self._objects.put(self._set_aside_name(key), manifest)
        self._delete_manifest(key)

    def _set_aside_name(self, key: str) -> str:
        return f"{sharded('damaged', key)}/{self.kind}.json"

    def _delete_manifest(self, key: str) -> None:
        if self._has_backup:
            self._objects.delete(self.backup_name(key))
        self._objects.delete(self.manifest_name(key))

    def remove(self, key: str) -> bool:
        """Delete an item. Files that its manifest does not list stay, since another node may be publishing them."""
        with self._leases.holding(key):
            if (found := self.find(key)).data is None:
                return False
            self._delete_manifest(key)
            for file in found.manifest.files.items() if found.manifest else ():
                self._objects.delete(self.file_name(key, *file))
        return True
