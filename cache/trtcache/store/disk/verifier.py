"""Opening files only if they match their digests."""

import errno
import hashlib
import os
import threading
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from trtcache.support.checksums import DamagedError, FileDigest
from trtcache.support.file_state import FileState, state_of

_MAX_REMEMBERED = 100_000


class Verifier:
    """Each process hashes an unchanged file only once, even when many threads open it at the same time."""

    def __init__(self) -> None:
        self._verified: set[tuple[str, FileState]] = set()
        self._hashing: dict[str, threading.Lock] = {}

    def open(self, path: Path, expected: FileDigest, *, reread: bool = False) -> BinaryIO:
        """Open a file, or raise DamagedError. `reread` hashes it even if it seems unchanged."""
        file = path.open("rb")
        try:
            status = os.fstat(file.fileno())
            identity = expected.sha256, state_of(status)
            if status.st_size != expected.size:
                raise DamagedError(f"{path.name} has {status.st_size} bytes, not {expected.size}")
            if reread:
                self._verified.discard(identity)
            if identity not in self._verified:
                self._check(file, identity, path.name)
        except BaseException as error:
            file.close()
            if reread and isinstance(error, OSError) and error.errno == errno.EIO:
                raise DamagedError("the disk cannot read it") from error
            raise
        return file

    def trust(self, path: Path, digest: FileDigest) -> None:
        """Record a file as verified, because it was hashed while it was written."""
        self._remember((digest.sha256, state_of(path.stat())))

    def _check(self, file: BufferedReader, identity: tuple[str, FileState], name: str) -> None:
        sha256 = identity[0]
        try:
            with self._hashing.setdefault(sha256, threading.Lock()):
                if identity not in self._verified:
                    if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                        raise DamagedError(f"{name} does not match its digest")
                    self._remember(identity)
                    file.seek(0)
        finally:
            self._hashing.pop(sha256, None)

    def _remember(self, identity: tuple[str, FileState]) -> None:
        if len(self._verified) >= _MAX_REMEMBERED:
            self._verified.clear()
        self._verified.add(identity)
