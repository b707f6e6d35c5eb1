"""The locks of a cache directory. Only the store's own modules take them.

To rule out deadlocks, a thread takes them in the order in which they are listed here.
"""

import os

from trtcache.store.disk.layout import Layout
from trtcache.store.names import checked_key
from trtcache.support.file_lock import Lock, try_lock


class Locks:
    def __init__(self, layout: Layout) -> None:
        self._folder = layout.locks
        self._by_name: dict[str, Lock] = {}

    def calibrating(self, key: str) -> Lock:
        """Held while a calibration table is made. Keys share these locks, so that their number is bounded."""
        return self._named(f"{key[:3]}.calibration")

    def reading(self, identity: str) -> Lock:
        """Held while a model is read and checked, so that equal requests to several processes read it once."""
        return self._named(f"{identity[:3]}.reading")

    def fetching(self, sha256: str) -> Lock:
        """Held while a file comes from the bucket or goes there, so that it is transferred once."""
        return self._named(f"{sha256[:3]}.fetching")

    def references(self) -> Lock:
        """Held on a bucket's node to pin, cancel or delete, so that its threads do not all poll for the
        bucket's lease.
        """
        return self._named("references.lock")

    def space(self) -> Lock:
        """Held to evict, and also to accept a job, pin or move an alias, so that nothing is evicted meanwhile."""
        return self._named("space.lock")

    def changing(self, key: str) -> Lock:
        """Held briefly around each change to a key's job, entry, pin or labels. A thread holds one at a time."""
        return self._named(f"{checked_key(key)[:2]}.lock")

    def following(self, what: str) -> Lock:
        """Held while the directory is brought up to date with the bucket."""
        return self._named(f"{what}.following")

    def copying(self, key: str) -> Lock:
        """Held from reading a key's state in the bucket until it is stored, so that an older state cannot come last."""
        return self._named(f"{checked_key(key)[:2]}.copying")

    def merging(self, name: str) -> Lock:
        """Held while a build merges its timings into a stored timing cache."""
        return self._named(f"{name[:2]}.timing")

    def index(self) -> Lock:
        """Held while the index file is opened or replaced."""
        return self._named("index.lock")

    def try_own_job(self, key: str) -> int | None:
        """Take the right to run a key's job. Returns None if another process has it."""
        with self.changing(key):
            return try_lock(self._folder / f"{key}.job")

    def disown_job(self, key: str, ownership: int) -> None:
        try:
            with self.changing(key):  # Nobody else has the file open under this lock, so it can go without a race.
                (self._folder / f"{key}.job").unlink(missing_ok=True)
        finally:
            os.close(ownership)

    def stand_by(self, key: str) -> int | None:
        """Signal that this process is able to run a key's job, until the descriptor is closed."""
        with self.changing(key):
            return try_lock(self._folder / f"{key[:3]}.standby", shared=True)

    def has_standby(self, key: str) -> bool:
        """Whether some process has signalled that. Keys share these locks, so the signal may be for another key."""
        with self.changing(key):
            if (descriptor := try_lock(self._folder / f"{key[:3]}.standby")) is not None:
                os.close(descriptor)
            return descriptor is None

    def try_own_gpu(self, name: str) -> int | None:
        """Take the right to use a GPU, until the descriptor is closed. Returns None if another build has it."""
        return try_lock(self._folder / f"{name}.gpu")

    def try_use_directory(self, *, alone: bool = False) -> int | None:
        """All users of a directory without a bucket share this lock. A move into a bucket takes it `alone`."""
        return try_lock(self._folder / "directory.lock", shared=not alone)

    def _named(self, name: str) -> Lock:
        return self._by_name.get(name) or self._by_name.setdefault(name, Lock(self._folder / name))
