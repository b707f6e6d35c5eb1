"""`trtcache prune` in a bucket, while other nodes upload, build, publish and pin.

One listing gives the candidates. Each is checked again under its key's lease, just before it is deleted.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from trtcache.errors import InUseError
from trtcache.store.bucket.manifest_store import ManifestStore
from trtcache.store.bucket.objects import ObjectInfo
from trtcache.store.bucket.tier import BucketTier
from trtcache.store.bucket.uses import GRACE_SECONDS, use_name
from trtcache.store.directory import Directory
from trtcache.store.job import Job
from trtcache.store.kinds import KINDS, ProtectedBy, kept_seconds
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import MANIFEST, is_key
from trtcache.store.upkeep.prune import PlannedRemoval, plan_removal
from trtcache.store.upkeep.retention import DEFAULT_KEEP_REVISIONS, Retention
from trtcache.support.checksums import DamagedError
from trtcache.upkeep import Removed


class BucketPruner:
    def __init__(
        self,
        directory: Directory,
        tier: BucketTier,
        unused_for: float | None,
        keep_revisions: int = DEFAULT_KEEP_REVISIONS,
    ) -> None:
        self._keep_revisions = keep_revisions
        self._directory = directory
        self._tier = tier
        self._bucket = tier.bucket
        self._objects = tier.objects
        self._unused_for = unused_for
        self._items: dict[str, dict[str, list[ObjectInfo]]] = defaultdict(lambda: defaultdict(list))
        self._needed: set[tuple[str, str]] = set()
        self._gone: set[tuple[str, str]] = set()
        self._now = 0.0

    def run(self, *, dry_run: bool) -> list[Removed]:
        self._survey()
        removals = []
        for removal, remove in self._plan():
            if dry_run or remove() is not False:
                self._gone.add((removal.kind.removeprefix("bucket/"), removal.name))
                removals.append(removal)
        return removals

    def _survey(self) -> None:
        self._tier.sync.catch_up()
        self._now = self._objects.now()  # This is before the listing, so whatever the listing misses counts as new.
        jobs = self._directory.jobs.all()
        for it in self._objects.list(""):
            match it.name.split("/"):
                case ["jobs", _, name] if name.endswith(".json"):
                    with suppress(DamagedError):
                        jobs.append(Job.load(self._objects.get(it.name) or b""))
                case ["uses", kind, _, key] if is_key(key):
                    self._items[f"uses/{kind}"][key].append(it)
                case [folder, _, name, *_] if is_key(key := name.removesuffix(".json")):
                    self._items[folder][key].append(it)
        self._needed = {need for job in jobs if job.is_active for need in job.needs()}
        self._protection = self._tier.protection()
        self._retention = Retention(self._protection, self._keep_revisions)
        self._tier.sync.catch_up()
        # The index must know the table of every entry, also of one whose node died before it left a change note.
        for key in self._items["engines"]:
            if self._is_present("engines", key) and not self._directory.layout.entry(key).exists():
                self._tier.mirror.refresh(key)

    def _plan(self) -> Iterator[PlannedRemoval]:
        """Yield removals one at a time, because each one that is carried out can free further items."""
        if self._unused_for is not None:
            self._directory.index.check_users_of_tables()
            self._directory.inventory.reconcile()
        # Entries go first, since the others may be kept for their sake. Summaries and labels are not kinds of their
        # own, so they follow the rules of statistics and of uploads.
        rules = {kind: kind for kind in ("engines", *KINDS)} | {"summaries": "statistics", "labels": "blobs"}
        for folder, kind in rules.items():
            if (seconds := kept_seconds(kind, self._unused_for)) is not None:
                yield from self._unused(folder, seconds)
        for manifests in self._bucket.manifests.values():
            yield from self._unlisted(manifests)
        for it in self._tier.items.expired_spool():
            yield plan_removal("bucket/spool", it.name, it.size, "expired", partial(self._objects.delete, it.name))
        for it, abort in list(self._objects.unfinished_uploads()):
            if it.modified < self._now - GRACE_SECONDS:
                yield plan_removal("bucket/uploads", it.name, it.size, "abandoned", abort)
        yield from self._orphaned_marks()

    def _unused(self, kind: str, age: float) -> Iterator[PlannedRemoval]:
        before = self._now - max(age, GRACE_SECONDS)
        for key, objects in self._items[kind].items():
            is_old = all(it.modified < before for it in (*objects, *self._items[f"uses/{kind}"].get(key, ())))
            if is_old and self._is_present(kind, key) and self._may_go(kind, key):
                size = sum(it.size for it in objects)
                yield plan_removal(f"bucket/{kind}", key, size, "unused", partial(self._remove, kind, key, before))

    def _is_present(self, kind: str, key: str) -> bool:
        is_folder = kind in self._bucket.manifests
        has_it = any(not is_folder or it.name.endswith(f"{key}/{MANIFEST}") for it in self._items[kind].get(key, ()))
        return has_it and (kind, key) not in self._gone

    def _may_go(self, kind: str, key: str) -> bool:
        if kind == "labels":  # The labels of an entry are removed with it.
            entry = ("engines", key)
            is_in_use = self._is_present(*entry) or entry in self._gone or entry in self._needed
            return not (is_in_use or self._protection.protects(key))
        protected_by = KINDS[kind].protected_by if kind in KINDS else ProtectedBy.NOTHING
        if ProtectedBy.ENTRIES in protected_by and any(
            ("engines", it) not in self._gone for it in self._directory.index.users_of_table(key)
        ):
            return False
        return not (
            (kind, key) in self._needed or self._protection.keeps(kind, key) or self._retention.retains(kind, key)
        )

    def _remove(self, kind: str, key: str, before: float) -> bool:
        names = [it.name for it in self._items[kind][key]]

        def is_still_unused() -> bool:
            evidence = [*names, use_name(kind, key), *([self._bucket.entries.manifest_name(key)] * (kind == "labels"))]
            return all(it is None or it.modified < before for it in map(self._objects.head, evidence))

        if kind == "engines":
            with suppress(InUseError):
                return self._tier.remove_entry(key, is_still_unused)
            return False
        with self._bucket.leases.holding(key):
            if not is_still_unused():
                return False
            for name in sorted(names, key=lambda name: not name.endswith(MANIFEST)):
                self._objects.delete(name)
        if kind == "blobs":
            self._mark_sources_pruned(f"sha256:{key}")
        if kind == "labels" or (kind in KINDS and KINDS[kind].is_mirrored):
            with self._bucket.announcing(key):
                self._tier.mirror.refresh(key)
        return True

    def _mark_sources_pruned(self, digest: str) -> None:
        """A node's records tell from the manifest whether a source is kept, because they must not ask the bucket."""

        def marked(entry: EngineManifest) -> EngineManifest:
            if entry.source is None or digest not in entry.source.digests:
                return entry
            return entry.model_copy(update={"source": entry.source.model_copy(update={"pruned": True})})

        for key in self._entries_by_input.get(digest, ()):
            self._tier.amend(key, marked)

    @cached_property
    def _entries_by_input(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for entry in filter(None, map(self._directory.entries.manifest, self._items["engines"])):
            for digest in entry.source.digests if entry.source else ():
                found[digest].append(entry.key)
        return found

    def _unlisted(self, manifests: ManifestStore[Any]) -> Iterator[PlannedRemoval]:
        """Files that no manifest lists. Their publisher lost a race or died, or their item was replaced."""
        kind = manifests.kind

        def is_unlisted(key: str, name: str) -> bool:
            if (found := manifests.find(key)).manifest is None:
                return found.data is None  # A manifest that cannot be read may be from a newer trtcache.
            files = found.manifest.files
            return name not in [manifests.backup_name(key), *(manifests.file_name(key, *it) for it in files.items())]

        def remove(key: str, it: ObjectInfo) -> bool:
            with self._bucket.leases.holding(key):
                if may_go := is_unlisted(key, it.name):  # A publisher that still needs the file sends it again.
                    self._objects.delete(it.name)
                return may_go

        for key, objects in self._items[kind].items():
            if (kind, key) in self._gone:
                continue
            known = self._directory.folders[kind].files(key) if self._is_present(kind, key) else {}
            listed = {manifests.file_name(key, *file) for file in known.items()} | {manifests.manifest_name(key)}
            listed |= {manifests.backup_name(key)} if known else set()
            for it in objects:
                if it.name not in listed and it.modified < self._now - GRACE_SECONDS and is_unlisted(key, it.name):
                    name = it.name.removeprefix(f"{kind}/{key[:2]}/")
                    yield plan_removal(f"bucket/{kind}", name, it.size, "in no manifest", partial(remove, key, it))

    def _orphaned_marks(self) -> Iterator[PlannedRemoval]:
        """The use marks of items that are gone. An item that is stored again has a new time of its own."""
        for folder in [folder for folder in self._items if folder.startswith("uses/")]:
            kind = folder.removeprefix("uses/")
            for key, (mark,) in self._items[folder].items():
                if mark.modified < self._now - GRACE_SECONDS and not self._is_present(kind, key):
                    yield plan_removal(
                        "bucket/uses", f"{kind}/{key}", 0, "idle", partial(self._objects.delete, mark.name)
                    )
