"""Tells data files from strays, in zips and folders. Members are only ever read as streams, never extracted."""

import os
import shutil
import stat
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Literal, Self

from trtcache.errors import InvalidCalibrationError
from trtcache_calibration.data.archive_limits import Expansion, read_directory

Kind = Literal["npy", "zip", "image"]
Opener = Callable[[], AbstractContextManager[IO[bytes]]]

_HEAD_BYTES = 32
_IMAGE_MAGICS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*", b"P5\n", b"P6\n")
# Formats that cannot be decoded are here too: they are samples, so they must be refused and not skipped.
_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl", ".jp2", ".dng", ".exr"),
}
_STRAY_NAMES = {"__macosx", "thumbs.db", "@eadir", "__pycache__"}
_STRAY_SUFFIXES = {".cache", ".docx", ".xlsx", ".ods", ".odt", ".pt", ".pth"}  # they begin like .npy or .npz files
_UTF8_NAME_FLAG = 0x800
_ENCRYPTED_FLAG = 0x1
# RuntimeError is how zipfile reports features that it lacks.
_STREAM_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class DataFile:
    """A file on disk or in a zip."""

    name: str
    subject: str  # what messages call it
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
    """None for a stray. A name that promises data is believed, so that a damaged file is not taken for a stray."""
    path = PurePosixPath(file.name.lower())
    if any(map(_is_stray, path.parts)) or path.suffix in _STRAY_SUFFIXES:
        return None
    if path.suffix in _IMAGE_SUFFIXES:
        return "image"
    if path.suffix in (".npy", ".npz"):
        return "zip" if path.suffix == ".npz" else "npy"
    return sniff(file.head())


@contextmanager
def open_members(file: DataFile, owner: str, expansion: Expansion | None = None) -> Iterator[list[DataFile]]:
    """The files in a zip, by name, readable while it is open. `owner` is what messages call the zip.

    A zip shares its `expansion` with those in it.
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
    """Follows links, of which data sets are often made, but not in circles."""
    if (real := folder.resolve()) in ancestors:
        return
    for path in folder.iterdir():
        if not _is_stray(path.name.lower()):
            yield from _walk(path, (*ancestors, real)) if path.is_dir() else [path]


def _is_stray(part: str) -> bool:
    return part in _STRAY_NAMES or (part.startswith(".") and part != "..")


def _member_name(entry: zipfile.ZipInfo) -> str:
    """One spelling, whichever tool and system made the zip."""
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
