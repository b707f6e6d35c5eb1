"""A SQLite file whose contents can be derived again. If it is lost or damaged, it is rebuilt.

While its disk is full or failing, a copy in memory is used, because hits must go on and `prune` must be able to make
room.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from trtcache.errors import UnavailableError
from trtcache.support.file_lock import Lock
from trtcache.support.retry import Backoff, retry

_Result = TypeVar("_Result")

_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_TOOBIG,
)
_DISK_FAULTS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
# A damaged length field can make SQLite allocate too much, which raises MemoryError.
_FAULTS = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)
_ATTEMPTS = 3
_BUSY_SECONDS = 30
_RETRY_DISK_SECONDS = 30
_REMEDY = "Check the disk; on a network filesystem set TRTCACHE_INDEX_DIR to a local folder."

_log = logging.getLogger(__name__)


class Database:
    def __init__(self, path: Path, lock: Lock, version: int, fill: Callable[[sqlite3.Connection], None]) -> None:
        self._path = path
        self._lock = lock
        self._version = version
        self._fill = fill
        self._mutex = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._memory_copy: sqlite3.Connection | None = None
        self._disk_failed_at = 0.0

    def close(self) -> None:
        with self._mutex:
            self._disconnect()
            self._drop_memory_copy()

    def write(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        def exclusively(connection: sqlite3.Connection) -> _Result:
            connection.execute("BEGIN IMMEDIATE")
            return work(connection)

        return self.read(exclusively)

    def read(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        """Run `work`, again after a rebuild if need be. It can report damage by raising sqlite3.DatabaseError."""
        with self._mutex:
            attempts = 0
            while True:
                try:
                    with self._connect() as connection:
                        return work(connection)
                except _FAULTS as error:
                    if (attempts := attempts + 1) == _ATTEMPTS or not self._recover_from(error):
                        self._disconnect()
                        raise UnavailableError(f"The index {self._path} cannot be used: {error}. {_REMEDY}") from error

    def _recover_from(self, error: Exception) -> bool:
        self._drop_memory_copy()
        if _code(error) in _DISK_FAULTS:
            _log.warning("The index %s is kept in memory until it can be written: %s. %s", self._path, error, _REMEDY)
            self._memory_copy, self._disk_failed_at = self._copy_to_memory(), time.monotonic()
            self._disconnect()
        elif _code(error) in _DAMAGE:
            _log.warning("The index is damaged (%s), and is rebuilt from the files.", error)
            self._disconnect()
            with self._lock:
                if self._inode == self._current_inode():  # Otherwise another process has replaced the file.
                    self._unlink("", "-wal", "-shm")
        else:
            return False
        return True

    def _copy_to_memory(self) -> sqlite3.Connection:
        copy = sqlite3.connect(":memory:", check_same_thread=False)
        if self._connection is not None:
            with suppress(*_FAULTS):  # A failed copy is harmless, since the index is then rebuilt from the manifests.
                self._connection.backup(copy)
        return copy

    def _connect(self) -> sqlite3.Connection:
        if self._memory_copy is None or self._has_disk_recovered():
            self._drop_memory_copy()
            return self._connect_to_file()
        self._fill_if_new(self._memory_copy)
        return self._memory_copy

    def _has_disk_recovered(self) -> bool:
        if time.monotonic() < self._disk_failed_at + _RETRY_DISK_SECONDS:
            return False
        try:
            self._connect_to_file().execute(f"PRAGMA user_version = {self._version}")  # Any write tests the disk.
        except _FAULTS as error:
            self._disconnect()
            self._disk_failed_at = time.monotonic()
            return _code(error) not in _DISK_FAULTS
        return True

    def _connect_to_file(self) -> sqlite3.Connection:
        # Another inode means that the file was deleted or rebuilt under this connection.
        if self._connection is not None and self._inode == self._current_inode():
            return self._connection
        self._disconnect()
        with self._lock:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._current_inode() is None:
                self._unlink("-wal", "-shm")
            self._connection = connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, check_same_thread=False)
            self._inode = self._current_inode()
            try:
                _turn_wal_on(connection)
                connection.execute("PRAGMA synchronous = NORMAL")
                self._fill_if_new(connection)
            except BaseException:
                self._disconnect()
                raise
        return connection

    def _fill_if_new(self, connection: sqlite3.Connection) -> None:
        def is_current() -> bool:
            return bool(connection.execute("PRAGMA user_version").fetchone()[0] == self._version)

        if not is_current():
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                if not is_current():  # Without working locks, another process may have been first.
                    self._fill(connection)
                    connection.execute(f"PRAGMA user_version = {self._version}")

    def _current_inode(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except FileNotFoundError:
            return None

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _drop_memory_copy(self) -> None:
        if self._memory_copy is not None:
            self._memory_copy.close()
            self._memory_copy = None

    def _unlink(self, *suffixes: str) -> None:
        for suffix in suffixes:
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)


def _turn_wal_on(connection: sqlite3.Connection) -> None:
    """SQLite does not wait for a busy file in this statement, and without working locks two processes can run it."""
    retry(
        lambda: connection.execute("PRAGMA journal_mode = WAL"),
        lambda error: _code(error) == sqlite3.SQLITE_BUSY,
        Backoff(0.01, 0.01),
        _BUSY_SECONDS,
    )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
