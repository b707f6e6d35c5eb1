"""Keeping the cache within its size limit. Room is made before the bytes arrive."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import Field

from trtcache.errors import CacheFullError
from trtcache.store.directory import Directory
from trtcache.store.upkeep.eviction import Eviction
from trtcache.store.upkeep.retention import DEFAULT_KEEP_REVISIONS
from trtcache.support.checksums import ChecksummedModel, DamagedError

DEFAULT_MAX_SIZE = 200 * 10**9


class _Limits(ChecksummedModel):
    max_size: int
    keep_revisions: int | None = Field(None, exclude_if=lambda value: value is None)


class Space:
    def __init__(self, directory: Directory, max_size: int | None, keep_revisions: int | None = None) -> None:
        self._directory = directory
        self._keep_revisions = keep_revisions
        self._max_size = max_size
        self._has_announced = False
        self._limits_path = directory.layout.root / "limits.json"

    @property
    def limit(self) -> int:
        """The size limit. A command with none uses the last server's, since the default could empty a larger cache."""
        if self._max_size is not None:
            return self._max_size
        return (
            announced.max_size
            if (announced := self._announced())
            else (2**62 if self._limits_path.exists() else DEFAULT_MAX_SIZE)
        )

    @property
    def keep_revisions(self) -> int:
        """A command with no setting of its own uses the last server's, so that it prunes nothing that is retained."""
        if self._keep_revisions is not None:
            return self._keep_revisions
        announced = self._announced()
        return (
            DEFAULT_KEEP_REVISIONS
            if announced is None or announced.keep_revisions is None
            else announced.keep_revisions
        )

    def _announced(self) -> _Limits | None:
        try:
            return _Limits.load(self._limits_path.read_bytes())
        except (FileNotFoundError, DamagedError):
            return None

    def announce_limit(self) -> None:
        """Store a server's limit, for the commands that use the same directory."""
        self._max_size, self._has_announced = self._max_size or DEFAULT_MAX_SIZE, True
        with suppress(OSError):  # A server must start on a full disk.
            limits = _Limits(max_size=self._max_size, keep_revisions=self._keep_revisions)
            self._directory.layout.scratch.write_file(self._limits_path, limits.dump())

    def restore_limit(self) -> None:
        """Store a server's limit again if its file is lost or damaged."""
        if self._has_announced and self._announced() is None:
            self.announce_limit()

    def used(self) -> int:
        return sum(size for _, size in self._directory.index.totals().values())

    def excess(self, more: int = 0) -> int:
        """The bytes by which the cache would be over its limit if it held `more` bytes more."""

        def measure() -> int:
            return self.used() + self._directory.layout.scratch.reserved() + more - self.limit

        if (excess := measure()) <= 0:
            return excess
        self._directory.usage.flush()
        self._directory.index.check()
        self._directory.inventory.reconcile()  # A process with another index may have made room.
        return measure()

    def claim(self, size: int, what: str, *, finishing: str | None = None) -> Path:
        """Reserve `size` bytes until the returned file is removed. If they cannot fit, nothing is evicted."""
        if size > (limit := self.limit):
            raise CacheFullError(
                f"There is no room for {what} of {size:,} bytes: the cache's limit is {limit:,}. Raise --max-size or "
                "TRTCACHE_MAX_SIZE."
            )
        with self._directory.locks.space():
            while (excess := self.excess(size)) > 0:
                eviction = Eviction(self._directory, self.keep_revisions, finishing=finishing)
                victims = eviction.choose_victims(excess, last_resort=True)
                if (freed := sum(victim.size for victim in victims)) < excess:
                    if self.excess(size) < excess:  # An upload has ended meanwhile.
                        continue
                    raise CacheFullError(
                        f"There is no room for {what} of {size:,} bytes: the cache's limit is {self.limit:,}, and "
                        f"{self.limit + excess - size - freed:,} are pinned or in use by jobs and uploads. Raise "
                        "--max-size or TRTCACHE_MAX_SIZE, unpin engines, or retry later."
                    )
                if all([eviction.remove(victim) for victim in victims]):  # noqa: C419  (A list does not stop early.)
                    break
            return self._directory.layout.scratch.reserve(size)

    @contextmanager
    def room_for(self, size: int, what: str, *, finishing: str | None = None) -> Iterator[None]:
        """Reserve `size` bytes for the length of the block."""
        claim = self.claim(size, what, finishing=finishing)
        try:
            yield
        finally:
            claim.unlink(missing_ok=True)

    def trim(self, *, sparing: str) -> None:
        """Evict what is over the limit, as far as possible. `sparing` is a new entry that nobody has fetched yet."""
        if self.excess() > 0:
            with self._directory.locks.space():
                # A new entry may have counted on the room of its uploads, which have become its retained source.
                # Retained items go only if that brings the cache within its limit.
                excess = self.excess()
                for last_resort in (True, False):
                    eviction = Eviction(self._directory, self.keep_revisions, sparing=sparing)
                    victims = eviction.choose_victims(excess, last_resort=last_resort)
                    if sum(victim.size for victim in victims) >= excess:
                        break
                for victim in victims:
                    eviction.remove(victim)


class Reservation:
    """Room for an upload. It can grow, since a request body need not declare its length."""

    def __init__(self, directory: Directory, space: Space) -> None:
        self._directory = directory
        self._space = space
        self._claim: Path | None = None
        self._size = 0

    def grow_to(self, size: int) -> None:
        if size <= self._size:
            return
        disk = os.statvfs(self._directory.layout.root)
        if disk.f_blocks and size - self._size > (free := disk.f_bavail * disk.f_frsize):
            raise CacheFullError(
                f"The upload has {size:,} bytes, and the disk of the cache directory has {free:,} free. Run trtcache "
                "prune, and set --max-size below the size of the disk."
            )
        with self._directory.locks.space():
            self.close()
            self._claim, self._size = self._space.claim(size, "an upload"), size

    def close(self) -> None:
        if self._claim is not None:
            self._claim.unlink(missing_ok=True)
        self._claim, self._size = None, 0
