"""Uploaded models and data, which are stored as blobs under their SHA-256.

A blob's modification time is its last use. While it is held for a request that is about to come, that time lies in the
future.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trtcache.errors import BlobMissingError, UnavailableError, listed
from trtcache.store.directory import Directory
from trtcache.store.disk.items import is_file_intact
from trtcache.store.job import Job
from trtcache.store.names import blob_key
from trtcache.store.upkeep.space import Reservation, Space
from trtcache.support import durable
from trtcache.support.checksums import DamagedError
from trtcache.support.hashing_writer import HashingWriter

if TYPE_CHECKING:  # Importing the tier loads boto3, which is optional.
    from trtcache.store.bucket.tier import BucketTier

_COPY_BYTES = 4 << 20
_HOLD_NS = 3600 * 10**9


def missing_blobs(missing: list[str]) -> BlobMissingError:
    detail = f"The service does not have {listed(missing)}. Upload each, and repeat the request."
    return BlobMissingError(detail, missing=missing, remedy="upload")


class Upload:
    """A file that is arriving. It is hashed as it is written, and `close` removes it unless it was kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.replaces_damage = False
        self._file = path.open("xb")
        self._writer = HashingWriter(self._file)

    @property
    def size(self) -> int:
        return self._writer.size

    def write(self, data: bytes | memoryview) -> None:
        self._writer.write(data)

    def copy_from(self, source: Path) -> None:
        with source.open("rb") as file:
            while chunk := file.read(_COPY_BYTES):
                self.write(chunk)

    def finish(self) -> str:
        """Close the file, and return its digest. This can be called again."""
        self._file.close()
        return f"sha256:{self._writer.digest().sha256}"

    def sync(self) -> None:
        self._writer.wait()
        durable.sync(self.path)

    def close(self) -> None:
        with suppress(OSError):  # On a full disk, the last flush fails too.
            self._file.close()
        self.path.unlink(missing_ok=True)


class Uploads:
    def __init__(self, directory: Directory, space: Space, tier: "BucketTier | None") -> None:
        self._directory = directory
        self._layout = directory.layout
        self._space = space
        self._tier = tier

    def reserve(self) -> Reservation:
        """An empty reservation of room, which the caller grows before writing uploads and closes afterwards."""
        return Reservation(self._directory, self._space)

    def begin(self) -> Upload:
        return Upload(self._layout.scratch.new_path())

    def put(self, upload: Upload) -> bool:
        """Store an upload, and hold it for a request that is about to come. Returns whether it is new."""
        self.prepare(upload)
        with self._directory.locks.space():
            is_new = self._keep(upload, hold=True) is not None
        if self._tier:
            self._tier.items.share("blobs", blob_key(upload.finish()))
        return is_new

    def keep_after_hit(self, upload: Upload) -> None:
        """Store an upload that came with a hit. It is sent to a bucket only when a later request relies on it."""
        self._keep(upload)

    @contextmanager
    def accepting_job(
        self, key: str, digests: list[str], uploads: Mapping[str, Upload], check_queue: Callable[[], object]
    ) -> Iterator[dict[str, int]]:
        """Store a request's files for the job that the block adds. Nothing can be evicted before the block ends.

        Yields the job's `new_blobs`. If `check_queue` raises, nothing is stored.
        """
        for upload in uploads.values():
            self.prepare(upload)
        with self._directory.locks.space():
            check_queue()
            self.paths(digests, uploads)
            new_blobs: dict[str, int] = {}
            try:
                for digest in digests:
                    if digest not in uploads:
                        self.touch(digest)
                    elif (stored_at := self._keep(uploads[digest])) is not None:
                        new_blobs[digest] = stored_at
                with self._directory.locks.changing(key):
                    yield new_blobs
            except OSError:
                self.drop(new_blobs)
                raise

    def prepare(self, upload: Upload) -> None:
        """Do the slow part of storing an upload, so that no lock is held for it: sync it, and send it to the bucket."""
        digest = upload.finish()
        if self._tier:
            try:
                with self._directory.locks.fetching(blob_key(digest)):  # Of equal requests, only the first sends it.
                    self._tier.items.send_blob("blobs", blob_key(digest), upload.path)
            except DamagedError:
                raise UnavailableError("The upload was damaged on this node's disk. Check that, and retry.") from None
        was_there = self._local_size(digest) is not None
        if not self.is_intact(digest):
            upload.replaces_damage = was_there
            upload.sync()

    def size(self, digest: str) -> int | None:
        size = self._local_size(digest)
        return self._tier.items.blob_size("blobs", blob_key(digest)) if size is None and self._tier else size

    def is_intact(self, digest: str) -> bool:
        with suppress(FileNotFoundError):
            return is_file_intact("blobs", self._layout.blob(digest))
        return False

    def touch(self, digest: str, *, hold: bool = False) -> bool:
        """Record a use of a blob, and return whether it exists. `hold` keeps it for a request that is about to come."""
        is_here = self._touch(digest, hold=hold)
        return self._tier.items.share("blobs", blob_key(digest)) if self._tier and (hold or not is_here) else is_here

    def path(self, digest: str) -> Path:
        return self.paths([digest])[digest]

    def paths(self, digests: list[str], uploads: Mapping[str, Upload] | None = None) -> Mapping[str, Path]:
        """The path of each digest, among a request's own uploads or in the store. Raises BlobMissingError.

        A blob that only the bucket has is fetched when its path is first asked for.
        """
        arrived = {digest: upload.path for digest, upload in (uploads or {}).items()}
        if missing := [digest for digest in digests if digest not in arrived and not self._has(digest)]:
            for digest in digests:  # Otherwise these could be evicted to make room for the missing ones.
                self.touch(digest, hold=True)
            raise missing_blobs(missing)
        return _LazyPaths(digests, lambda digest: arrived.get(digest) or self._local_path(digest))

    def verify(self, digests: list[str]) -> None:
        """Hash blobs again. Damaged ones are removed, and BlobMissingError asks for them."""
        for digest, path in self.paths(digests).items():
            with suppress(FileNotFoundError):
                before = path.stat()
                if not self.is_intact(digest) and os.path.samestat(before, path.stat()):  # An upload may replace it.
                    self._remove(digest)
        self.paths(digests)

    def drop(self, new_blobs: Mapping[str, int], *, ending: Job | None = None) -> None:
        """Remove the blobs that came with a failed request, unless something else has used them or needs them."""
        with self._directory.locks.space():
            others = [it for it in self._directory.jobs.active() if it.id != (ending and ending.id)]
            needed = {digest for other in others for digest in other.digests()}
            for digest, stored_at in new_blobs.items():
                with suppress(FileNotFoundError):
                    if digest not in needed and self._layout.blob(digest).stat().st_mtime_ns == stored_at:
                        self._remove(digest)

    def _keep(self, upload: Upload, *, hold: bool = False) -> int | None:
        """Move an upload into the store. Returns its modification time if it is new."""
        digest = upload.finish()
        if not upload.replaces_damage and self._local_size(digest) == upload.size and self._touch(digest, hold=hold):
            durable.sync(self._layout.blob(digest).parent)  # The first uploader may have been killed before its sync.
            return None
        durable.set_time(upload.path, time.time_ns() + hold * _HOLD_NS)
        upload.sync()
        stored_at = upload.path.stat().st_mtime_ns
        try:
            durable.move_in(upload.path, self._layout.blob(digest))
        finally:
            self._directory.inventory.refresh("blobs", blob_key(digest))
        return stored_at

    def _has(self, digest: str) -> bool:
        """Whether a job could rely on the blob. With a bucket, it must be there, so a local blob is sent first."""
        return self._tier.items.share("blobs", blob_key(digest)) if self._tier else self._local_size(digest) is not None

    def _local_path(self, digest: str) -> Path:
        # A fetched blob is held, so that it is not evicted to make room for the request's next one.
        if self._tier and not self._tier.items.fetch_blob(
            "blobs", blob_key(digest), lambda: self._touch(digest, hold=True)
        ):
            raise missing_blobs([digest])
        return self._layout.blob(digest)

    def _local_size(self, digest: str) -> int | None:
        try:
            return self._layout.blob(digest).stat().st_size
        except FileNotFoundError:
            return None

    def _touch(self, digest: str, *, hold: bool) -> bool:
        try:
            durable.set_time(self._layout.blob(digest), time.time_ns() + hold * _HOLD_NS)
        except FileNotFoundError:
            return False
        self._directory.inventory.refresh("blobs", blob_key(digest))
        return True

    def _remove(self, digest: str) -> None:
        self._layout.blob(digest).unlink(missing_ok=True)
        self._directory.inventory.refresh("blobs", blob_key(digest))


class _LazyPaths(Mapping[str, Path]):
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
