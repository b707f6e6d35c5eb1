"""Checking local paths, and writing files atomically. Every command imports this module, so keep it light."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple

from trtcache.errors import InvalidOptionsError, NotFoundError

if TYPE_CHECKING:
    from trtcache.record import Progress

CHUNK_BYTES = 1 << 20

StrPath = str | os.PathLike[str]


class Transfer(NamedTuple):
    """The progress of an upload or a download. `done` and `total` are in bytes."""

    step: Literal["upload", "download"]
    name: str
    done: int
    total: int

    @property
    def fraction(self) -> float:
        """The share that is done, from 0 to 1."""
        return self.done / self.total if self.total else 1


OnProgress = Callable[["Progress | Transfer"], object]


def existing_file(path: Path, what: str) -> Path:
    if not path.is_file():
        fault = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise NotFoundError(f"{what} {str(path)!r} {fault}. Give the path of the file.")
    return path


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe or a device. Such an output must be written to, not replaced by a rename."""
    return path.exists() and not path.is_file()


def is_folder(path: StrPath) -> bool:
    """Whether an output is a folder, or is written as one. `Path` drops a final slash, so pass the user's own text."""
    return os.path.basename(path) in ("", ".") or Path(path).is_dir()  # noqa: PTH119


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` if the block raises no error."""
    if is_folder(path):
        raise InvalidOptionsError(f"The output {str(path)!r} is a folder. Give a file's name.")
    if is_stream(path := Path(path)):
        import tempfile

        with tempfile.TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            with path.open("wb") as stream:
                shutil.copyfileobj(spool, stream, CHUNK_BYTES)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".trtcache-{os.urandom(8).hex()}")
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_output(path: StrPath, inputs: list[Path], flag: str = "-o", *, may_be_folder: bool = False) -> None:
    """Refuse an output path that cannot be written or is an input. Call it before a build, so no time is lost."""
    if is_folder(path) and not may_be_folder:
        raise InvalidOptionsError(f"{flag} {str(path)!r} is a folder. Give a file's name.")
    path = Path(path)
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise InvalidOptionsError(f"{flag} {str(path)!r} is one of the inputs. Give the output another name.")
    folder = path if path.is_dir() else next(parent for parent in path.resolve().parents if parent.exists())
    if (path.is_dir() or not is_stream(path)) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InvalidOptionsError(f"{flag} {str(path)!r} cannot be written in {str(folder)!r}. Choose another place.")


def write_output(content: BinaryIO, path: StrPath) -> None:
    with replacing(path) as file:
        shutil.copyfileobj(content, file, CHUNK_BYTES)


def file_sha256(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_and_hash(source: BinaryIO, target: BinaryIO) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(CHUNK_BYTES):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()
