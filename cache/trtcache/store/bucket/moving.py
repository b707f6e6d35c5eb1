"""Moving a cache directory into a bucket. It can be broken off and repeated, and overwrites nothing there."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trtcache.errors import InUseError, InvalidOptionsError, UnavailableError
from trtcache.store.bucket.binding import bind, bound_to
from trtcache.store.bucket.guards import REFERENCES
from trtcache.store.bucket.mirror import pin_name
from trtcache.store.bucket.references import merge_labels
from trtcache.store.bucket.store import BucketStore
from trtcache.store.entries import keeps_engine
from trtcache.store.outage import BucketDownError
from trtcache.store.store import Store

_THREADS = 4


@dataclass(frozen=True)
class Moved:
    kind: str
    name: str
    fault: str | None  # why the bucket does not have it as the directory did


def move_in(cache_dir: Path, index_dir: Path | None, url: str) -> Iterator[Moved]:
    """At the end the directory is the bucket's tier."""
    with closing(Store(cache_dir, index_dir)) as source, closing(BucketStore(cache_dir, index_dir, None, url)) as tier:
        layout = source.layout
        layout.create()
        identity = tier.remote.identify()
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
        # Whatever an item refers to goes before it.
        steps: list[tuple[str, list[str], Callable[[str], str | None]]] = [
            ("calibration", layout.keys("calibration"), mover.table),
            ("engines", layout.keys("engines"), mover.entry),
            ("pins", sorted(source.pins.all()), mover.pin),
            ("aliases", source.aliases.names(), mover.alias),
            ("models", layout.keys("models"), mover.model),
            ("statistics", layout.keys("statistics"), mover.statistics),
            ("summaries", source.index.remembered(), tier.summaries.share),
            ("blobs", layout.keys("blobs"), mover.blob),
        ]
        with ThreadPoolExecutor(_THREADS) as pool:
            for kind, names, move in steps:
                each = map if kind in ("pins", "aliases") else pool.map  # threads would only contend for their guard
                yield from each(partial(_attempt, kind, move), names)
        bind(layout, identity)


def _attempt(kind: str, move: Callable[[str], str | None], name: str) -> Moved:
    try:
        return Moved(kind, name, move(name))
    except BucketDownError:
        raise
    except UnavailableError as damage:
        return Moved(kind, name, damage.detail)


class _Mover:
    """Each method returns what went wrong, if anything."""

    def __init__(self, source: Store, tier: BucketStore) -> None:
        self._source = source
        self._tier = tier
        self._remote = tier.remote

    def table(self, key: str) -> str | None:
        if self._source.tables.get(key) is None:
            return "it is damaged"
        return None if self._tier.tables.share(key) else "the bucket has other scales under this key, which stay"

    def entry(self, key: str) -> str | None:
        source, shelf = self._source, self._remote.entries
        if (manifest := source.entries.manifest(key)) is None:
            return "its manifest cannot be read"
        first = shelf.find(key).manifest
        if (
            not (first and keeps_engine(first))
            and (use := manifest.calibration)
            and not self._tier.tables.share(use.key)
        ):
            return "its calibration table is not the bucket's"
        manifest = source.drop_damaged_files(key) or manifest
        if not all((source.layout.entry(key) / name).is_file() for name in manifest.files):
            return "one of its files is missing"
        with self._remote.announcing(key):
            standing = shelf.publish(source.layout.entry(key), manifest, stands=keeps_engine)
            if labels := source.labels.get(key):
                merge_labels(self._remote, key, labels, overwrite=False)
        return None if standing.engine == manifest.engine else "the bucket has another build of this key, which stays"

    def pin(self, key: str) -> None:
        with self._remote.guards.holding(REFERENCES), self._remote.announcing(key):
            self._remote.objects.put(pin_name(key), b"")

    def alias(self, name: str) -> str | None:
        ours, theirs = self._source.aliases, self._tier.aliases
        ours.current(name)  # raises if it is damaged, as an older revision must not stand in
        revisions = [
            (number, it) for number in reversed(ours.revisions(name)) if (it := ours.sound_bytes(name, number))
        ]
        with self._remote.guards.holding(REFERENCES):
            # The newest first, so that no node resolves an earlier one meanwhile.
            is_ours = all((it, theirs.sound_bytes(name, it)) in revisions for it in theirs.revisions(name)[:1])
            is_ours = is_ours and all(theirs.add_unchecked(name, *newest) for newest in revisions[-1:])
        if not is_ours:
            return "the bucket has an alias of this name, which stays"
        for revision in revisions[:-1]:
            theirs.add_unchecked(name, *revision)
        return None

    def model(self, key: str) -> str | None:
        if not self._source.models.is_whole(key):
            return "it is damaged"
        self._tier.models.share(key)
        return None

    def statistics(self, key: str) -> str | None:
        self._tier.statistics.share(key)
        return None if self._source.statistics.get(key) is not None else "it is damaged"

    def blob(self, key: str) -> str | None:
        return None if self._tier.blobs.share(f"sha256:{key}") else "it is damaged"
