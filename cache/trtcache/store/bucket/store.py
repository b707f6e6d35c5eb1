"""A cache directory as the read-through tier of a bucket."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from trtcache.errors import CacheFullError, InUseError, TrtcacheError
from trtcache.store import durable
from trtcache.store.bucket.binding import check_binding
from trtcache.store.bucket.blobs import BucketBlobs
from trtcache.store.bucket.collecting import Collection, needs_of
from trtcache.store.bucket.copies import Copies
from trtcache.store.bucket.entries import BucketEntries, BucketModels
from trtcache.store.bucket.follower import POLL_SECONDS, BucketSync
from trtcache.store.bucket.guards import REFERENCES
from trtcache.store.bucket.memos import BucketStatistics, BucketSummaries
from trtcache.store.bucket.mirror import Mirror, labels_name
from trtcache.store.bucket.references import BucketAliases, BucketLabels, BucketPins
from trtcache.store.bucket.remote import Remote
from trtcache.store.bucket.spool import BucketSpool
from trtcache.store.bucket.tables import BucketTables
from trtcache.store.jobs import Job
from trtcache.store.layout import Kind, checked_key
from trtcache.store.manifest import EngineManifest
from trtcache.store.outage import BucketDownError
from trtcache.store.protection import Protection
from trtcache.store.removal import Removal
from trtcache.store.store import Store
from trtcache.support.checksums import FileDigest
from trtcache.support.file_state import State, state_of

_MAX_REMEMBERED = 10_000


class BucketStore(Store):
    mirrored = ("engines", "models")
    aliases: BucketAliases
    blobs: BucketBlobs
    models: BucketModels
    pins: BucketPins
    spool: BucketSpool
    statistics: BucketStatistics
    summaries: BucketSummaries
    tables: BucketTables

    def __init__(self, cache_dir: Path, index_dir: Path | None, max_size: int | None, url: str) -> None:
        super().__init__(cache_dir, index_dir, max_size)  # the index keeps the parts that read the directory alone
        self.remote = remote = Remote(url)
        self.objects = remote.objects
        mirror = Mirror(self, remote)
        self.mirror: Mirror = mirror
        self._follower = BucketSync(self, remote, mirror)
        self._shared: set[tuple[str, Path, State]] = set()
        copies = Copies(self, remote, mirror)
        self.spool = BucketSpool(self.layout, remote.objects)
        self.tables = BucketTables(self, remote)
        self.entries = BucketEntries(self, remote, mirror, copies, self.tables)
        self.models = BucketModels(self, remote, copies)
        self.blobs = BucketBlobs(self, remote)
        self.statistics = BucketStatistics(self, remote)
        self.summaries = BucketSummaries(self, remote)
        self.labels = BucketLabels(self.layout, self.damage, remote, mirror)
        self.pins = BucketPins(self.layout, remote, mirror)
        self.aliases = BucketAliases(self.layout, self.damage, remote)
        self.usage.on_use = remote.uses.note

    def open(self) -> None:
        self.layout.create()
        check_binding(self.layout, self.remote)
        self.index.open()
        with suppress(BucketDownError):
            self._follower.catch_up(fill=False)

    def close(self) -> None:
        self._follower.close()
        super().close()
        with suppress(TrtcacheError):
            self.remote.make_up()
            self.remote.uses.flush()
        self.objects.close()

    def whole_entry(self, key: str) -> EngineManifest | None:
        """The bucket's entries are whole. Each file is checked when it is opened."""
        return self.entries.manifest(key)

    def entry_fault(self, key: str, *, reread: bool = False) -> str | None:
        """Of this node's copy."""
        if fault := self.entries.manifest_fault(key):
            return fault
        return self.entries.file_fault(manifest, reread=reread) if (manifest := self.entries.manifest(key)) else None

    def set_aside(self, key: str, fault: str) -> None:
        """This node's copy, and nothing in the bucket."""
        super().set_aside(key, fault)
        self.look_again(key)

    def protection(self) -> Protection:
        return Protection(self.pins.in_bucket(), self.aliases, self.entries.manifest, self.entries.set_aside_manifest)

    def eviction_protection(self) -> Protection | None:
        return None  # eviction takes only this node's copies

    @contextmanager
    def holding_references(self) -> Iterator[None]:
        self.protection()  # reading the aliases that are new to this node is too slow to be done under a guard
        with self.locks.space(), self.remote.guards.holding(REFERENCES):
            yield

    def evict(self, kind: Kind, key: str) -> bool:
        if kind in self.mirrored:
            self.mirror.evict_files(kind, key)
        else:
            durable.remove(self.layout, self.layout.item(kind, key))
            self.inventory.refresh(kind, key)
        return True

    def remove(self, key: str) -> bool:
        had_job, had_entry = self.layout.job(key).exists(), self.remove_from_bucket(key)
        self.jobs.remove(key)
        return had_job or had_entry

    def remove_from_bucket(self, key: str, may_go: Callable[[], bool] = lambda: True) -> bool:
        """Raises InUseError if any node has pinned the key or named it in an alias."""
        remote = self.remote
        self.protection()  # it reads each alias that is new to this node, which is too slow to be done under a guard
        with remote.announcing(checked_key(key)), remote.guards.holding(REFERENCES), remote.guards.holding(key):
            if reason := self.protection().reason(key):
                raise InUseError(f"The engine {key} {reason}.")
            if not may_go():
                return False
            had_entry = remote.entries.remove(key)
            remote.models.remove(key)
            self.objects.delete(labels_name(key))
            self.spool.discard_everywhere(key)
        self.look_again(key)
        return had_entry

    def fetch_inputs(self, job: Job) -> None:
        key = job.spec.key
        paths = self.blobs.paths(job.request.digests(), {})
        self.blobs.verify(list(paths))  # the worker could only fail on a damaged copy
        for digest in paths:
            self.blobs.touch(digest)
        for kind, needed in needs_of(job):
            if kind == "calibration":
                self.tables.agree(needed)
            elif kind == "statistics":
                self.statistics.get(needed)
        if job.request.options.debug.save_model:  # then the worker builds no engine that is there
            self.fetch_entry(key)

    def share_results(self, job: Job) -> None:
        sharers: dict[Kind, Callable[[str], object]] = {
            "calibration": self.tables.share,
            "statistics": self.statistics.share,
            "models": self.models.share,
        }
        for kind, key in needs_of(job):
            path = self.layout.item(kind, key)
            with suppress(FileNotFoundError):
                if kind in sharers and (version := (job.id, path, state_of(path.stat()))) not in self._shared:
                    sharers[kind](key)
                    if len(self._shared) >= _MAX_REMEMBERED:
                        self._shared.clear()
                    self._shared.add(version)

    def send_ahead(self, key: str, folder: Path, files: Mapping[str, FileDigest]) -> None:
        self.remote.entries.send(key, folder, files)

    def fetch_entry(self, key: str) -> None:
        if manifest := self.whole_entry(key):
            for name, digest in manifest.files.items():
                if file := self.entries.open(manifest, name):
                    file.close()
                    if not (self.layout.entry(key) / name).exists():
                        raise CacheFullError(
                            f"There is no room for {name} of {digest.size:,} bytes. Raise --max-size or "
                            "TRTCACHE_MAX_SIZE."
                        )

    def look_again(self, key: str) -> None:
        self.mirror.refresh(key)

    def catch_up(self) -> None:
        self._follower.catch_up(fill=True)

    def chores(self) -> dict[Callable[[], object], float]:
        chores = {self._follower.poll: POLL_SECONDS, self.remote.make_up: 2, self._renew_uses: 5, self._sweep: 120}
        return {partial(self._unless_down, chore): seconds for chore, seconds in chores.items()}

    def collect(self, unused_for: float | None, dry_run: bool) -> list[Removal]:
        return Collection(self, unused_for).carry_out(dry_run=dry_run)

    def check_bucket(self, dry_run: bool) -> Iterator[tuple[str, str, str | None]]:
        """Reading every engine again would cost too much; a node checks each when it fetches it."""
        remote = self.remote
        for kind, checked in (
            ("calibration", remote.tables.check(dry_run=dry_run)),
            ("engines", remote.entries.check(dry_run=dry_run)),
            ("models", remote.models.check(dry_run=dry_run)),
        ):
            for key, fault in checked:
                if fault and not dry_run:
                    with remote.announcing(key):
                        self.look_again(key)
                yield f"bucket/{kind}", key, fault

    def signed_url(self, key: str, name: str, digest: FileDigest) -> str | None:
        if self.objects.breaker.is_tripped:  # this node may have a copy
            return None
        return self.objects.signed_url(self.remote.entries.file_name(key, name, digest), name)

    def _renew_uses(self) -> None:
        for job in self.jobs.all():
            for kind, key in needs_of(job) if job.is_active else ():
                self.remote.uses.note(kind, key)
        self.remote.uses.flush()

    def _sweep(self) -> None:
        self._follower.remove_old_notes()
        for expired in self.spool.expired_in_bucket():
            self.objects.delete(expired.name)

    def _unless_down(self, chore: Callable[[], None]) -> None:
        try:
            chore()
        except BucketDownError:
            if not self.objects.breaker.is_tripped:  # which logs an outage once
                raise
