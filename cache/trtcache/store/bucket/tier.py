"""The bucket as a tier of a store. Each change is made in the bucket first, and then copied to the directory."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from trtcache.aliases import Revision
from trtcache.errors import NotFoundError, TrtcacheError
from trtcache.store.bucket.aliases import LISTING_SECONDS, BucketRevisions
from trtcache.store.bucket.binding import check_binding
from trtcache.store.bucket.bucket import Bucket, labels_name, pin_name
from trtcache.store.bucket.items import SharedItems
from trtcache.store.bucket.leases import REFERENCES
from trtcache.store.bucket.mirror import Mirror
from trtcache.store.bucket.sync import POLL_SECONDS, BucketSync
from trtcache.store.directory import Directory
from trtcache.store.disk.aliases import AliasHistory
from trtcache.store.job import Job
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import checked_key
from trtcache.store.outage import BucketDownError
from trtcache.store.upkeep.protection import AliasUse, Protection
from trtcache.store.upkeep.space import Space
from trtcache.store.upkeep.verify import Finding
from trtcache.support.checksums import FileDigest
from trtcache.support.file_state import FileState, state_at

_PRELOAD_SECONDS = 10
_MAX_REMEMBERED = 10_000


class BucketTier:
    def __init__(self, directory: Directory, space: Space, url: str) -> None:
        self._directory = directory
        self.bucket = bucket = Bucket(url)
        self.objects = bucket.objects
        self.mirror = Mirror(directory, space, bucket)
        self.sync = BucketSync(directory, bucket, self.mirror)
        self.items = SharedItems(directory, space, bucket)
        self.revisions = BucketRevisions(bucket.objects, directory.memory)
        self.aliases = AliasHistory(self.revisions, directory.damage)
        self._shared: set[tuple[str, Path, FileState]] = set()
        directory.usage.on_use = bucket.uses.note

    def open(self) -> None:
        self._directory.layout.create()
        check_binding(self._directory.layout, self.bucket)
        self._directory.index.open()
        with suppress(BucketDownError):
            self.sync.catch_up(fill=False)

    def close(self) -> None:
        self.sync.close()
        self._directory.close()
        with suppress(TrtcacheError):
            self.bucket.finish_interrupted()
            self.bucket.uses.flush()
        self.objects.close()

    def periodic_tasks(self) -> dict[Callable[[], object], float]:
        tasks: dict[Callable[[], object], float] = {
            self.sync.poll: POLL_SECONDS,
            self.bucket.finish_interrupted: 2,
            self.renew_uses: 5,
            self._remove_expired: 120,
        }
        return {partial(self._unless_down, task): seconds for task, seconds in tasks.items()}

    def follow_aliases(self) -> dict[Callable[[], object], float]:
        """Load every alias, waiting a few seconds at most, and return the task that lists them again."""
        load = partial(self._unless_down, partial(self.aliases.all_newest, exact=True))
        pool = ThreadPoolExecutor(1, "aliases")
        wait([pool.submit(load)], _PRELOAD_SECONDS)
        pool.shutdown(wait=False)
        return {load: LISTING_SECONDS}

    def manifest(self, key: str) -> EngineManifest | None:
        """An entry's manifest. If the mirror lacks it, the bucket is asked, so a new entry is found at once."""
        if (manifest := self._directory.entries.manifest(key)) is None and self.bucket.entries.find(key).manifest:
            self.mirror.refresh(key)
            return self._directory.entries.manifest(key)
        return manifest

    def publish(self, folder: Path, manifest: EngineManifest) -> bool:
        """Publish an entry, unless another node was first. After an outage, this can be repeated."""
        key = manifest.key
        if manifest.calibration:
            self.items.require_shared_table(manifest.calibration.key)
        with self.bucket.announcing(key):
            standing = self.bucket.entries.publish(folder, manifest, keep_existing=lambda it: it.keeps_engine)
        self.mirror.refresh(key)
        if standing != manifest:
            return False
        for name, digest in manifest.files.items():
            self.mirror.keep("engines", key, name, digest, folder / name)
        return True

    def add_file(self, manifest: EngineManifest, name: str, digest: FileDigest) -> EngineManifest | None:
        """Add a file from an entry's local folder to the entry. Returns None if the entry has gone meanwhile."""
        key, entries = manifest.key, self.bucket.entries
        with self.bucket.announcing(key):
            while (found := entries.find(key)).manifest and found.manifest.created_at == manifest.created_at:
                if name in found.manifest.files:
                    break
                entries.send(key, self._directory.layout.entry(key), {name: digest})
                entries.replace(found, found.manifest.with_file(name, digest), {name: digest})
        self.mirror.refresh(key)
        latest = self._directory.entries.manifest(key)
        return latest if latest and name in latest.files else None

    def amend(self, key: str, change: Callable[[EngineManifest], EngineManifest]) -> None:
        """Change an entry's manifest, but not its files. An entry that has gone stays gone."""
        entries = self.bucket.entries
        with self.bucket.announcing(key):
            while (found := entries.find(key)).manifest and (new := change(found.manifest)) != found.manifest:
                if entries.replace(found, new, {}):
                    break
        self.mirror.refresh(key)

    def merge_labels(self, key: str, labels: dict[str, str]) -> None:
        with self.bucket.announcing(key):
            self.bucket.merge_labels(key, labels)
        self.mirror.refresh(key, {"labels"})

    def set_pin(self, key: str, *, pinned: bool) -> None:
        with self.bucket.announcing(checked_key(key)):
            if pinned:
                self.objects.put(pin_name(key), b"")
            else:
                self.objects.delete(pin_name(key))
        self.mirror.refresh(key, {"pins"})

    def add_revision(self, name: str, revision: Revision, data: bytes | None, attestation: bytes | None = None) -> bool:
        """Add a revision to the bucket and to the change log, and wait until every node sees it.

        Returns False if its number is taken. With no `data`, the revision exists already, and is only added to the
        change log.
        """
        with self.bucket.leases.holding(REFERENCES):
            for key in revision.keys_with_parts if data else ():
                if not ((manifest := self.bucket.entries.find(key).manifest) and manifest.keeps_engine):
                    raise NotFoundError(
                        f"The engine {key} has just been removed on another node. Build it again.", remedy="build"
                    )
            if data and not self.revisions.add(name, revision.revision, data, attestation):
                return False
            self.revisions.log_move(name, revision.revision)
        self.revisions.wait_until_seen()
        return True

    def protection(self) -> Protection:
        """The pins and aliases as the bucket has them now."""
        aliases = AliasUse(self.aliases, self.aliases.all_newest(exact=True))
        return Protection(self.bucket.pins(), aliases, self.manifest, self.bucket.entries.set_aside_manifest)

    @contextmanager
    def holding_references(self) -> Iterator[None]:
        """Until the block ends, no other node pins, cancels, deletes or moves an alias."""
        self.aliases.all_newest(exact=False)  # Fetching the revisions that are new here is too slow for a lease.
        with self._directory.locks.references(), self.bucket.leases.holding(REFERENCES):
            yield

    def remove_entry(self, key: str, may_go: Callable[[], bool] = lambda: True) -> bool:
        """Delete an entry for all nodes. Raises InUseError if any node has pinned it or named it in an alias."""
        bucket = self.bucket
        self.aliases.all_newest(exact=False)  # Fetching the revisions that are new here is too slow for a lease.
        with bucket.announcing(checked_key(key)), bucket.leases.holding(REFERENCES), bucket.leases.holding(key):
            if refusal := self.protection().refusal(key):
                raise refusal
            if not may_go():
                return False
            had_entry = bucket.entries.remove(key)
            bucket.manifests["models"].remove(key)
            self.objects.delete(labels_name(key))
            self.items.discard_spooled(key)
        self.mirror.refresh(key)
        return had_entry

    def share_results(self, job: Job) -> None:
        """Send what a job's worker has stored so far, other than its engine. Unchanged items are sent once."""
        for kind, key in job.needs():
            if kind not in ("engines", "blobs") and (state := state_at(path := self._directory.layout.item(kind, key))):
                if (job.id, path, state) not in self._shared:
                    self.items.share(kind, key)
                if len(self._shared) >= _MAX_REMEMBERED:
                    self._shared.clear()
                self._shared.add((job.id, path, state))

    def verify(self, *, dry_run: bool) -> Iterator[Finding]:
        for kind, manifests in self.bucket.manifests.items():
            for key, fault in manifests.check(dry_run=dry_run):
                if fault and not dry_run:
                    with self.bucket.announcing(key):
                        self.mirror.refresh(key)
                yield Finding(f"bucket/{kind}", key, fault)

    def signed_url(self, key: str, name: str, digest: FileDigest) -> str | None:
        if self.objects.breaker.is_tripped:  # This node may have a copy that it can send itself.
            return None
        return self.objects.signed_url(self.bucket.entries.file_name(key, name, digest), name)

    def renew_uses(self) -> None:
        """Mark what this node's jobs need as used, so that no node prunes it."""
        for job in self._directory.jobs.active():
            for kind, key in job.needs():
                self.bucket.uses.note(kind, key)
        self.bucket.uses.flush()

    def _remove_expired(self) -> None:
        self.sync.remove_old_notes()
        for expired in self.items.expired_spool():
            self.objects.delete(expired.name)

    def _unless_down(self, task: Callable[[], object]) -> None:
        try:
            task()
        except BucketDownError:
            if not self.objects.breaker.is_tripped:  # The breaker logs an outage once.
                raise
