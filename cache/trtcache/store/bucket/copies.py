"""Fetching the files of entries and saved models into the directory, when they are asked for."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trtcache.errors import CacheFullError
from trtcache.store.bucket.mirror import Mirror
from trtcache.store.bucket.remote import Remote
from trtcache.store.bucket.shelves import Manifest, ManifestStore
from trtcache.store.store import Store
from trtcache.store.verifier import Verifier
from trtcache.support.checksums import DamagedError, FileDigest

_log = logging.getLogger(__name__)


@contextmanager
def room_for(store: Store, size: int) -> Iterator[None]:
    claim = store.space.claim(size, "a file from the bucket")
    try:
        yield
    finally:
        claim.unlink(missing_ok=True)


class Copies:
    def __init__(self, store: Store, remote: Remote, mirror: Mirror) -> None:
        self._store = store
        self._remote = remote
        self._mirror = mirror
        self._verifier = Verifier()

    def open(self, shelf: ManifestStore[Manifest], key: str, name: str, digest: FileDigest) -> BinaryIO | None:
        """Call with no lock held. A file for which the directory has no room is served without being kept."""
        if file := self.open_local(shelf, key, name, digest):
            return file
        self._remote.objects.breaker.check()
        with self._store.locks.fetching(digest.sha256), ExitStack() as stack:
            if file := self.open_local(shelf, key, name, digest):
                return file
            has_room = False
            with suppress(CacheFullError):
                stack.enter_context(room_for(self._store, digest.size))
                has_room = True
            return self.fetch(shelf, key, name, digest, keep=has_room)

    def fetch(
        self, shelf: ManifestStore[Manifest], key: str, name: str, digest: FileDigest, *, keep: bool
    ) -> BinaryIO | None:
        """It makes no room, so it may be called while `changing` the key."""
        path = self._store.layout.temporary()
        try:
            if not shelf.fetch(key, name, digest, path):
                with self._remote.announcing(key):
                    self._mirror.refresh(key)
                return None
            with ExitStack() as stack:
                file = stack.enter_context(path.open("rb"))
                if keep:
                    self.adopt(shelf, key, name, digest, path)
                stack.pop_all()
                return file
        finally:
            path.unlink(missing_ok=True)

    def adopt(self, shelf: ManifestStore[Manifest], key: str, name: str, digest: FileDigest, source: Path) -> None:
        """For a file that has just been hashed."""
        with self._store.locks.copying(key), suppress(FileNotFoundError):
            if self._mirror.adopt(shelf, key, name, digest, source):
                self._verifier.trust(self._store.layout.item(shelf.kind, key) / name, digest)

    def fault(self, shelf: ManifestStore[Manifest], key: str, *, reread: bool) -> str | None:
        """What is wrong with the files that are here."""
        for name, digest in self._mirror.listed(shelf, key).items():
            try:
                self._verifier.open(self._store.layout.item(shelf.kind, key) / name, digest, reread=reread).close()
            except FileNotFoundError:
                continue
            except DamagedError as damage:
                return str(damage)
        return None

    def open_local(self, shelf: ManifestStore[Manifest], key: str, name: str, digest: FileDigest) -> BinaryIO | None:
        path = self._store.layout.item(shelf.kind, key) / name
        try:
            return self._verifier.open(path, digest)
        except FileNotFoundError:
            return None
        except DamagedError as damage:
            with self._store.locks.copying(key):
                if self._mirror.listed(shelf, key).get(name) == digest:  # or it belongs to a later build
                    _log.warning("The copy of %s is dropped, and fetched again: %s.", key, damage)
                    path.unlink(missing_ok=True)
                    self._store.usage.count("damaged")
                    self._store.inventory.refresh(shelf.kind, key)
            return None
