"""Uploading and downloading large files in parts, in constant memory, and verifying them in both directions."""

import hashlib
from pathlib import Path
from typing import BinaryIO

from boto3.s3.transfer import TransferConfig

from trtcache.store.bucket.objects import Objects
from trtcache.support.checksums import DamagedError, FileDigest
from trtcache.support.hashing_writer import HashingWriter

_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000  # This is S3's limit.
_PARTS_AT_ONCE = 4
_READ_BYTES = 1 << 20
_SMALL_BYTES = 1 << 20


def upload(objects: Objects, name: str, path: Path, digest: FileDigest) -> None:
    """Upload a file unless the object exists, which is safe if `name` contains the digest. Raises DamagedError."""
    if (found := objects.head(name)) is None or found.size != digest.size:
        overwrite(objects, name, path, digest)


def overwrite(objects: Objects, name: str, path: Path, digest: FileDigest) -> None:
    """Upload a file. Raises DamagedError if it does not match its digest."""
    with path.open("rb") as file:
        source = _CheckedSource(file, path.name, digest)
        if digest.size <= _SMALL_BYTES:
            objects.put(name, source.read(_SMALL_BYTES + 1))
            return
        with objects.translating_errors():
            objects.transfer_client.upload_fileobj(source, **objects.address(name), Config=_config(digest.size))


def download(objects: Objects, name: str, path: Path, digest: FileDigest) -> bool:
    """Download and verify an object. Returns False if it is missing, or arrives with the wrong bytes twice."""
    for _ in range(2):
        if (found := objects.head(name)) is None or found.size != digest.size:
            return False
        with path.open("wb") as file:
            writer = HashingWriter(file)  # The writer cannot seek, so boto3 gives it the parts in order.
            if digest.size <= _SMALL_BYTES:
                writer.write(objects.get(name) or b"")
            else:
                with objects.translating_errors(unless=(404,)):
                    where = objects.address(name)
                    objects.transfer_client.download_fileobj(**where, Fileobj=writer, Config=_config(digest.size))
            writer.wait()
        if writer.digest() == digest:
            return True
    return False


class _CheckedSource:
    """A file that raises at its last read if its digest is wrong, so that the upload never completes."""

    def __init__(self, file: BinaryIO, name: str, digest: FileDigest) -> None:
        self._file, self._name, self._digest = file, name, digest
        self._hash = hashlib.sha256()

    def read(self, amount: int = -1) -> bytes:
        self._hash.update(data := self._file.read(amount))
        has_ended = len(data) != amount or self._file.tell() >= self._digest.size
        if has_ended and self._hash.hexdigest() != self._digest.sha256:
            raise DamagedError(f"{self._name} does not match its digest")
        return data


def _config(size: int) -> TransferConfig:
    part = max(_PART_BYTES, -(-size // _MAX_PARTS))
    config = TransferConfig(
        multipart_threshold=part,
        multipart_chunksize=part,
        max_concurrency=_PARTS_AT_ONCE,
        num_download_attempts=2,
        max_io_queue=8,
        io_chunksize=_READ_BYTES,
        preferred_transfer_client="classic",
    )
    config.max_in_memory_upload_chunks = config.max_in_memory_download_chunks = _PARTS_AT_ONCE
    return config
