"""Uploads. One is in the bucket before anything that rests on it is acknowledged."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from trtcache.errors import UnavailableError
from trtcache.store import durable
from trtcache.store.blobs import Blobs, Upload, missing_blobs
from trtcache.store.bucket import transfers
from trtcache.store.bucket.copies import room_for
from trtcache.store.bucket.objects import sharded
from trtcache.store.bucket.remote import Remote
from trtcache.store.layout import checked_key
from trtcache.store.store import Store
from trtcache.support.checksums import DamagedError, FileDigest

_log = logging.getLogger(__name__)


class BucketBlobs(Blobs):
    def __init__(self, store: Store, remote: Remote) -> None:
        super().__init__(store.layout, store.inventory.refresh)
        self._local = Blobs(store.layout, store.inventory.refresh)
        self._store = store
        self._remote = remote
        self._objects = remote.objects

    def size(self, digest: str) -> int | None:
        if (size := self._local.size(digest)) is not None:
            return size
        return found.size if (found := self._objects.head(_name(digest))) else None

    def prepare(self, upload: Upload) -> None:
        digest = upload.finish()
        try:
            with self._store.locks.fetching(_key(digest)):  # of equal requests, only the first sends it
                self._send(digest, upload.path, upload.size)
        except DamagedError:
            raise UnavailableError("The upload was damaged on this node's disk. Check that, and retry.") from None
        self._local.prepare(upload)

    def keep(self, upload: Upload, *, hold: bool = False) -> int | None:
        """What came with a hit was not prepared. It stays on this node until a request relies on it."""
        stamp = self._local.keep(upload, hold=hold)
        if hold:
            self.share(upload.finish())
        return stamp

    def touch(self, digest: str, *, hold: bool = False) -> bool:
        is_here = self._local.touch(digest, hold=hold)
        return self.share(digest) if hold or not is_here else True

    def paths(self, digests: list[str], uploads: Mapping[str, Path]) -> Mapping[str, Path]:
        """All that are not among the uploads are then in the bucket. Each is fetched when its path is asked for."""
        if missing := [digest for digest in digests if digest not in uploads and not self.share(digest)]:
            raise missing_blobs(missing)
        return _Paths(digests, lambda digest: uploads.get(digest) or self._fetch(digest))

    def share(self, digest: str) -> bool:
        """Whether the bucket has it, which it does if this node has it."""
        self._remote.uses.claim("blobs", _key(digest))
        try:
            if (size := self._local.size(digest)) is not None:
                self._send(digest, self._layout.blob(digest), size)
                return True
        except DamagedError:
            self._remove(digest)
        except FileNotFoundError:  # evicted just now
            pass
        return self._objects.head(_name(digest)) is not None

    def _send(self, digest: str, path: Path, size: int) -> None:
        self._remote.uses.claim("blobs", _key(digest))
        transfers.upload(self._objects, _name(digest), path, FileDigest(size=size, sha256=_key(digest)))

    def _fetch(self, digest: str) -> Path:
        path = self._layout.blob(digest)
        with self._store.locks.fetching(_key(digest)):
            if path.exists():
                return path
            if (found := self._objects.head(_name(digest))) is None:
                raise missing_blobs([digest])
            expected = FileDigest(size=found.size, sha256=_key(digest))
            with room_for(self._store, found.size), durable.private_folder(self._layout) as folder:
                if not transfers.download(self._objects, found.name, folder / path.name, expected):
                    _log.warning("The upload %s in the bucket is damaged. It is removed, and asked for again.", digest)
                    self._objects.delete(found.name)
                    raise missing_blobs([digest])
                durable.sync(folder / path.name)
                durable.move_in(folder / path.name, path)
                self._local.touch(digest, hold=True)  # so that the room for the next is not made at its cost
        return path


class _Paths(Mapping[str, Path]):
    def __init__(self, digests: list[str], find: Callable[[str], Path]) -> None:
        self._digests = dict.fromkeys(digests)
        self._find = find

    def __getitem__(self, digest: str) -> Path:
        if digest not in self._digests:
            raise KeyError(digest)
        return self._find(digest)

    def __iter__(self) -> Iterator[str]:
        return iter(self._digests)

    def __len__(self) -> int:
        return len(self._digests)


def _key(digest: str) -> str:
    return checked_key(digest.removeprefix("sha256:"))


def _name(digest: str) -> str:
    return sharded("blobs", _key(digest))
