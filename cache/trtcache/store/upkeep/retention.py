"""What is kept for a rebuild or a rollback: sources, and the engines of each alias's last revisions.

Unlike a pin or an alias, retention does not stop a deletion, and gives way if the cache would otherwise be full.
"""

from datetime import UTC, datetime, timedelta
from functools import cached_property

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
            return key in self._inputs
        return key in self._earlier_keys

    @cached_property
    def _earlier(self) -> list[Revision]:
        aliases = self._protection.aliases
        deleted_since = datetime.now(UTC) - timedelta(seconds=LEFTOVER_SECONDS)
        wanted = [
            (name, number)
            for name, newest in aliases.newest.items()
            if self._keep_revisions and newest.revision > 1
            if not (newest.is_deletion and newest.updated_at < deleted_since)
            for number in _numbers_before(aliases.history, name, newest.revision)[: self._keep_revisions]
        ]
        return aliases.history.read_many(wanted)

    @cached_property
    def _earlier_keys(self) -> set[str]:
        return {key for revision in self._earlier for key in revision.keys_with_parts}

    @cached_property
    def _inputs(self) -> set[str]:
        """The inputs of a part are left out, because the entry of its partitioned model holds them."""
        protection = self._protection
        revisions = [*protection.aliases.newest.values(), *self._earlier]
        keys = protection.pins.union(key for revision in revisions for key in revision.keys)
        sources = (entry.source for entry in map(protection.last_manifest, keys) if entry and entry.source)
        return {digest.removeprefix("sha256:") for source in sources for digest in source.digests}


def _numbers_before(history: AliasHistory, name: str, newest: int) -> list[int]:
    return [number for number in history.storage.numbers(name) if number < newest]
