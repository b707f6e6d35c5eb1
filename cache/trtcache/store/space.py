"""Keeping the cache within its size. Room is made before the bytes arrive."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trtcache.errors import CacheFullError
from trtcache.store import durable
from trtcache.store.eviction import Eviction, Victim
from trtcache.support.checksums import ChecksummedModel, DamagedError

if TYPE_CHECKING:
    from trtcache.store.store import Store

DEFAULT_MAX_SIZE = 200 * 10**9


class _Limits(ChecksummedModel):
    max_size: int


class Space:
    def __init__(self, store: "Store", max_size: int | None) -> None:
        self._store = store
        self._max_size = max_size
        self._has_announced = False
        self._limits_path = store.layout.root / "limits.json"

    @property
    def limit(self) -> int:
        """Without one of its own, a command keeps to the last server's: its default must not empty a larger cache."""
        if self._max_size is not None:
            return self._max_size
        return self._announced_limit() or (2**62 if self._limits_path.exists() else DEFAULT_MAX_SIZE)

    def _announced_limit(self) -> int | None:
        try:
            return _Limits.load(self._limits_path.read_bytes()).max_size
        except (FileNotFoundError, DamagedError):
            return None

    def announce_limit(self) -> None:
        self._max_size, self._has_announced = self._max_size or DEFAULT_MAX_SIZE, True
        with suppress(OSError):  # a server must start on a full disk
            durable.write_file(self._store.layout, self._limits_path, _Limits(max_size=self._max_size).dump())

    def restore_limit(self) -> None:
        """A server announces its limit again if the file is lost or damaged."""
        if self._has_announced and self._announced_limit() is None:
            self.announce_limit()

    def used(self) -> int:
        return sum(size for _, size in self._store.index.totals().values())

    def excess(self, more: int = 0) -> int:
        def measure() -> int:
            return self.used() + self._store.layout.scratch.reserved() + more - self.limit

        if (excess := measure()) <= 0:
            return excess
        self._store.usage.flush()
        self._store.index.check()
        self._store.inventory.reconcile()  # the room may have been made by a process with another index
        return measure()

    def claim(self, size: int, what: str, *, finishing: str | None = None) -> Path:
        """Evicts until `size` more bytes fit, or nothing if they cannot. Unlink the result to release them."""
        if size > (limit := self.limit):  # without a walk over every entry
            raise CacheFullError(
                f"There is no room for {what} of {size:,} bytes: the cache's limit is {limit:,}. Raise --max-size or "
                "TRTCACHE_MAX_SIZE."
            )
        with self._store.locks.space():
            while (excess := self.excess(size)) > 0:
                eviction = Eviction(self._store, finishing=finishing)
                victims = choose_victims(eviction, excess)
                if (freed := sum(victim.size for victim in victims)) < excess:
                    if self.excess(size) < excess:  # an upload has ended meanwhile
                        continue
                    raise CacheFullError(
                        f"There is no room for {what} of {size:,} bytes: the cache's limit is {self.limit:,}, and "
                        f"{self.limit + excess - size - freed:,} are pinned or in use by jobs and uploads. Raise "
                        "--max-size or TRTCACHE_MAX_SIZE, unpin engines, or retry later."
                    )
                if all([eviction.remove(victim) for victim in victims]):  # noqa: C419  (each one, come what may)
                    break
            return self._store.layout.scratch.reserve(size)

    def trim(self, *, sparing: str) -> None:
        """Evict what is over the limit, as far as that can be done. The entry just built is yet to be fetched."""
        if self.excess() > 0:
            with self._store.locks.space():
                eviction = Eviction(self._store, sparing=sparing)
                for victim in choose_victims(eviction, self.excess()):
                    eviction.remove(victim)


def choose_victims(eviction: Eviction, excess: int) -> list[Victim]:
    victims = []
    for victim in eviction.in_order() if excess > 0 else ():
        victims.append(eviction.choose(victim))
        if (excess := excess - victim.size) <= 0:
            break
    return victims


class Reservation:
    """Room for an upload. It can grow, for a body that does not declare its length."""

    def __init__(self, store: "Store") -> None:
        self._store = store
        self._claim: Path | None = None
        self._size = 0

    def grow_to(self, size: int) -> None:
        if size <= self._size:
            return
        disk = os.statvfs(self._store.layout.root)
        if disk.f_blocks and size - self._size > (free := disk.f_bavail * disk.f_frsize):
            raise CacheFullError(
                f"The upload has {size:,} bytes, and the disk of the cache directory has {free:,} free. Run trtcache "
                "prune, and set --max-size below the size of the disk."
            )
        with self._store.locks.space():
            self.close()
            self._claim, self._size = self._store.space.claim(size, "an upload"), size

    def close(self) -> None:
        if self._claim is not None:
            self._claim.unlink(missing_ok=True)
        self._claim, self._size = None, 0
