"""Uploaded models and data, named by their SHA-256."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trtcache.errors import BlobMissingError, listed
from trtcache.store import durable
from trtcache.store.layout import Layout, OnChange
from trtcache.store.usage import set_time
from trtcache.support.checksums import FileDigest
from trtcache.support.hashing_writer import HashingWriter

_COPY_BYTES = 4 << 20
_HOLD_NS = 3600 * 10**9


def missing_blobs(missing: list[str]) -> BlobMissingError:
    return BlobMissingError(
        f"The service does not have {listed(missing)}. Upload each with PUT /blobs/<digest>, and repeat the request.",
        missing=missing,
    )


class Upload:
    """A file on its way in. It is hashed as it is written, and is gone after `close` unless it was kept."""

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
        self._file.close()
        return f"sha256:{self._writer.digest().sha256}"

    def sync(self) -> None:
        self._writer.wait()
        durable.sync(self.path)

    def close(self) -> None:
        with suppress(OSError):  # on a full disk the last flush fails too
            self._file.close()
        self.path.unlink(missing_ok=True)


class Blobs:
    """A blob's time is that of its last use. While it is held for a request to come, that lies in the future."""

    def __init__(self, layout: Layout, on_change: OnChange) -> None:
        self._layout = layout
        self._on_change = on_change

    def begin(self) -> Upload:
        return Upload(self._layout.temporary())

    def size(self, digest: str) -> int | None:
        try:
            return self._layout.blob(digest).stat().st_size
        except FileNotFoundError:
            return None

    def is_whole(self, digest: str) -> bool:
        try:
            return f"sha256:{FileDigest.of_file(self._layout.blob(digest)).sha256}" == digest
        except FileNotFoundError:
            return False

    def prepare(self, upload: Upload) -> None:
        """The slow part of `keep`, to be done before a lock is taken. It removes nothing that a job may have got."""
        was_there = self.size(digest := upload.finish()) is not None
        if not self.is_whole(digest):
            upload.replaces_damage = was_there
            upload.sync()

    def keep(self, upload: Upload, *, hold: bool = False) -> int | None:
        """Store an upload. If it is new, returns the stamp that `drop_unused` takes."""
        digest = upload.finish()
        if not upload.replaces_damage and self.size(digest) == upload.size and self.touch(digest, hold=hold):
            durable.sync(self._layout.blob(digest).parent)  # whoever moved it in may have been killed before this
            return None
        set_time(upload.path, time.time_ns() + hold * _HOLD_NS)
        upload.sync()
        stamp = upload.path.stat().st_mtime_ns
        try:
            durable.move_in(upload.path, self._layout.blob(digest))
        finally:
            self._changed(digest)
        return stamp

    def touch(self, digest: str, *, hold: bool = False) -> bool:
        """Note a use of the blob, if it is there."""
        try:
            set_time(self._layout.blob(digest), time.time_ns() + hold * _HOLD_NS)
        except FileNotFoundError:
            return False
        self._changed(digest)
        return True

    def paths(self, digests: list[str], uploads: Mapping[str, Path]) -> Mapping[str, Path]:
        """Where each digest's bytes are, among a request's own uploads or in the store."""
        if missing := [digest for digest in digests if digest not in uploads and self.size(digest) is None]:
            raise missing_blobs(missing)
        return {digest: uploads.get(digest) or self._layout.blob(digest) for digest in digests}

    def drop_unused(self, stamps: Mapping[str, int]) -> None:
        """Remove the blobs that nobody has used since `keep` gave these stamps."""
        for digest, stamp in stamps.items():
            with suppress(FileNotFoundError):
                if self._layout.blob(digest).stat().st_mtime_ns == stamp:
                    self._remove(digest)

    def verify(self, digests: list[str]) -> None:
        """Remove those that are damaged, and ask for them again."""
        for digest, path in self.paths(digests, {}).items():
            with suppress(FileNotFoundError):
                before = path.stat()
                if not self.is_whole(digest) and os.path.samestat(before, path.stat()):  # or an upload has mended it
                    self._remove(digest)
        self.paths(digests, {})

    def _remove(self, digest: str) -> None:
        with suppress(FileNotFoundError):
            self._layout.blob(digest).unlink()
            self._changed(digest)

    def _changed(self, digest: str) -> None:
        self._on_change("blobs", digest.removeprefix("sha256:"))
