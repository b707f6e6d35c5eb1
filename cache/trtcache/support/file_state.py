"""Detecting that a file has changed, without reading it."""

import os
from collections.abc import Iterable
from pathlib import Path

FileState = tuple[int, int, int, int]
# File times move in ticks of up to 10 ms, so a file that is younger than this could change again and keep its state.
SETTLED_NS = 20_000_000


def state_of(status: os.stat_result) -> FileState:
    """Values of which one changes whenever the file does. They include ctime, because mtime can be set back."""
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def state_at(path: Path | str) -> FileState | None:
    """The state of a file or folder, or None if there is none."""
    try:
        return state_of(os.stat(path))  # noqa: PTH116  (Making a Path takes longer than the call.)
    except (FileNotFoundError, NotADirectoryError):
        return None


class Watch:
    """The states of the files that a value was computed from, including the files that were absent."""

    __slots__ = ("_absent", "_present")

    def __init__(self, present: Iterable[tuple[str, FileState]] = (), absent: Iterable[str] = ()) -> None:
        self._present, self._absent = tuple(present), tuple(absent)

    @classmethod
    def since(cls, started_ns: int, paths: Iterable[Path]) -> "Watch | None":
        """Watch files that were read after `started_ns`. Returns None if one may have changed since that time."""
        present, absent = [], []
        for path in paths:
            nearest = path
            while (state := state_at(nearest)) is None:  # A recent removal shows in the time of the parent folder.
                nearest = nearest.parent
            if state[-1] >= started_ns - SETTLED_NS:
                return None
            if nearest is path:
                present.append((str(path), state))
            else:
                absent.append(str(path))
        return cls(present, absent)

    def holds(self) -> bool:
        """Whether no watched file has changed, gone or appeared."""
        try:
            for place, (path, state) in enumerate(self._present):
                if state_of(os.stat(path) if place else _revalidated_status(path)) != state:  # noqa: PTH116
                    return False
        except OSError:
            return False
        for path in self._absent:  # noqa: SIM110  (A generator would take longer than the calls.)
            if os.access(path, os.F_OK):
                return False
        return True

    def __len__(self) -> int:
        return len(self._present) + len(self._absent)


def _revalidated_status(path: str) -> os.stat_result:
    """Unlike a stat, an open makes an NFS client ask its server. That is done for the first file of each watch."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)
