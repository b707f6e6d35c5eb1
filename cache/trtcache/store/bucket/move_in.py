"""Moving a cache directory into a bucket. The move can be interrupted and repeated, and overwrites nothing there."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trtcache.errors import InUseError, InvalidOptionsError, UnavailableError
from trtcache.store.bucket.binding import bind, bound_to
from trtcache.store.bucket.bucket import pin_name
from trtcache.store.bucket.leases import REFERENCES
from trtcache.store.bucket.objects import sharded
from trtcache.store.bucket.tier import BucketTier
from trtcache.store.directory import Directory
from trtcache.store.disk.aliases import ATTESTATION_FILE
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.outage import BucketDownError
from trtcache.store.upkeep.space import Space

_THREADS = 4


@dataclass(frozen=True)
class Moved:
    kind: str
    name: str
    fault: str | None  # It says why the bucket does not have the item as the directory had it.


def move_in(cache_dir: Path, index_dir: Path | None, url: str) -> Iterator[Moved]:
    """Yield the result for each item. At the end, the directory is bound to the bucket."""
    source = Directory(cache_dir, index_dir)
    with closing(BucketTier(source, Space(source, None), url)) as tier:
        layout = source.layout
        layout.create()
        identity = tier.bucket.identify()
        if bound := bound_to(layout):
            if bound.id == identity.id:
                return
            raise InvalidOptionsError(
                f"The cache directory {layout.cache_dir} holds copies from {bound.url}, and not all that is there. "
                "Copy one bucket to another with the tools of their server."
            )
        if not source.try_use(alone=True):
            raise InUseError(
                f"The cache directory {layout.cache_dir} is in use by a server or another command, and what that "
                "wrote from now on would be lost. Stop it, and repeat this."
            )
        mover = _Mover(source, tier)
        with ThreadPoolExecutor(_THREADS) as pool:
            for kind in (kind for kind, rules in KINDS.items() if rules.is_shared):
                move = mover.entry if kind == "engines" else partial(mover.item, kind)
                yield from pool.map(partial(_attempt, kind, move), layout.keys(kind))
            yield from pool.map(partial(_attempt, "summaries", mover.summary), source.index.summary_ids())
        # Pins and aliases all need the same lease, so threads would only wait for each other.
        yield from (_attempt("pins", mover.pin, key) for key in sorted(source.pins.all()))
        yield from (_attempt("aliases", mover.alias, name) for name in sorted(source.revisions.all_newest(exact=True)))
        bind(layout, identity)


def _attempt(kind: str, move: Callable[[str], str | None], name: str) -> Moved:
    try:
        return Moved(kind, name, move(name))
    except BucketDownError:
        raise
    except UnavailableError as damage:
        return Moved(kind, name, damage.detail)


class _Mover:
    """Each method moves one thing, and returns what went wrong, if anything did."""

    def __init__(self, source: Directory, tier: BucketTier) -> None:
        self._source = source
        self._tier = tier
        self._bucket = tier.bucket

    def item(self, kind: Kind, key: str) -> str | None:
        if self._tier.items.share(kind, key):
            return None
        folders = self._source.folders.get(kind)
        is_intact = folders and folders.manifest(key) and not folders.fault(key)
        return "the bucket has a different one under this key, which stays" if is_intact else "it is damaged"

    def entry(self, key: str) -> str | None:
        source, entries = self._source, self._bucket.entries
        if (manifest := source.entries.manifest(key)) is None:
            return "its manifest cannot be read"
        first, use = entries.find(key).manifest, manifest.calibration
        has_table = use and source.table(use.key)
        if (
            not (first and first.keeps_engine)
            and use
            and has_table
            and not self._tier.items.share("calibration", use.key)
        ):
            return "its calibration table is not the bucket's"
        for name in source.log_and_info_faults(manifest):
            manifest = source.drop_file(manifest, name)
        if not all((source.layout.entry(key) / name).is_file() for name in manifest.files):
            return "one of its files is missing"
        with self._bucket.announcing(key):
            standing = entries.publish(source.layout.entry(key), manifest, keep_existing=lambda it: it.keeps_engine)
            if labels := source.labels.get(key):
                self._bucket.merge_labels(key, labels, overwrite=False)
        return None if standing.engine == manifest.engine else "the bucket has another build of this key, which stays"

    def summary(self, identity: str) -> None:
        if stored := self._source.index.summary(identity):
            self._bucket.objects.put(sharded("summaries", identity), stored)

    def pin(self, key: str) -> None:
        with self._bucket.leases.holding(REFERENCES), self._bucket.announcing(key):
            self._bucket.objects.put(pin_name(key), b"")

    def alias(self, name: str) -> str | None:
        ours, theirs = self._source.aliases, self._tier.revisions
        # An older revision is no substitute, because it would name the wrong engine.
        if (newest := ours.newest(name, exact=True)) is None or newest.damaged:
            return "its newest revision is damaged; set the alias again"
        numbers = reversed(ours.storage.numbers(name))
        revisions = [(number, data) for number in numbers if (data := ours.intact_bytes(name, number))]

        def add(number: int, data: bytes) -> bool:
            return theirs.add(name, number, data, ours.storage.read_bytes(name, number, ATTESTATION_FILE))

        with self._bucket.leases.holding(REFERENCES):
            # The newest revision goes first, so that no node resolves an earlier one meanwhile.
            is_ours = all(
                (it, self._tier.aliases.intact_bytes(name, it)) in revisions for it in theirs.numbers(name)[:1]
            )
            if not (is_ours and add(*revisions[-1])):
                return "the bucket has an alias of this name, which stays"
            theirs.log_move(name, newest.revision)
        for revision in revisions[:-1]:
            add(*revision)
        return None
