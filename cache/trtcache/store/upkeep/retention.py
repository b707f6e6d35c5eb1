"""What is kept for a rebuild or a rollback: sources, and the engines of each alias's last revisions.

Unlike a pin or an alias, retention does not stop a deletion, and gives way if the cache would otherwise be full.
"""

from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import islice

from trtcache.aliases import Revision
from trtcache.store.disk.aliases import AliasHistory
from trtcache.store.kinds import KINDS, LEFTOVER_SECONDS, Kind
from trtcache.store.upkeep.protection import Protection

DEFAULT_KEEP_REVISIONS = 3


class Retention:
    """Nothing is read until an item is asked about, because most rounds of pruning find no candidate."""

    def __init__(self, protection: Protection, keep_revisions: int) -> None:
        self._protection = protection
        self._keep_revisions = keep_revisions

    def retains(self, kind: Kind, key: str) -> bool:
        if kind not in KINDS or KINDS[kind].retained_rank is None:
            return False
        if kind == "blobs":
            # A damaged revision may name any engine, so it may need any source.
            return bool(self._protection.aliases.damaged) or key in self._source_files
        return key in self._earlier_keys

    @cached_property
    def _earlier(self) -> list[Revision]:
        aliases = self._protection.aliases
        deleted_since = datetime.now(UTC) - timedelta(seconds=LEFTOVER_SECONDS)
        history, count = aliases.history, self._keep_revisions
        numbers = {
            name: _numbers_before(history, name, newest.revision)
            for name, newest in aliases.newest.items()
            if count and newest.revision > 1
            if not (newest.is_deletion and newest.updated_at < deleted_since)
        }
        # Reading the revisions together first lets a bucket fetch them in parallel.
        history.read_many([(name, number) for name, own in numbers.items() for number in own[:count]])
        earlier: list[Revision] = []
        for name, own in numbers.items():
            revisions = (history.read(name, number) for number in own)
            # A rollback skips deletions and damaged revisions, so they do not count here either.
            earlier += islice((it for it in revisions if it.by_member), count)
        return earlier

    @cached_property
    def _earlier_keys(self) -> set[str]:
        return {key for revision in self._earlier for key in revision.keys_with_parts}

    @cached_property
    def _source_files(self) -> set[str]:
        """The digests of the source files to keep. A part needs none, as its partitioned model's entry has them."""
        protection = self._protection
        revisions = [*protection.aliases.newest.values(), *self._earlier]
        keys = protection.pins.union(key for revision in revisions for key in revision.keys)
        sources = (entry.source for entry in map(protection.last_manifest, keys) if entry and entry.source)
        return {digest.removeprefix("sha256:") for source in sources for digest in source.digests}


def _numbers_before(history: AliasHistory, name: str, newest: int) -> list[int]:
    return [number for number in history.storage.numbers(name) if number < newest]
