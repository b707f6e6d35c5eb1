"""`trtcache prune` in a bucket, while other nodes upload, build, publish and pin.

One listing gives the candidates. Each is looked at again, under its key's guard, just before it goes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from trtcache.errors import InUseError
from trtcache.store.bucket.objects import Listed
from trtcache.store.bucket.shelves import Manifest, ManifestStore, files_of
from trtcache.store.bucket.uses import GRACE_SECONDS, use_name
from trtcache.store.jobs import Job
from trtcache.store.layout import MANIFEST, Kind, is_key
from trtcache.store.removal import LEFTOVER_SECONDS, Removal
from trtcache.support.checksums import DamagedError, FileDigest

if TYPE_CHECKING:
    from trtcache.store.bucket.store import BucketStore

_Planned = tuple[Removal, Callable[[], object]]


def needs_of(job: Job) -> list[tuple[Kind, str]]:
    """What a job reads or makes; the table first, as that is what must reach the bucket soonest."""
    spec = job.spec
    needs: list[tuple[Kind, str]] = [("calibration", spec.calibration.key)] if spec.calibration else []
    runs = (spec.calibration and spec.calibration.statistics, spec.lowering and spec.lowering.ranges)
    needs += [("statistics", run.key) for run in runs if run]
    if job.makes_engine:
        needs += [("engines", spec.key), ("models", spec.key)]
    elif not job.makes_table:
        needs.append(("statistics", spec.key))  # an analysis
    return needs + [("blobs", digest.removeprefix("sha256:")) for digest in job.request.digests()]


class Collection:
    def __init__(self, store: "BucketStore", unused_for: float | None) -> None:
        self._store = store
        self._remote = store.remote
        self._objects = store.objects
        self._unused_for = unused_for
        self._items: dict[str, dict[str, list[Listed]]] = defaultdict(lambda: defaultdict(list))
        self._needed: set[tuple[str, str]] = set()
        self._gone: set[tuple[str, str]] = set()
        self._now = 0.0

    def carry_out(self, *, dry_run: bool) -> list[Removal]:
        self._survey()
        removals = []
        for removal, remove in self._spec():
            if dry_run or remove() is not False:
                self._gone.add((removal.kind.removeprefix("bucket/"), removal.name))
                removals.append(removal)
        return removals

    def _survey(self) -> None:
        self._store.catch_up()
        self._now = self._objects.now()  # before the listing, so that all that it misses counts as fresh
        jobs = self._store.jobs.all()
        for it in self._objects.list(""):
            match it.name.split("/"):
                case ["jobs", _, name] if name.endswith(".json"):
                    with suppress(DamagedError):
                        jobs.append(Job.load(self._objects.get(it.name) or b""))
                case ["uses", kind, _, key] if is_key(key):
                    self._items[f"uses/{kind}"][key].append(it)
                case [folder, _, name, *_] if is_key(key := name.removesuffix(".json")):
                    self._items[folder][key].append(it)
        self._needed = {need for job in jobs if job.is_active for need in needs_of(job)}
        self._protection = self._store.protection()
        self._needed |= {("damaged", key) for key in self._protection.pinned_wholes}
        self._store.catch_up()
        for key in self._items["engines"]:  # the index must know each one's table, also if its note was never left
            if self._is_present("engines", key) and not self._store.layout.entry(key).exists():
                self._store.look_again(key)

    def _spec(self) -> Iterator[_Planned]:
        """Lazily, as what has gone decides what else may."""
        leftover = LEFTOVER_SECONDS if self._unused_for is None else min(self._unused_for, LEFTOVER_SECONDS)
        if self._unused_for is not None:
            self._store.index.check_users_of_tables()
            self._store.inventory.reconcile()
            for kind in ("engines", "models", "calibration", "statistics", "summaries"):
                yield from self._unused(kind, self._unused_for)
        for kind in ("blobs", "damaged", "labels"):
            yield from self._unused(kind, leftover)
        yield from self._unlisted(self._remote.entries)
        yield from self._unlisted(self._remote.tables)
        yield from self._unlisted(self._remote.models)
        for it in self._store.spool.expired_in_bucket():
            yield Removal("bucket/spool", it.name, it.size, "expired"), partial(self._objects.delete, it.name)
        for it, abort in list(self._objects.unfinished_uploads()):
            if it.modified < self._now - GRACE_SECONDS:
                yield Removal("bucket/uploads", it.name, it.size, "abandoned"), abort
        yield from self._idle_marks()

    def _unused(self, kind: str, age: float) -> Iterator[_Planned]:
        before = self._now - max(age, GRACE_SECONDS)
        for key, objects in self._items[kind].items():
            is_old = all(it.modified < before for it in (*objects, *self._items[f"uses/{kind}"].get(key, ())))
            if is_old and self._is_present(kind, key) and self._may_go(kind, key):
                size = sum(it.size for it in objects)
                yield Removal(f"bucket/{kind}", key, size, "unused"), partial(self._remove, kind, key, before)

    def _is_present(self, kind: str, key: str) -> bool:
        is_folder = kind in ("engines", "models", "calibration")
        has_it = any(not is_folder or it.name.endswith(f"{key}/{MANIFEST}") for it in self._items[kind].get(key, ()))
        return has_it and (kind, key) not in self._gone

    def _may_go(self, kind: str, key: str) -> bool:
        if kind == "calibration" and any(
            ("engines", it) not in self._gone for it in self._store.index.users_of_table(key)
        ):
            return False
        if kind in ("engines", "models", "labels") and self._protection.reason(key):
            return False
        if kind == "labels" and (
            self._is_present("engines", key) or any(("engines", key) in it for it in (self._gone, self._needed))
        ):
            return False
        return (kind, key) not in self._needed

    def _remove(self, kind: str, key: str, before: float) -> bool:
        names = [it.name for it in self._items[kind][key]]

        def is_still_unused() -> bool:
            witnesses = [*names, use_name(kind, key), *([self._remote.entries.manifest_name(key)] * (kind == "labels"))]
            return all(it is None or it.modified < before for it in map(self._objects.head, witnesses))

        if kind == "engines":
            with suppress(InUseError):
                return self._store.remove_from_bucket(key, is_still_unused)
            return False
        with self._remote.guards.holding(key):
            if not is_still_unused():
                return False
            for name in sorted(names, key=lambda name: not name.endswith(MANIFEST)):
                self._objects.delete(name)
        if kind in ("models", "labels"):
            with self._remote.announcing(key):
                self._store.look_again(key)
        return True

    def _unlisted(self, shelf: ManifestStore[Manifest]) -> Iterator[_Planned]:
        """The files of publishers that lost a race or died, and of entries that were replaced or set aside."""

        def is_unlisted(key: str, name: str) -> bool:
            if (found := shelf.find(key)).manifest is None:
                return found.data is None  # one that cannot be read may be a newer trtcache's
            files: dict[str, FileDigest] = files_of(found.manifest)
            return name not in [shelf.backup_name(key), *(shelf.file_name(key, *file) for file in files.items())]

        def remove(key: str, it: Listed) -> bool:
            with self._remote.guards.holding(key):
                if may_go := is_unlisted(key, it.name):  # a publisher that still wants it sends it again
                    self._objects.delete(it.name)
                return may_go

        for key, objects in self._items[shelf.kind].items():
            if (shelf.kind, key) in self._gone:
                continue
            known = self._store.mirror.listed(shelf, key) if self._is_present(shelf.kind, key) else {}
            listed = {shelf.file_name(key, name, digest) for name, digest in known.items()} | {shelf.manifest_name(key)}
            listed |= {shelf.backup_name(key)} if known else set()
            for it in objects:
                if it.name not in listed and it.modified < self._now - GRACE_SECONDS and is_unlisted(key, it.name):
                    name = it.name.removeprefix(f"{shelf.kind}/{key[:2]}/")
                    yield Removal(f"bucket/{shelf.kind}", name, it.size, "in no manifest"), partial(remove, key, it)

    def _idle_marks(self) -> Iterator[_Planned]:
        """Of items that are not there. One that comes back has a fresh time of its own."""
        for folder in [folder for folder in self._items if folder.startswith("uses/")]:
            kind = folder.removeprefix("uses/")
            for key, (mark,) in self._items[folder].items():
                if mark.modified < self._now - GRACE_SECONDS and not self._is_present(kind, key):
                    yield Removal("bucket/uses", f"{kind}/{key}", 0, "idle"), partial(self._objects.delete, mark.name)
