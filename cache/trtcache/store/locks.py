"""Locks between threads and processes. The kernel drops them when their holder dies.

Where the filesystem has no locks, only threads are kept apart. That can waste a build, but cannot damage an entry.
"""

import os

from trtcache.store.layout import Layout, checked_key
from trtcache.support.file_lock import Lock, try_lock


class Locks:
    """A thread takes them in this order: calibrating, fetching, space, changing, following, copying, index."""

    def __init__(self, layout: Layout) -> None:
        self._folder = layout.locks
        self._by_name: dict[str, Lock] = {}

    def calibrating(self, key: str) -> Lock:
        """Held by a worker while it makes a table. Keys share these, so that their number is bounded."""
        return self._named(f"{key[:3]}.calibration")

    def space(self) -> Lock:
        """Held to evict, and to accept a job, so that its inputs cannot go in between."""
        return self._named("space.lock")

    def changing(self, key: str) -> Lock:
        """Held briefly around every change to a key's job, entry, pin or labels. Hold one at a time."""
        return self._named(f"{checked_key(key)[:2]}.lock")

    def fetching(self, sha256: str) -> Lock:
        """Held while a file comes from the bucket, or an upload goes there, so that it travels once."""
        return self._named(f"{sha256[:3]}.fetching")

    def following(self, what: str) -> Lock:
        """Held while the directory is brought into step with the bucket."""
        return self._named(f"{what}.following")

    def copying(self, key: str) -> Lock:
        """Held from reading a key's state in the bucket to storing it, so that an older one cannot come last."""
        return self._named(f"{checked_key(key)[:2]}.copying")

    def timing(self, name: str) -> Lock:
        """Held by a worker, with no other of these, while it merges its timings into the stored ones."""
        return self._named(f"{name[:2]}.timing")

    def index(self) -> Lock:
        return self._named("index.lock")

    def try_own_job(self, key: str) -> int | None:
        """The right to run a key's job, if nobody has it. Take and release it only while `changing` the key."""
        return try_lock(self._folder / f"{key}.job")

    def disown_job(self, key: str, ownership: int) -> None:
        try:  # Nobody else has the file open, as that needs `changing`, so it can go without a race.
            (self._folder / f"{key}.job").unlink(missing_ok=True)
        finally:
            os.close(ownership)

    def try_own_gpu(self, name: str) -> int | None:
        """The turn to use a GPU, if nobody has it. It lasts until the descriptor is closed."""
        return try_lock(self._folder / f"{name}.gpu")

    def try_use_directory(self, *, alone: bool = False) -> int | None:
        """Shared by all that use the directory without a bucket, until the descriptor is closed."""
        return try_lock(self._folder / "directory.lock", shared=not alone)

    def _named(self, name: str) -> Lock:
        return self._by_name.get(name) or self._by_name.setdefault(name, Lock(self._folder / name))
