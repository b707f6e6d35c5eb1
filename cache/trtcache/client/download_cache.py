"""The client's local copies of engines, which save downloads and let a node start while the server is down.

`engines/<sha256>` holds an engine, which is hashed on every use. `answers/` holds the record that the server last gave
for each key, alias and build request, and `attestations/` the signatures that were verified for them. The folder is
optional: if it cannot be written, the client keeps no copies.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from trtcache.client.files import copy_and_hash, replacing
from trtcache.record import EngineFile, Record
from trtcache.support.checksums import ChecksummedModel, DamagedError

_MAX_RECORDS = 2000

_log = logging.getLogger("trtcache.client")


class _SavedRecord(ChecksummedModel):
    question: str  # The text that identifies the request.
    record: Record


class DownloadCache:
    def __init__(self, folder: Path, max_size: int) -> None:
        self._folder = folder
        self._max_size = max_size

    def saved_record(self, request: str) -> Record | None:
        """Return the server's last record for a request, provided that there is a copy of its engine."""
        record = self._read_record(request)
        return record if record and record.engine and self.has(record.engine) else None

    def save_record(self, request: str, record: Record) -> None:
        if not (record.engine and self.can_keep(record.engine)):
            self.drop_record(request)
            return
        path = self._record_path(request)
        try:
            with replacing(path) as file:
                file.write(_SavedRecord(question=request, record=record).dump())
            for old, _ in _newest_first(path.parent)[_MAX_RECORDS:]:
                old.unlink(missing_ok=True)
        except OSError:
            self.drop_record(request)  # The record saved earlier is out of date, and must not be used.

    def drop_record(self, request: str) -> None:
        with suppress(OSError):
            self._record_path(request).unlink()

    def saved_attestation(self, request: str) -> bytes | None:
        with suppress(OSError):
            return self._attestation_path(request).read_bytes() if self._max_size else None
        return None

    def save_attestation(self, request: str, data: bytes) -> None:
        if self._max_size:
            with suppress(OSError):  # An older attestation that stays is refused, as it does not fit its record.
                with replacing(path := self._attestation_path(request)) as file:
                    file.write(data)
                for old, _ in _newest_first(path.parent)[2 * _MAX_RECORDS :]:
                    old.unlink(missing_ok=True)

    def can_keep(self, engine: EngineFile) -> bool:
        return engine.kept and 0 < engine.size <= self._max_size

    def has(self, engine: EngineFile) -> bool:
        return self.can_keep(engine) and os.path.isfile(self._path(engine))  # noqa: PTH113  (Path.is_file can raise)

    def add(self, engine: EngineFile, download: Callable[[BinaryIO], object]) -> None:
        """Make a copy. `download` gets a file with whatever an interrupted download left, and must complete it.

        A lock makes processes that start together download the engine only once.
        """
        path = self._path(engine)
        partial = path.with_suffix(".part")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "locks" / engine.sha256[:2]):
                if not path.exists():
                    with partial.open("a+b") as file:
                        download(file)
                        os.fsync(file.fileno())
                    partial.replace(path)
        except OSError as error:
            _log.warning("No copy of the engine is kept in %s: %s", self._folder, error)
            with suppress(OSError):
                partial.unlink()
        finally:
            self._evict(keep=path)

    def copy_to(self, engine: EngineFile, target: BinaryIO) -> bool:
        """Write the engine to `target`. If the copy is missing or damaged, leave `target` empty and return False."""
        path = self._path(engine)
        try:
            source = path.open("rb")
        except OSError:
            return False
        with source:
            is_valid = copy_and_hash(source, target) == engine.sha256
        with suppress(OSError):
            os.utime(path) if is_valid else path.unlink()
        if not is_valid:
            _log.warning("The local copy %s was damaged, and is dropped.", path)
            target.seek(0)
            target.truncate()
        return is_valid

    def _evict(self, keep: Path) -> None:
        """Remove the least recently used copies until the rest fit. An unfinished download evicts no copy."""
        with suppress(OSError):
            found = _newest_first(self._folder / "engines")
            found.sort(key=lambda it: (it[0] != keep, it[0].suffix == ".part" and it[0].stem == keep.name))
            total = 0
            for path, size in found:
                if (total := total + size) > self._max_size:
                    path.unlink(missing_ok=True)

    def _read_record(self, request: str) -> Record | None:
        try:
            answer = _SavedRecord.load(self._record_path(request).read_bytes())
        except (OSError, DamagedError):
            return None
        return answer.record if answer.question == request else None

    def _record_path(self, request: str) -> Path:
        return self._folder / "answers" / hashlib.sha256(request.encode(errors="backslashreplace")).hexdigest()

    def _attestation_path(self, request: str) -> Path:
        return self._folder / "attestations" / self._record_path(request).name

    def _path(self, engine: EngineFile) -> Path:
        return self._folder / "engines" / bytes.fromhex(engine.sha256).hex()  # A server cannot smuggle in a path.


def _newest_first(folder: Path) -> list[tuple[Path, int]]:
    found = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            status = path.stat()
            found.append((status.st_mtime_ns, path, status.st_size))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]
