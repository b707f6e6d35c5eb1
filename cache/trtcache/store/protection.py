"""Which engines must stay, and why: pins, the parts of pinned models, and aliases."""

from collections.abc import Callable
from datetime import timedelta

from trtcache.errors import listed
from trtcache.store.aliases import StoredAliases
from trtcache.store.manifest import EngineManifest

_CLOCK_DRIFT = timedelta(minutes=5)  # between the machine that built an engine and the one that moved an alias

ManifestReader = Callable[[str], EngineManifest | None]


class Protection:
    """The pins and aliases at one moment."""

    def __init__(
        self, pins: set[str], aliases: StoredAliases, manifest: ManifestReader, set_aside: ManifestReader
    ) -> None:
        """`set_aside` reads the manifest of a damaged entry. A pinned one still protects the engines of its parts."""
        self._pins = pins
        self._manifest = manifest
        wholes = filter(None, (manifest(key) or set_aside(key) for key in pins))
        self._parts = {key: whole.spec.key for whole in wholes for key in whole.part_keys}
        self.pinned_wholes = set(self._parts.values())
        self._aliased: dict[str, list[str]] = {}
        self._damaged = []
        for name, number in sorted(aliases.newest().items()):
            revision = aliases.read(name, number)
            for key in revision.keys:
                self._aliased.setdefault(key, []).append(name)
            if revision.damaged:
                self._damaged.append((name, revision.updated_at + _CLOCK_DRIFT, aliases.likely_keys(name, number)))

    def pin_reason(self, key: str) -> str | None:
        if key in self._pins:
            return f"is pinned. Unpin it first: DELETE /engines/{key}/pin"
        if whole := self._parts.get(key):
            return f"is a part of {whole}, which is pinned. Unpin that first"
        return None

    def reason(self, key: str) -> str | None:
        """Why the key's engine must stay, and what would free it. The text follows "The engine <key>"."""
        if reason := self.pin_reason(key):
            return reason
        if names := self._aliased.get(key):
            return f"is in the alias {listed(names)}. Move or delete that first"
        # A damaged revision may name any engine that existed when it was written.
        for name, written_at, likely_keys in self._damaged:
            if key in likely_keys or ((entry := self._manifest(key)) and entry.created_at <= written_at):
                return f"may be in the alias {name}, whose newest revision is damaged. Set or delete that first"
        return None
