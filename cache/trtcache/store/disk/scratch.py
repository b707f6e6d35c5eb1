"""The folder `tmp`, through which every file is written and removed atomically.

Each name in it identifies the process that made it, so that what a crashed process has left can be removed.
"""

import functools
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trtcache.support import durable

_ABANDONED_SECONDS = 3600  # Running processes renew the times of their files far more often.
_OWNER = re.compile(r"([0-9a-f]{12})-([0-9]{1,9})-")
_RESERVATION = re.compile(r".*\.([0-9]+)\.reserved")
_RUN_ID = secrets.token_hex(4)  # A server in a restarted container gets the pid that it had before.


class Scratch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write_file(self, destination: Path, data: bytes) -> None:
        """Create or replace a file atomically, and sync it."""
        temporary = self.new_path()
        try:
            temporary.write_bytes(data)
            durable.sync(temporary)
            durable.move_in(temporary, destination)
        finally:
            temporary.unlink(missing_ok=True)

    def remove(self, path: Path) -> None:
        """Remove a file or folder atomically. Files that a reader has open stay readable."""
        aside = self.new_path()
        try:
            path.rename(aside)
        except FileNotFoundError:
            return
        try:
            durable.sync(path.parent)
        finally:
            _delete(aside)

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """A new folder that is removed after the block, unless it has been renamed into place."""
        (folder := self.new_path()).mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def new_path(self) -> Path:
        """An unused name on the cache's own filesystem, so that a rename can publish the file."""
        return self._folder / f"{_own_prefix()}{secrets.token_hex(12)}"

    def reserve(self, size: int) -> Path:
        """Create an empty file whose name reserves `size` bytes of the cache until the file is removed."""
        path = self.new_path().with_suffix(f".{size}.reserved")
        path.touch()
        return path

    def reserved(self) -> int:
        claims = ((path, _RESERVATION.fullmatch(path.name)) for path in self._folder.iterdir())
        return sum(int(claim[1]) for path, claim in claims if claim and not _is_abandoned(path))

    def renew(self) -> None:
        """Touch this process's files, so that other machines do not take them for abandoned."""
        for path in self._folder.glob(f"{_own_prefix()}*"):
            with suppress(FileNotFoundError):
                os.utime(path)

    def abandoned(self) -> list[Path]:
        return [path for path in self._folder.iterdir() if _is_abandoned(path)]

    def discard(self, path: Path) -> None:
        """Remove an abandoned item. It is renamed first, so that an owner that is alive cannot publish half of it."""
        with suppress(FileNotFoundError):
            _delete(path.rename(self.new_path()))


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def size_of(path: Path) -> int:
    """The size of a file, or the total size of the files in a folder."""
    total = 0
    with suppress(FileNotFoundError):
        if not path.is_dir() or path.is_symlink():
            return path.lstat().st_size
        with os.scandir(path) as children:
            for child in children:
                with suppress(FileNotFoundError):
                    is_folder = child.is_dir(follow_symlinks=False)
                    total += size_of(Path(child)) if is_folder else child.stat(follow_symlinks=False).st_size
    return total


def _is_abandoned(path: Path) -> bool:
    owner = _OWNER.match(path.name)
    if owner and owner[1] == _pid_namespace():
        pid = int(owner[2])
        if not (path.name.startswith(_own_prefix()) if pid == os.getpid() else _is_running(pid)):
            return True
    try:
        status = path.lstat()
    except FileNotFoundError:
        return False
    return time.time() - status.st_mtime > _ABANDONED_SECONDS


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # The process belongs to another user.
        pass
    return True


def _own_prefix() -> str:
    return f"{_pid_namespace()}-{os.getpid()}-{_RUN_ID}"


@functools.cache
def _pid_namespace() -> str:
    """An id for this boot and this container. A pid means the same only to processes with the same id."""
    try:
        identity = f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return secrets.token_hex(6)
    return hashlib.sha256(identity.encode()).hexdigest()[:12]
