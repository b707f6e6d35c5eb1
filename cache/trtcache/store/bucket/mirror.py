"""The directory's copy of the bucket's manifests, labels and pins. A hit reads only this copy.

A mirrored folder may lack any of the files that its manifest lists. They are fetched when they are opened.
"""

import logging
from collections.abc import Container
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from trtcache.errors import CacheFullError
from trtcache.store.bucket.bucket import Bucket, labels_name, pin_name
from trtcache.store.directory import Directory
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.names import MANIFEST
from trtcache.store.upkeep.space import Space
from trtcache.support import durable
from trtcache.support.checksums import DamagedError, FileDigest

# These are the folders that a key can have something in. The entry is copied last, so that its record is complete.
FOLDERS = ("labels", "pins", *(kind for kind, it in KINDS.items() if it.manifest and kind != "engines"), "engines")
_log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, directory: Directory, space: Space, bucket: Bucket) -> None:
        self._directory = directory
        self._layout = directory.layout
        self._space = space
        self._bucket = bucket

    def refresh(self, key: str, folders: Container[str] = FOLDERS) -> None:
        """Copy what the bucket now has for a key, and remove what it no longer has."""
        with self._directory.locks.copying(key):
            for folder in filter(folders.__contains__, FOLDERS):
                if folder == "labels":
                    if self._copy_file(labels_name(key), self._layout.labels(key)):
                        self._directory.inventory.refresh("engines", key)
                elif folder == "pins":
                    self._copy_file(pin_name(key), self._layout.pin(key))
                else:
                    self._refresh_item(folder, key)

    def open(self, kind: Kind, key: str, name: str, digest: FileDigest) -> BinaryIO | None:
        """Open a file, after fetching it if need be. A file for which there is no room is served but not kept."""
        if file := self._open_copy(kind, key, name, digest):
            return file
        self._bucket.objects.breaker.check()
        with self._directory.locks.fetching(digest.sha256), ExitStack() as stack:
            if file := self._open_copy(kind, key, name, digest):
                return file
            has_room = False
            with suppress(CacheFullError):
                stack.enter_context(self._space.room_for(digest.size, "a file from the bucket"))
                has_room = True
            return self._fetch(kind, key, name, digest, keep=has_room)

    def open_without_keeping(self, kind: Kind, key: str, name: str, digest: FileDigest) -> BinaryIO | None:
        """Open a file without making room for a copy. Unlike `open`, this is safe under a key's lock."""
        return self._open_copy(kind, key, name, digest) or self._fetch(kind, key, name, digest, keep=False)

    def keep(self, kind: Kind, key: str, name: str, digest: FileDigest, source: Path) -> None:
        """Move a verified file in, if the manifest still lists it. It is not synced, as it can be fetched again."""
        folders = self._directory.folders[kind]
        with self._directory.locks.copying(key), suppress(FileNotFoundError):
            if folders.files(key).get(name) == digest:
                folders.trust(source.rename(folders.path(key) / name), digest)
                self._directory.inventory.refresh(kind, key)

    def _fetch(self, kind: Kind, key: str, name: str, digest: FileDigest, *, keep: bool) -> BinaryIO | None:
        path = self._layout.scratch.new_path()
        try:
            if not self._bucket.manifests[kind].fetch(key, name, digest, path):
                with self._bucket.announcing(key):
                    self.refresh(key)
                return None
            with ExitStack() as stack:
                file = stack.enter_context(path.open("rb"))
                if keep:
                    self.keep(kind, key, name, digest, path)
                stack.pop_all()
                return file
        finally:
            path.unlink(missing_ok=True)

    def _open_copy(self, kind: Kind, key: str, name: str, digest: FileDigest) -> BinaryIO | None:
        directory, folders = self._directory, self._directory.folders[kind]
        try:
            return folders.open(path := folders.path(key) / name, digest)
        except FileNotFoundError:
            return None
        except DamagedError as damage:
            with directory.locks.copying(key):
                if folders.files(key).get(name) == digest:  # Otherwise the file belongs to a later build.
                    _log.warning("The copy of %s is dropped, and fetched again: %s.", key, damage)
                    path.unlink(missing_ok=True)
                    directory.usage.count("damaged")
                    directory.inventory.refresh(kind, key)
            return None

    def _refresh_item(self, kind: Kind, key: str) -> None:
        folder = self._layout.item(kind, key)
        if kind == "engines":
            if self._copy_manifest(kind, key) and not folder.exists():
                self._directory.spool.discard(key)
        elif folder.exists() and any((kind, key) in job.needs() for job in self._directory.jobs.active()):
            return  # A worker on this node may have written the item, and the bucket may not have it yet.
        elif KINDS[kind].is_mirrored:
            self._copy_manifest(kind, key)
        elif ours := self._directory.folders[kind].files(key):
            theirs = self._bucket.manifests[kind].find(key).manifest
            if theirs and theirs.files != ours:  # The item was pruned and made again. The next read fetches it.
                self._directory.remove_item(kind, key)

    def _copy_manifest(self, kind: Kind, key: str) -> bool:
        """Returns whether anything has changed."""
        found, folder, scratch = (
            self._bucket.manifests[kind].find(key),
            self._layout.item(kind, key),
            self._layout.scratch,
        )
        if found.manifest is None or found.data is None:
            if not folder.exists():
                return False
            scratch.remove(folder)
        elif not folder.exists():
            with scratch.folder() as new:
                (new / MANIFEST).write_bytes(found.data)
                durable.sync(new / MANIFEST)
                durable.move_in_first(new, folder)
        elif durable.read_if_present(folder / MANIFEST) != found.data:
            for name, _ in self._directory.folders[kind].files(key).items() - found.manifest.files.items():
                (folder / name).unlink(missing_ok=True)
            scratch.write_file(folder / MANIFEST, found.data)
        else:
            return False
        self._directory.inventory.refresh(kind, key)
        return True

    def _copy_file(self, name: str, path: Path) -> bool:
        """Returns whether anything has changed."""
        if (data := self._bucket.objects.get(name)) == durable.read_if_present(path):
            return False
        if data is None:
            self._layout.scratch.remove(path)
        else:
            self._layout.scratch.write_file(path, data)
        return True
