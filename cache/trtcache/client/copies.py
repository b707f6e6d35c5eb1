"""What a client keeps, so that a node starts while the service is down.

`engines/<sha256>` holds bytes, which are hashed on every use. `answers/` holds the service's last record for each key,
alias and request. Nothing here is needed: a folder that cannot be written costs only the copy.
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

_MAX_ANSWERS = 2000

_log = logging.getLogger("trtcache.client")


class _Answer(ChecksummedModel):
    question: str
    record: Record


class Copies:
    def __init__(self, folder: Path, max_size: int) -> None:
        self._folder = folder
        self._max_size = max_size

    def recall(self, question: str) -> Record | None:
        """The last answer, if its engine is here too."""
        record = self._answer(question)
        return record if record and record.engine and self.has(record.engine) else None

    def remember(self, question: str, record: Record) -> None:
        if not (record.engine and self.takes(record.engine)):
            self.forget(question)
            return
        path = self._answer_path(question)
        try:
            with replacing(path) as file:
                file.write(_Answer(question=question, record=record).dump())
            for old, _ in _newest_first(path.parent)[_MAX_ANSWERS:]:
                old.unlink(missing_ok=True)
        except OSError:
            self.forget(question)  # an older answer is now known to be wrong

    def forget(self, question: str) -> None:
        with suppress(OSError):
            self._answer_path(question).unlink()

    def takes(self, engine: EngineFile) -> bool:
        return engine.kept and 0 < engine.size <= self._max_size

    def has(self, engine: EngineFile) -> bool:
        return self.takes(engine) and os.path.isfile(self._path(engine))  # noqa: PTH113  (this one never raises)

    def add(self, engine: EngineFile, complete: Callable[[BinaryIO], object]) -> None:
        """`complete` gets what an earlier download left. Processes that start together download once."""
        path = self._path(engine)
        partial = path.with_suffix(".part")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "locks" / engine.sha256[:2]):
                if not path.exists():
                    with partial.open("a+b") as file:
                        complete(file)
                        os.fsync(file.fileno())
                    partial.replace(path)
        except OSError as error:
            _log.warning("No copy of the engine is kept in %s: %s", self._folder, error)
            with suppress(OSError):
                partial.unlink()
        finally:
            self._trim(spared=path)

    def copy_to(self, engine: EngineFile, target: BinaryIO) -> bool:
        """False, with `target` left empty, if there is no sound copy."""
        path = self._path(engine)
        try:
            source = path.open("rb")
        except OSError:
            return False
        with source:
            is_sound = copy_and_hash(source, target) == engine.sha256
        with suppress(OSError):
            os.utime(path) if is_sound else path.unlink()
        if not is_sound:
            _log.warning("The local copy %s was damaged, and is dropped.", path)
            target.seek(0)
            target.truncate()
        return is_sound

    def _trim(self, spared: Path) -> None:
        """The least lately used go first, but only once their successor is whole."""
        with suppress(OSError):
            found = _newest_first(self._folder / "engines")
            found.sort(key=lambda it: (it[0] != spared, it[0].suffix == ".part" and it[0].stem == spared.name))
            total = 0
            for path, size in found:
                if (total := total + size) > self._max_size:
                    path.unlink(missing_ok=True)

    def _answer(self, question: str) -> Record | None:
        try:
            answer = _Answer.load(self._answer_path(question).read_bytes())
        except (OSError, DamagedError):
            return None
        return answer.record if answer.question == question else None

    def _answer_path(self, question: str) -> Path:
        return self._folder / "answers" / hashlib.sha256(question.encode(errors="backslashreplace")).hexdigest()

    def _path(self, engine: EngineFile) -> Path:
        return self._folder / "engines" / bytes.fromhex(engine.sha256).hex()  # the service's word is no path


def _newest_first(folder: Path) -> list[tuple[Path, int]]:
    found = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            status = path.stat()
            found.append((status.st_mtime_ns, path, status.st_size))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]
