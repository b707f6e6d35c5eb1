"""Reading and writing the items of any kind: folders with a manifest, and single files with a checksum."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Generic, cast

from trtcache.store.disk.damage import DamageLog
from trtcache.store.disk.layout import Layout
from trtcache.store.disk.memory_cache import MemoryCache
from trtcache.store.disk.verifier import Verifier
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.manifests import AnyManifest, EngineManifest
from trtcache.store.names import MANIFEST, MANIFEST_BACKUP
from trtcache.support import durable
from trtcache.support.checksums import DamagedError, FileDigest, UnknownFormatError, unreadable_as_damaged

_NOT_THERE = (FileNotFoundError, NotADirectoryError)


class Folders(Generic[AnyManifest]):
    """The folders of one kind. In a mirror of a bucket, a folder may lack files that its manifest lists."""

    def __init__(self, layout: Layout, kind: Kind, memory: MemoryCache, damage: DamageLog, *, is_mirror: bool) -> None:
        self._layout = layout
        self._kind = kind
        self._form = cast(type[AnyManifest], KINDS[kind].manifest)
        self._memory = memory
        self._damage = damage
        self._is_mirror = is_mirror
        # A mirror keeps no backup of a manifest, because the bucket has one.
        self._has_backup = KINDS[kind].has_backup and not is_mirror
        self._verifier = Verifier()

    def path(self, key: str) -> Path:
        return self._layout.item(self._kind, key)

    def manifest(self, key: str) -> AnyManifest | None:
        """The item's manifest, if it can be read. The files that it lists are not checked."""
        try:
            return self._read(key)
        except (*_NOT_THERE, DamagedError):
            return None

    def files(self, key: str) -> dict[str, FileDigest]:
        with suppress(DamagedError), unreadable_as_damaged():
            if manifest := self.manifest(key):
                return manifest.files
        return {}

    def set_aside_manifest(self, key: str) -> AnyManifest | None:
        """The manifest of an item that was set aside as damaged."""
        for name in (MANIFEST, MANIFEST_BACKUP):
            with suppress(*_NOT_THERE, DamagedError):
                return self._memory.parse(self._layout.item("damaged", key) / name, self._form.load)
        return None

    def open(self, path: Path, digest: FileDigest) -> BinaryIO:
        """Open a file after verifying it. Raises FileNotFoundError or DamagedError."""
        return self._verifier.open(path, digest)

    def trust(self, path: Path, digest: FileDigest) -> None:
        self._verifier.trust(path, digest)

    def fault(self, key: str, *, reread: bool = False) -> str | None:
        """What makes the item unusable. None if it is intact, is absent, or was written by a newer trtcache."""
        try:
            manifest = self._read(key)
        except _NOT_THERE:
            return f"{MANIFEST} is missing" if self.path(key).exists() else None
        except UnknownFormatError:
            return None
        except DamagedError as damage:
            return f"{MANIFEST} is damaged: {damage}"
        return self.essential_fault(manifest, reread=reread)

    def essential_fault(self, manifest: AnyManifest, *, reread: bool = False) -> str | None:
        """What is wrong with the files that the item cannot do without. A mirror can fetch any file again."""
        names: Iterable[str] = manifest.files
        if isinstance(manifest, EngineManifest) and not self._is_mirror:
            names = filter(manifest.is_essential, names)
        return next(filter(None, (self.file_fault(manifest, name, reread=reread) for name in names)), None)

    def file_fault(self, manifest: AnyManifest, name: str, *, reread: bool) -> str | None:
        try:
            self._verifier.open(self.path(manifest.key) / name, manifest.files[name], reread=reread).close()
        except FileNotFoundError:
            return None if self._is_mirror else f"{name} is missing"
        except DamagedError as damage:
            return str(damage)
        return None

    def finish(self, folder: Path, manifest: AnyManifest) -> None:
        """Add the manifest to a temporary folder and sync it all, so that the folder can be renamed into place."""
        for name in (MANIFEST, MANIFEST_BACKUP) if self._has_backup else (MANIFEST,):
            (folder / name).write_bytes(manifest.dump())
        durable.sync_folder(folder)

    def rewrite_manifest(self, manifest: AnyManifest) -> None:
        folder = self.path(manifest.key)
        os.utime(folder.parent)  # This makes the indexes of other machines read the shard again.
        for name in (MANIFEST, MANIFEST_BACKUP) if self._has_backup else (MANIFEST,):
            self._layout.scratch.write_file(folder / name, manifest.dump())

    def restore_manifest(self, key: str, *, dry_run: bool) -> str | None:
        """Restore the manifest from its backup or the reverse, and return the fault. An older item gets a backup."""
        folder, found = self.path(key), None
        for name, other in ((MANIFEST, MANIFEST_BACKUP), (MANIFEST_BACKUP, MANIFEST)) if self._has_backup else ():
            try:
                with unreadable_as_damaged():
                    self._read_file(key, name)
            except (FileNotFoundError, DamagedError):
                if name == MANIFEST or (folder / name).exists():
                    found = f"{name} is missing or damaged, and {other} is sound"
                if not dry_run:
                    last_use = folder.stat().st_mtime_ns
                    self._layout.scratch.write_file(folder / name, (folder / other).read_bytes())
                    durable.set_time(folder, last_use)
                    self._damage.clear(f"The manifest of {key}")
        return found

    def _read(self, key: str) -> AnyManifest:
        try:
            return self._read_file(key, MANIFEST)
        except (OSError, DamagedError) as fault:
            if not self._has_backup or isinstance(fault, UnknownFormatError):
                raise
            try:
                backup = self._read_file(key, MANIFEST_BACKUP)
            except (FileNotFoundError, DamagedError):
                raise fault from None
        with suppress(OSError, DamagedError):  # The item may have been published between the two reads.
            return self._read_file(key, MANIFEST)
        self._damage.report(f"The manifest of {key}", "Its backup is used, and `trtcache verify` restores it.")
        return backup

    def _read_file(self, key: str, name: str) -> AnyManifest:
        manifest = self._memory.parse(self.path(key) / name, self._form.load)
        if manifest.key != key:
            raise DamagedError("it belongs to another key")
        return manifest


def with_checksum(kind: Kind, data: bytes) -> bytes:
    """The stored form of a single file whose kind has a checksum at its start."""
    digest = hashlib.sha256(data)
    return (digest.hexdigest().encode() if KINDS[kind].checksum == "hex prefix" else digest.digest()) + data


def without_checksum(kind: Kind, stored: bytes) -> bytes | None:
    """The reverse of `with_checksum`. Returns None if the file is damaged."""
    data = stored[len(with_checksum(kind, b"")) :]
    return data if with_checksum(kind, data) == stored else None


def is_file_intact(kind: Kind, path: Path) -> bool:
    """Hash a single file again. Raises FileNotFoundError."""
    if KINDS[kind].checksum == "name":
        return FileDigest.of_file(path).sha256 == path.name
    return without_checksum(kind, path.read_bytes()) is not None
