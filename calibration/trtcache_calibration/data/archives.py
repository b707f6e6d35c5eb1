"""Finds the sample files in zips and folders, and limits their number and size. Zips are never extracted."""

import os
import shutil
import stat
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, Self, cast

from trtcache.errors import InvalidCalibrationError, TooLargeError

Kind = Literal["npy", "zip", "image"]
Opener = Callable[[], AbstractContextManager[IO[bytes]]]
MAX_FILES = 200_000
MAX_DIRECTORY_BYTES = 64 << 20
# Masks and padding compress a thousandfold, so the ratio is enforced only above FREE_BYTES.
MAX_RATIO = 100
FREE_BYTES = 4 << 30

_ENTRY_SIGNATURE = b"PK\x01\x02"
_FEWER = "A few hundred samples will do."

_HEAD_BYTES = 32
_IMAGE_MAGICS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*", b"P5\n", b"P6\n")
# Image formats that cannot be decoded are listed too, so that such samples are refused and not silently skipped.
_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl", ".jp2", ".dng", ".exr"),
}
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "@eadir", "__pycache__"}
_IGNORED_SUFFIXES = {".cache", ".docx", ".xlsx", ".ods", ".odt", ".pt", ".pth"}  # they begin like .npy or .npz files
_UTF8_NAME_FLAG = 0x800
_ENCRYPTED_FLAG = 0x1
# RuntimeError is how zipfile reports features that it lacks.
_STREAM_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class DataFile:
    """A file on disk or in a zip."""

    name: str
    subject: str  # How error messages refer to the file.
    size: int
    opener: Opener

    @classmethod
    def on_disk(cls, path: Path, name: str, subject: str) -> Self:
        return cls(name, subject, path.stat().st_size, lambda: path.open("rb"))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.reporting_damage(), self.opener() as stream:
            yield stream

    @contextmanager
    def reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except _STREAM_ERRORS as error:
            reason = getattr(error, "strerror", None) or str(error) or "it ends early"  # strerror leaves out the path
            raise InvalidCalibrationError(
                f"{self.subject} is truncated or corrupt: {reason}. Save it again."
            ) from error

    def head(self) -> bytes:
        with self.open() as stream:
            return stream.read(_HEAD_BYTES)


class Expansion:
    """Counts the files and uncompressed bytes of one upload, nested zips included, and enforces the limits.

    The sizes in the zip's directory can be trusted, because zipfile never reads past them.
    """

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


def sniff(head: bytes) -> Kind | None:
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    is_bitmap = head.startswith(b"BM") and head[6:10] == bytes(4)
    if head.startswith(_IMAGE_MAGICS) or is_bitmap or head[8:12] == b"WEBP" or head[4:12] == b"ftypavif":
        return "image"
    return None


def data_kind(file: DataFile) -> Kind | None:
    """Return None for a file that holds no samples. A known suffix wins, so a damaged sample is not skipped."""
    path = PurePosixPath(file.name.lower())
    if any(map(_is_system_file, path.parts)) or path.suffix in _IGNORED_SUFFIXES:
        return None
    if path.suffix in _IMAGE_SUFFIXES:
        return "image"
    if path.suffix in (".npy", ".npz"):
        return "zip" if path.suffix == ".npz" else "npy"
    return sniff(file.head())


@contextmanager
def open_members(file: DataFile, owner: str, expansion: Expansion | None = None) -> Iterator[list[DataFile]]:
    """Open a zip and list its files by name. `owner` is how error messages refer to the zip.

    Pass the outer zip's `expansion` for a nested zip, so that the limits cover both.
    """
    with file.open() as stream, read_directory(stream, file.subject) as archive:
        entries = archive.infolist()
        if sum(entry.compress_size for entry in entries) > file.size:
            raise ValueError("its files overlap")
        (expansion or Expansion(file.subject, file.size)).add(entries)
        members: dict[str, DataFile] = {}
        for entry in entries:
            name = _member_name(entry)
            if name.endswith("/"):
                continue
            if name in members:
                raise InvalidCalibrationError(f"{file.subject} holds {name!r} twice. Make the zip afresh.")
            subject = f"File {name!r} in {owner}"
            members[name] = DataFile(name, subject, entry.file_size, partial(_open_member, archive, entry, subject))
        yield [members[name] for name in sorted(members)]


def pack_folder(folder: Path, destination: Path) -> None:
    """Zip a folder's data files so that the same names and contents give the same bytes on any machine."""
    try:
        files = sorted(_data_files(folder, destination.resolve()), key=lambda file: file.name)
    except OSError as error:
        raise InvalidCalibrationError(
            f"Cannot read {str(error.filename)!r}: {error.strerror}. Give a folder whose files can all be read."
        ) from error
    if not files:
        raise InvalidCalibrationError(
            f"The folder {str(folder)!r} holds no images, .npy files or .npz files. Give the folder with the samples."
        )
    with zipfile.ZipFile(destination, "w") as archive:
        for file in files:
            entry = zipfile.ZipInfo(file.name, date_time=(1980, 1, 1, 0, 0, 0))
            entry.create_system = 3  # Unix; the default follows the machine
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            entry.file_size = file.size
            with file.opener() as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)


def _data_files(folder: Path, destination: Path) -> Iterator[DataFile]:
    for path in _walk(folder, ()):
        name = os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")
        name = unicodedata.normalize("NFC", name)
        if path.resolve() != destination and stat.S_ISREG(path.stat().st_mode):
            file = DataFile.on_disk(path, name, f"File {name!r}")
            if data_kind(file):
                yield file


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """List all files. Symbolic links are followed, because data sets often consist of them, but cycles are not."""
    if (real := folder.resolve()) in ancestors:
        return
    for path in folder.iterdir():
        if not _is_system_file(path.name.lower()):
            yield from _walk(path, (*ancestors, real)) if path.is_dir() else [path]


def _is_system_file(part: str) -> bool:
    return part in _SYSTEM_NAMES or (part.startswith(".") and part != "..")


def _member_name(entry: zipfile.ZipInfo) -> str:
    """Normalize a file's name, so that it does not depend on the tool or system that made the zip."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_NAME_FLAG:
        with suppress(UnicodeError):  # many tools write UTF-8 without saying so
            name = name.encode("cp437").decode()
    return unicodedata.normalize("NFC", name.replace("\\", "/")).removeprefix("./")


def _open_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, subject: str) -> IO[bytes]:
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise InvalidCalibrationError(f"{subject} is encrypted. Make the zip without a password.")
    # zipfile puts no bound on what one read of bzip2 or LZMA expands to.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InvalidCalibrationError(f"{subject} is compressed in an unusual way. Make the zip with Deflate.")
    return archive.open(entry)


def read_directory(stream: IO[bytes], subject: str) -> zipfile.ZipFile:
    limited = _DirectoryLimit(stream, subject)
    archive = zipfile.ZipFile(cast(IO[bytes], limited))
    archive.fp = stream
    return archive


class _DirectoryLimit:
    """A stream that refuses an oversized zip directory before zipfile has made an object for each entry."""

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
