"""Temporary folders that can be cleaned up after their process has been killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "trtcache-tmp-"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder in TMPDIR that is removed after the block. It is locked for as long as this process lives."""
    new = Path(tempfile.mkdtemp(prefix="trtcache-new-"))
    descriptor = os.open(new, os.O_RDONLY)
    try:
        # The folder gets the name that `remove_abandoned_folders` looks for only once it is locked.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            new = new.rename(new.with_name(_PREFIX + new.name.removeprefix("trtcache-new-")))
        yield new
    finally:
        shutil.rmtree(new, ignore_errors=True)
        os.close(descriptor)


def remove_abandoned_folders() -> None:
    """Remove this user's temporary folders whose process has died."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_uid == os.getuid():
                    shutil.rmtree(path)
            finally:
                os.close(descriptor)
