"""Published engines. Methods that change an entry are called while `changing` its key."""

import os
import shutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from trtcache.options import Options
from trtcache.store import durable
from trtcache.store.damage import DamageLog
from trtcache.store.layout import BUILD_LOG, MANIFEST, MANIFEST_BACKUP, Layout, engine_name, info_name
from trtcache.store.manifest import EngineManifest
from trtcache.store.spool import Spool
from trtcache.store.usage import set_time
from trtcache.store.verifier import Verifier
from trtcache.support.checksums import DamagedError, FileDigest, UnknownFormatError
from trtcache.support.file_state import ParsedFiles

# Where no info file was asked for, the build log's last line holds the information.
INFO_MARK = b"engine info: "


def keeps_engine(manifest: EngineManifest) -> bool:
    """A partitioned model has none of its own to lose."""
    return manifest.engine is None or engine_name(manifest.spec.key) in manifest.files


def lacks_info(manifest: EngineManifest, options: Options) -> bool:
    """Whether the request asks for an info file that can still be written from the log."""
    is_in_log = manifest.engine is not None and not has_info(manifest) and not manifest.lost_files
    return options.inspector_serialize and is_in_log


def info_in_log(log: bytes) -> bytes | None:
    _, mark, info = log.rpartition(b"\n" + INFO_MARK)
    return info if mark else None


def has_info(manifest: EngineManifest) -> bool:
    return info_name(manifest.spec.key) in manifest.files


class Entries:
    def __init__(self, layout: Layout, spool: Spool, damage: DamageLog) -> None:
        self._damage = damage
        self._layout = layout
        self._spool = spool
        self._verifier = Verifier()
        self._manifests = ParsedFiles(EngineManifest.load)
        self.older_types: dict[tuple[str, datetime], tuple[str, ...]] = {}  # by key and time of publishing

    def manifest(self, key: str) -> EngineManifest | None:
        """What an entry says of itself. Its files are not looked at."""
        try:
            return self._read_manifest(key)
        except (FileNotFoundError, NotADirectoryError, DamagedError):
            return None

    def known_types(self, manifest: EngineManifest) -> tuple[str, ...] | None:
        """None for an older entry that `Store.number_types` has not yet looked into."""
        if manifest.spec.number_types is not None:
            return manifest.spec.number_types
        return self.older_types.get((manifest.spec.key, manifest.created_at))

    def set_aside_manifest(self, key: str) -> EngineManifest | None:
        for name in (MANIFEST, MANIFEST_BACKUP):
            with suppress(FileNotFoundError, NotADirectoryError, DamagedError):
                return self._manifests.read(self._layout.item("damaged", key) / name)
        return None

    def is_unreadable(self, key: str) -> bool:
        return self._layout.entry(key).exists() and self.manifest(key) is None

    def manifest_fault(self, key: str) -> str | None:
        try:
            self._read_manifest(key)
        except (FileNotFoundError, NotADirectoryError):
            return f"{MANIFEST} is missing" if self._layout.entry(key).exists() else None
        except UnknownFormatError:
            return None
        except DamagedError as damage:
            return f"{MANIFEST} is damaged: {damage}"
        return None

    def file_fault(self, manifest: EngineManifest, *, reread: bool = False) -> str | None:
        """What is wrong with the files that the entry cannot do without."""
        faults = (self._fault(manifest, name, reread) for name in manifest.files if manifest.is_essential(name))
        return next(filter(None, faults), None)

    def side_faults(self, manifest: EngineManifest) -> dict[str, str]:
        """Read the log and the info file again. Returns what is wrong with them, by name."""
        faults = {name: self._fault(manifest, name, True) for name in manifest.files if not manifest.is_essential(name)}
        return {name: fault for name, fault in faults.items() if fault}

    def _fault(self, manifest: EngineManifest, name: str, reread: bool) -> str | None:
        try:
            path = self._layout.entry(manifest.spec.key) / name
            self._verifier.open(path, manifest.files[name], reread=reread).close()
        except FileNotFoundError:
            return f"{name} is missing"
        except DamagedError as damage:
            return str(damage)
        return None

    def _read_manifest(self, key: str) -> EngineManifest:
        """Only the manifest can prove the engine whole, so it is stored twice."""
        try:
            manifest = self._read_manifest_file(key, MANIFEST)
        except UnknownFormatError:
            raise
        except (FileNotFoundError, DamagedError) as fault:
            try:
                manifest = self._read_manifest_file(key, MANIFEST_BACKUP)
            except (FileNotFoundError, DamagedError):
                raise fault from None
            with suppress(FileNotFoundError, DamagedError):  # the entry may have been published between the two reads
                return self._read_manifest_file(key, MANIFEST)
            self._damage.report(f"The manifest of {key}", "Its backup is used, and `trtcache verify` restores it.")
        return manifest

    def _read_manifest_file(self, key: str, name: str) -> EngineManifest:
        manifest = self._manifests.read(self._layout.entry(key) / name)
        if manifest.spec.key != key:
            raise DamagedError("it is another key's")
        return manifest

    def check_manifest_files(self, manifest: EngineManifest, *, dry_run: bool) -> str | None:
        """Restore the manifest or its backup from the other. An older entry has no backup, and gets one."""
        key, folder, found = manifest.spec.key, self._layout.entry(manifest.spec.key), None
        for name, other in ((MANIFEST, MANIFEST_BACKUP), (MANIFEST_BACKUP, MANIFEST)):
            try:
                self._read_manifest_file(key, name)
            except (FileNotFoundError, DamagedError):
                if name == MANIFEST or (folder / name).exists():
                    found = f"{name} is missing or damaged, and {other} is sound"
                if not dry_run:
                    last_use = folder.stat().st_mtime_ns
                    durable.write_file(self._layout, folder / name, (folder / other).read_bytes())
                    set_time(folder, last_use)
                    self._damage.clear(f"The manifest of {key}")
        return found

    def open(self, manifest: EngineManifest, name: str) -> BinaryIO | None:
        key = manifest.spec.key
        return self._open(self._layout.entry(key) / name, manifest.files[name])

    def open_spooled(self, key: str, sha256: str) -> BinaryIO | None:
        path = self._spool.find(key, sha256)
        with suppress(FileNotFoundError):
            return None if path is None else self._open(path, FileDigest(size=path.stat().st_size, sha256=sha256))
        return None

    def _open(self, path: Path, digest: FileDigest) -> BinaryIO | None:
        try:
            return self._verifier.open(path, digest)
        except (FileNotFoundError, DamagedError):
            return None

    def publish(self, folder: Path, manifest: EngineManifest, *, replace: bool) -> bool:
        """Move a private folder in. False if another entry was first."""
        key = manifest.spec.key
        for name in (MANIFEST, MANIFEST_BACKUP):
            (folder / name).write_bytes(manifest.dump())
        durable.sync_folder(folder)
        if manifest.engine and keeps_engine(manifest):
            self._verifier.trust(folder / engine_name(key), manifest.engine)
        if replace:
            durable.remove(self._layout, self._layout.entry(key))
        return durable.move_in_first(folder, self._layout.entry(key))

    def add_info(self, manifest: EngineManifest) -> EngineManifest | None:
        """Write the info file from the log, where the log has it. None if the entry has gone meanwhile."""
        if BUILD_LOG not in manifest.files:
            return manifest
        if (log := self.open_in_place(manifest, BUILD_LOG)) is None:
            return self.drop_file(manifest, BUILD_LOG)
        with log:
            if (info := info_in_log(log.read())) is None:
                return manifest
        name = info_name(manifest.spec.key)
        durable.write_file(self._layout, self._layout.entry(manifest.spec.key) / name, info)
        return self._list_file(manifest, name, FileDigest.of_bytes(info))

    def open_in_place(self, manifest: EngineManifest, name: str) -> BinaryIO | None:
        """As `open`, for callers that hold a lock."""
        return self.open(manifest, name)

    def drop_file(self, manifest: EngineManifest, name: str) -> EngineManifest | None:
        """Take a damaged log or info file out of the entry."""
        self._damage.report(f"{name} of {manifest.spec.key}", "It is dropped, and the engine stays.")
        self._write_manifest(manifest := manifest.without_file(name))
        (self._layout.entry(manifest.spec.key) / name).unlink(missing_ok=True)
        return manifest

    def keep_spooled_engine(self, manifest: EngineManifest) -> EngineManifest | None:
        """Take back an engine that was not to be kept, if the spool still has it."""
        key = manifest.spec.key
        if manifest.engine is None or (spooled := self.open_spooled(key, manifest.engine.sha256)) is None:
            return None
        with spooled, durable.private_folder(self._layout) as folder:
            with (copy := folder / engine_name(key)).open("wb") as file:
                shutil.copyfileobj(spooled, file, 1 << 20)
            durable.sync(copy)
            durable.move_in(copy, self._layout.entry(key) / copy.name)
        return self._list_file(manifest, copy.name, manifest.engine)

    def _list_file(self, manifest: EngineManifest, name: str, digest: FileDigest) -> EngineManifest | None:
        # The file is in place first: one that no manifest lists does no harm.
        self._write_manifest(manifest := manifest.with_file(name, digest))
        return manifest

    def _write_manifest(self, manifest: EngineManifest) -> None:
        folder = self._layout.entry(manifest.spec.key)
        os.utime(folder.parent)  # an index looks again at a shard that has changed
        for name in (MANIFEST, MANIFEST_BACKUP):
            durable.write_file(self._layout, folder / name, manifest.dump())

    def remove(self, key: str) -> bool:
        existed = self._layout.entry(key).exists()
        durable.remove(self._layout, self._layout.entry(key))
        self._spool.discard(key)
        return existed
