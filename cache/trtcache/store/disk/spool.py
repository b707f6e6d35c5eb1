"""The spool: a temporary folder where engines that are not to be kept wait ten minutes for their download."""

import errno
import hashlib
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from trtcache.errors import CacheFullError, UnavailableError

LIFETIME_SECONDS = 600


class Spool:
    def __init__(self, cache_dir: Path) -> None:
        # The name comes from the cache directory, so that all processes that share that directory find the folder.
        name = hashlib.sha256(os.fsencode(cache_dir.resolve())).hexdigest()[:16]
        self.folder = Path(tempfile.gettempdir(), f"trtcache-spool-{os.getuid()}-{name}")

    def put(self, key: str, sha256: str, engine: Path) -> None:
        try:
            self._put(key, sha256, engine)
        except OSError as error:  # The spool may be on another disk than the cache.
            raise (CacheFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UnavailableError)(
                f"The engine cannot be put in the spool {self.folder}: {error.strerror}. Check that disk, or set "
                "TMPDIR to another."
            ) from error

    def _put(self, key: str, sha256: str, engine: Path) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if not self._is_ours():
            raise UnavailableError(f"The spool {self.folder} belongs to another user. Remove it, or set TMPDIR.")
        path = self.folder / f"{key}-{sha256}"
        partial = path.with_suffix(f".{os.getpid()}.partial")
        try:
            shutil.move(engine, partial)
            partial.touch()
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)

    def find(self, key: str, sha256: str) -> Path | None:
        path = self.folder / f"{key}-{sha256}"
        with suppress(FileNotFoundError):
            if self._is_ours() and not _has_expired(path):
                return path
        return None

    def discard(self, key: str) -> None:
        for path in self._files(f"{key}-*"):
            path.unlink(missing_ok=True)

    def expired(self) -> list[Path]:
        found = []
        for path in self._files("*"):
            with suppress(FileNotFoundError):
                if _has_expired(path):
                    found.append(path)
        return found

    def _files(self, pattern: str) -> list[Path]:
        return list(self.folder.glob(pattern)) if self._is_ours() else []

    def _is_ours(self) -> bool:
        """Whether this user owns the folder. Anyone can create a folder or link of its name in the shared /tmp."""
        try:
            state = self.folder.lstat()
        except FileNotFoundError:
            return False
        return stat.S_ISDIR(state.st_mode) and state.st_uid == os.getuid()


def _has_expired(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > LIFETIME_SECONDS
