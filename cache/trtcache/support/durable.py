"""Syncing and renaming files, so that a crash leaves either the old state or the new one."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from trtcache.errors import CacheFullError, TrtcacheError, UnavailableError


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    for path in folder.iterdir():
        sync(path)
    sync(folder)


def move_in(source: Path, destination: Path) -> None:
    """Rename a synced file or folder into place. This fails if the destination is a folder with files in it."""
    if not destination.parent.is_dir():
        destination.parent.mkdir(parents=True, exist_ok=True)
        sync(destination.parent.parent)
    source.rename(destination)
    sync(destination.parent)


def move_in_first(source: Path, destination: Path) -> bool:
    """Move a folder in, or return False if another is there. The rename decides, so this needs no lock."""
    try:
        move_in(source, destination)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def disk_error(error: OSError) -> TrtcacheError:
    """Translate a failure of the cache's disk into the error that users see."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return CacheFullError("The disk of the cache directory is full. Run trtcache prune, and lower --max-size.")
    return UnavailableError(f"A file cannot be read or written: {error}. Check the disk and its permissions.")


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def set_time(path: Path, nanoseconds: int) -> None:
    """Set a file's modification time. A user who does not own the file can only set it to the present."""
    try:
        os.utime(path, ns=(nanoseconds, nanoseconds))
    except PermissionError:
        with suppress(PermissionError):
            os.utime(path)
