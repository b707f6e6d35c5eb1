"""Entries and saved models, behind the directory's own interfaces."""

from pathlib import Path
from typing import BinaryIO

from trtcache.store.bucket.copies import Copies
from trtcache.store.bucket.mirror import Mirror
from trtcache.store.bucket.remote import Remote
from trtcache.store.bucket.tables import BucketTables
from trtcache.store.entries import Entries, keeps_engine
from trtcache.store.layout import MANIFEST
from trtcache.store.manifest import EngineManifest
from trtcache.store.models import ModelManifest, SavedModels
from trtcache.store.store import Store
from trtcache.support.checksums import FileDigest


class BucketEntries(Entries):
    def __init__(self, store: Store, remote: Remote, mirror: Mirror, copies: Copies, tables: BucketTables) -> None:
        super().__init__(store.layout, store.spool, store.damage)
        self._remote = remote
        self._shelf = remote.entries
        self._mirror = mirror
        self._copies = copies
        self._tables = tables

    def manifest(self, key: str) -> EngineManifest | None:
        """An absence is never remembered."""
        if (manifest := super().manifest(key)) is None and self._shelf.find(key).manifest:
            self._mirror.refresh(key)
            return super().manifest(key)
        return manifest

    def _read_manifest(self, key: str) -> EngineManifest:
        return self._read_manifest_file(key, MANIFEST)  # the bucket has the backup

    def check_manifest_files(self, manifest: EngineManifest, *, dry_run: bool) -> str | None:
        return None

    def set_aside_manifest(self, key: str) -> EngineManifest | None:
        return self._shelf.set_aside_manifest(key)

    def file_fault(self, manifest: EngineManifest, *, reread: bool = False) -> str | None:
        return self._copies.fault(self._shelf, manifest.spec.key, reread=reread)

    def side_faults(self, manifest: EngineManifest) -> dict[str, str]:
        return {}  # a fetch finds them, and takes them out of the manifest

    def open(self, manifest: EngineManifest, name: str) -> BinaryIO | None:
        return self._copies.open(self._shelf, manifest.spec.key, name, manifest.files[name])

    def publish(self, folder: Path, manifest: EngineManifest, *, replace: bool) -> bool:
        """The bucket decides, and not `replace`. After an outage this can be repeated with the same folder."""
        key = manifest.spec.key
        if manifest.calibration:
            self._tables.require_shared(manifest.calibration.key)
        with self._remote.announcing(key):
            standing = self._shelf.publish(folder, manifest, stands=keeps_engine)
        self._mirror.refresh(key)
        if standing != manifest:
            return False
        for name, digest in manifest.files.items():
            self._copies.adopt(self._shelf, key, name, digest, folder / name)
        return True

    def open_in_place(self, manifest: EngineManifest, name: str) -> BinaryIO | None:
        where = self._shelf, manifest.spec.key, name, manifest.files[name]
        return self._copies.open_local(*where) or self._copies.fetch(*where, keep=False)

    def drop_file(self, manifest: EngineManifest, name: str) -> EngineManifest | None:
        return self.manifest(manifest.spec.key)  # the fetch that failed has dropped it

    def _list_file(self, manifest: EngineManifest, name: str, digest: FileDigest) -> EngineManifest | None:
        key = manifest.spec.key
        with self._remote.announcing(key):
            while (found := self._shelf.find(key)).manifest and found.manifest.created_at == manifest.created_at:
                if name in found.manifest.files:
                    break
                self._shelf.send(key, self._layout.entry(key), {name: digest})
                self._shelf.replace(found, found.manifest.with_file(name, digest), {name: digest})
        self._mirror.refresh(key)
        latest = super().manifest(key)
        return latest if latest and name in latest.files else None


class BucketModels(SavedModels):
    def __init__(self, store: Store, remote: Remote, copies: Copies) -> None:
        super().__init__(store.layout, store.inventory.refresh)
        self._remote = remote
        self._copies = copies

    def open(self, key: str, name: str, digest: FileDigest, *, reread: bool = False) -> BinaryIO | None:
        return self._copies.open(self._remote.models, key, name, digest)

    def is_whole(self, key: str, *, reread: bool = False) -> bool:
        """A damaged copy is fetched again when it is opened, so only `verify` asks about the copies."""
        return bool(self.files(key)) and not (reread and self._copies.fault(self._remote.models, key, reread=True))

    def share(self, key: str) -> None:
        """Send what a worker has published here. The first in the bucket stands."""
        shelf, folder = self._remote.models, self._layout.item("models", key)
        if files := self.files(key):
            self._remote.uses.claim("models", key)
            if shelf.find(key).manifest is None and all((folder / name).exists() for name in files):
                with self._remote.announcing(key):
                    shelf.publish(folder, ModelManifest(key=key, files=files), stands=lambda _: True)
