"""`Store`, the one way to everything that trtcache stores.

Its operations take the locks that they need, and work the same with and without a bucket.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from trtcache.errors import NotFoundError, UnavailableError
from trtcache.record import Stats, Use
from trtcache.store.directory import Directory
from trtcache.store.disk.layout import Layout
from trtcache.store.kinds import KINDS
from trtcache.store.operations.attestations import Attestations
from trtcache.store.operations.entries import Entries
from trtcache.store.operations.imports import Imports
from trtcache.store.operations.intermediates import SavedModels, SmallFiles, Summaries, Tables
from trtcache.store.operations.jobs import Jobs
from trtcache.store.operations.publishing import Publisher
from trtcache.store.operations.references import References
from trtcache.store.operations.sources import Sources
from trtcache.store.operations.uploads import Uploads
from trtcache.store.upkeep.prune import prune_directory
from trtcache.store.upkeep.space import Space
from trtcache.store.upkeep.verify import Finding, verify_directory
from trtcache.upkeep import Removed

if TYPE_CHECKING:  # Importing these loads boto3, which is optional.
    from trtcache.store.bucket.move_in import Moved
    from trtcache.store.bucket.objects import Objects
    from trtcache.store.bucket.tier import BucketTier

_Value = TypeVar("_Value")
PeriodicTasks = dict[Callable[[], object], float]  # Each task is given with its period in seconds.


class Store:
    def __init__(
        self,
        cache_dir: Path,
        index_dir: Path | None = None,
        max_size: int | None = None,
        bucket: str | None = None,
        keep_revisions: int | None = None,
    ) -> None:
        """Nothing is read or written before `open`. With the URL of a `bucket`, the directory holds only copies."""
        self._directory = directory = Directory(cache_dir, index_dir, has_bucket=bucket is not None)
        self._space = space = Space(directory, max_size, keep_revisions)
        self._tier = tier = None if bucket is None else _open_tier(directory, space, bucket)
        self.has_bucket = tier is not None
        self.cache_dir = directory.layout.cache_dir
        self.root = directory.layout.root  # Every stored file and every temporary folder lies below this.
        self.entries = Entries(directory, tier)
        self.references = References(directory, tier, self.entries)
        self.jobs = Jobs(directory)
        self.uploads = Uploads(directory, space, tier)
        self.sources = Sources(directory, tier, self.entries, self.uploads, self.references)
        self.publisher = Publisher(directory, space, tier, self.entries, self.jobs, self.uploads)
        self.imports = Imports(directory, tier, self.entries, self.publisher)
        self.attestations = Attestations(directory, tier)
        self.tables = Tables(directory, tier)
        self.models = SavedModels(directory, tier)
        self.statistics = SmallFiles("statistics", directory, tier)
        self.timing = SmallFiles("timing", directory, tier)
        self.summaries = Summaries(directory, tier)
        self.usage = directory.usage
        self.memory = directory.memory

    @property
    def keep_revisions(self) -> int:
        """How many earlier revisions of each alias keep their engines."""
        return self._space.keep_revisions

    def open(self) -> None:
        (self._tier or self._directory).open()

    def close(self) -> None:
        (self._tier or self._directory).close()

    def check_writable(self) -> None:
        """Create the cache directory if it is missing. Raises UnavailableError if it cannot be written."""
        self._directory.layout.create()

    def periodic_tasks(self) -> PeriodicTasks:
        """What every process must do regularly while it has the store open."""
        return {self.usage.flush: 1, self._directory.layout.scratch.renew: 60}

    def start_serving(self) -> PeriodicTasks:
        """Make this process's size limit the directory's, and return the further tasks that a server must run."""
        self._space.announce_limit()
        return {self.tidy: 30, **(self._tier.periodic_tasks() if self._tier else {})}

    def transaction(self, key: str) -> AbstractContextManager[None]:
        """Make several reads and job changes for one key atomic, against other threads and processes."""
        return self._directory.locks.changing(key)

    def read_or_wait_for_change(self, key: str, read: Callable[[], _Value | None]) -> _Value | None:
        """Call `read`. If it finds nothing, wait for any change to the key that is under way, and call it again."""
        if (value := read()) is not None:
            return value
        with self.transaction(key):
            return read()

    def temporary_folder(self) -> AbstractContextManager[Path]:
        """A folder on the cache's filesystem that is removed after the block, or after this process dies."""
        return self._directory.layout.scratch.folder()

    def write_file(self, path: Path, data: bytes) -> None:
        """Atomically write a file in the cache directory that is not a stored item."""
        self._directory.layout.scratch.write_file(path, data)

    def try_use_gpu(self, name: str) -> bool:
        """Take a GPU for the rest of this process's life. Returns False if another build has it."""
        return self._directory.locks.try_own_gpu(name) is not None

    def shared_objects(self) -> "Objects":
        """The bucket's objects, among which a farm keeps its own documents."""
        assert self._tier is not None
        return self._tier.objects

    def update_index(self) -> None:
        """Bring the index up to date with changes that were made without it, such as from another machine."""
        self._directory.inventory.reconcile()

    def trim(self, *, sparing: str) -> None:
        """Evict what is over the size limit, except the entry `sparing`."""
        self._space.trim(sparing=sparing)

    def tidy(self, *, unused_for: float | None = None, dry_run: bool = False) -> list[Removed]:
        """Prune the cache directory, but not the bucket."""
        return prune_directory(self._directory, self._space, unused_for, dry_run=dry_run)

    def prune(
        self, *, unused_for: float | None = None, max_size: int | None = None, dry_run: bool = False
    ) -> list[Removed]:
        """Remove leftovers and what was unused for so many seconds, and evict down to `max_size` or the limit."""
        self.usage.flush()
        removed = []
        if self._tier:
            from trtcache.store.bucket.prune import BucketPruner

            self._tier.bucket.uses.flush()
            removed = BucketPruner(self._directory, self._tier, unused_for, self._space.keep_revisions).run(
                dry_run=dry_run
            )
        space = self._space if max_size is None else Space(self._directory, max_size, self._space.keep_revisions)
        return removed + prune_directory(self._directory, space, unused_for, dry_run=dry_run)

    def verify(self, *, dry_run: bool = False) -> Iterator[Finding]:
        """Hash every file again. Unless `dry_run`, damaged files are restored, set aside or removed."""
        if self._tier:
            yield from self._tier.verify(dry_run=dry_run)
        for finding in verify_directory(self._directory, self.entries.drop_damaged_files, dry_run=dry_run):
            if finding.fault and not dry_run and finding.kind == "engines":
                self.entries.refresh(finding.key)  # Only this node's copy was set aside.
            yield finding
        yield from self.references.verify_aliases(dry_run=dry_run)
        if not dry_run:
            self._directory.index.check(thoroughly=True)
            self._directory.inventory.reconcile(everything=True)

    def stats(self) -> Stats:
        directory = self._directory
        self.usage.flush()
        totals, counters = directory.index.totals(), directory.index.counters()
        stored = {kind: Use(count=totals.get(kind, (0, 0))[0], bytes=totals.get(kind, (0, 0))[1]) for kind in KINDS}
        jobs = Counter(job.status for job in self.jobs.all())
        hits, misses = counters.get("hits", 0), counters.get("misses", 0)
        return Stats(
            size=sum(use.bytes for use in stored.values()),
            max_size=self._space.limit,
            reserved=directory.layout.scratch.reserved(),
            stored=stored,
            pinned=len(directory.pins.all()),
            queued=jobs["queued"],
            building=jobs["building"],
            hits=int(hits),
            misses=int(misses),
            hit_rate=hits / (hits + misses) if hits + misses else None,
            builds=int(counters.get("builds", 0)),
            failures=int(sum(value for name, value in counters.items() if name.startswith("failures:"))),
            evictions=int(counters.get("evictions", 0)),
            damaged=int(counters.get("damaged", 0)),
            build_seconds=round(counters.get("build_seconds", 0), 3),
            seconds_saved=round(counters.get("seconds_saved", 0), 3),
        )


def move_into_bucket(cache_dir: Path, index_dir: Path | None, url: str) -> Iterator["Moved"]:
    """Upload all that a cache directory holds, and make the directory a tier of that bucket."""
    if not Layout(cache_dir).root.is_dir():
        raise NotFoundError(f"There is no cache directory {str(cache_dir)!r}. Check --cache-dir.")
    _require_boto3()
    from trtcache.store.bucket.move_in import move_in

    return move_in(cache_dir, index_dir, url)


def _open_tier(directory: Directory, space: Space, url: str) -> "BucketTier":
    _require_boto3()
    from trtcache.store.bucket.tier import BucketTier

    return BucketTier(directory, space, url)


def _require_boto3() -> None:
    if find_spec("boto3") is None:
        raise UnavailableError("A bucket needs boto3. Install it, or the extra `fleet`, or unset TRTCACHE_BUCKET.")
