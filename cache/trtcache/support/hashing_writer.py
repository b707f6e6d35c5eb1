"""Writing a large file while other threads hash it and flush it to the disk."""

import hashlib
import os
from concurrent.futures import Future
from typing import BinaryIO

from trtcache.support.background import background_threads
from trtcache.support.checksums import FileDigest

_STEP_BYTES = 8 << 20
_WORTH_A_THREAD = 1 << 20

# The pools are separate, so that a slow disk does not delay hashing.
_hashers = background_threads("hash")
_flushers = background_threads("flush")


class HashingWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        self.size = 0
        self._flushed = 0
        self._flushing: Future[None] | None = None

    def write(self, data: bytes | memoryview) -> None:
        if len(data) < _WORTH_A_THREAD:
            self._write(memoryview(data))
            self._hash.update(data)
            return
        hashing = _hashers.submit(self._hash.update, data)
        try:
            self._write(memoryview(data))
        finally:
            hashing.result()

    def digest(self) -> FileDigest:
        return FileDigest(size=self.size, sha256=self._hash.hexdigest())

    def wait(self) -> None:
        """Wait for the last flush, and raise its error. A later fsync would not report that error again."""
        if self._flushing:
            self._flushing.result()

    def _write(self, data: memoryview) -> None:
        for start in range(0, len(data), _STEP_BYTES):
            self.size += self._file.write(data[start : start + _STEP_BYTES])
            if self.size - self._flushed >= _STEP_BYTES and (self._flushing is None or self._flushing.done()):
                self.wait()
                self._flushed = self.size
                self._flushing = _flushers.submit(_flush, os.dup(self._file.fileno()))


def _flush(descriptor: int) -> None:
    try:
        os.fdatasync(descriptor)
    finally:
        os.close(descriptor)
