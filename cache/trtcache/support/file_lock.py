"""Locks between threads and processes. The kernel releases them when their holder dies.

They are plain `flock` calls, because the usual libraries poll while they wait, and fail on a filesystem without locks.
On such a filesystem, these locks keep only the threads of one process apart.
"""

import errno
import fcntl
import functools
import logging
import os
import threading
from pathlib import Path

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_log = logging.getLogger(__name__)


class Lock:
    """An exclusive lock that the thread that holds it may take again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mutex = threading.RLock()
        self._depth = 0
        self._descriptor = -1

    def __enter__(self) -> None:
        self._mutex.acquire()
        try:
            if self._depth == 0:
                self._descriptor = _open_locked(self._path, fcntl.LOCK_EX)
        except BaseException:
            self._mutex.release()
            raise
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            os.close(self._descriptor)
        self._mutex.release()


def try_lock(path: Path, *, shared: bool = False) -> int | None:
    """Take a lock without waiting. Returns the descriptor that holds it until closed, or None if it is taken."""
    try:
        return _open_locked(path, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def _open_locked(path: Path, operation: int) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, operation)
    except BaseException as error:
        if isinstance(error, OSError) and error.errno in _NO_LOCKS:
            _warn_once(path.parent)
            return descriptor
        os.close(descriptor)
        raise
    return descriptor


@functools.cache
def _warn_once(folder: Path) -> None:
    _log.warning("The filesystem of %s has no locks, so equal requests to several processes may each build.", folder)
