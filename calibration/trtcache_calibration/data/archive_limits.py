"""How many files a zip may hold, and how far it may expand."""

import zipfile
from collections.abc import Sequence
from typing import IO, Any, cast

from trtcache.errors import InvalidCalibrationError, TooLargeError

MAX_FILES = 200_000
MAX_DIRECTORY_BYTES = 64 << 20
# Masks and padding compress a thousandfold, so the ratio holds only beyond a size that is harmless.
MAX_RATIO = 100
FREE_BYTES = 4 << 30

_ENTRY_SIGNATURE = b"PK\x01\x02"
_FEWER = "A few hundred samples will do."


class Expansion:
    """The files of one upload, those of the zips in it included. zipfile gives no more than a file's stated size."""

    def __init__(self, subject: str, size: int) -> None:
        self._subject, self._size = subject, size
        self._files = self._bytes = 0

    def add(self, entries: Sequence[zipfile.ZipInfo]) -> None:
        self._files += len(entries)
        self._bytes += sum(entry.file_size for entry in entries)
        _check_files(self._files, self._subject)
        if self._bytes > (limit := max(FREE_BYTES, MAX_RATIO * self._size)):
            raise TooLargeError(
                f"{self._subject} expands from {self._size:,} to at least {self._bytes:,} bytes; the limit is "
                f"{limit:,}. Give fewer samples, or store them without compression."
            )


def read_directory(stream: IO[bytes], subject: str) -> zipfile.ZipFile:
    watched = _DirectoryWatch(stream, subject)
    archive = zipfile.ZipFile(cast(IO[bytes], watched))
    archive.fp = stream
    return archive


class _DirectoryWatch:
    """zipfile reads the directory in one piece, and makes an object of each entry before it tells their number."""

    def __init__(self, stream: IO[bytes], subject: str) -> None:
        self._stream, self._subject = stream, subject

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def read(self, size: int = -1) -> bytes:
        if size > MAX_DIRECTORY_BYTES:
            raise TooLargeError(
                f"{self._subject} has a list of files of {size:,} bytes; the limit is {MAX_DIRECTORY_BYTES:,}. {_FEWER}"
            )
        data = self._stream.read(size)
        if data.startswith(_ENTRY_SIGNATURE):
            _check_files(data.count(_ENTRY_SIGNATURE), self._subject)
        return data


def _check_files(count: int, subject: str) -> None:
    if count > MAX_FILES:
        raise InvalidCalibrationError(f"{subject} holds at least {count:,} files; the limit is {MAX_FILES:,}. {_FEWER}")
