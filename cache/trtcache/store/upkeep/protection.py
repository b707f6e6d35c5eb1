"""Which engines must stay, and why: pins, the parts of pinned models, and aliases."""

from collections.abc import Callable
from datetime import datetime, timedelta

from trtcache.aliases import Revision
from trtcache.errors import InUseError, listed
from trtcache.store.directory import Directory
from trtcache.store.disk.aliases import AliasHistory
from trtcache.store.kinds import KINDS, Kind, ProtectedBy
from trtcache.store.manifests import EngineManifest

_CLOCK_DRIFT = timedelta(minutes=5)  # The machine that built an engine and the one that moved an alias may disagree.
ManifestReader = Callable[[str], EngineManifest | None]


class AliasUse:
    """The aliases that name each key. It is computed again only when an alias has moved."""

    def __init__(self, history: AliasHistory, newest: dict[str, Revision]) -> None:
        self.history = history
        self.newest = newest
        self.names_by_key: dict[str, list[str]] = {}
        self.damaged: list[tuple[str, datetime, set[str]]] = []
        for name, revision in sorted(newest.items()):
            for key in revision.keys_with_parts:
                self.names_by_key.setdefault(key, []).append(name)
            if revision.damaged:
                keys = history.likely_keys(name, revision.revision)
                self.damaged.append((name, revision.updated_at + _CLOCK_DRIFT, keys))


class Protection:
    """The pins and aliases at one moment."""

    def __init__(self, pins: set[str], aliases: AliasUse, manifest: ManifestReader, set_aside: ManifestReader) -> None:
        """`set_aside` reads the manifest of a damaged entry, since a pinned one still protects its parts."""
        self.pins = pins
        self.aliases = aliases
        self._manifest = manifest
        self._set_aside = set_aside
        models = filter(None, map(self.last_manifest, pins))
        self._model_by_part = {key: model.key for model in models for key in model.part_keys}
        self.pinned_models = set(self._model_by_part.values())

    @classmethod
    def of(cls, directory: Directory, aliases: AliasUse | None = None) -> "Protection":
        """The protection in a directory that has no bucket. By default, every alias is read again."""
        aliases = aliases or AliasUse(directory.aliases, directory.aliases.all_newest(exact=True))
        return cls(directory.pins.all(), aliases, directory.entries.manifest, directory.entries.set_aside_manifest)

    def last_manifest(self, key: str) -> EngineManifest | None:
        """An entry's manifest, even if the entry has been set aside as damaged."""
        return self._manifest(key) or self._set_aside(key)

    def keeps(self, kind: Kind, key: str) -> bool:
        """Whether a pin or an alias keeps an item from being evicted or pruned."""
        protected_by = KINDS[kind].protected_by if kind in KINDS else ProtectedBy.NOTHING
        if ProtectedBy.PINNED_MODELS in protected_by and key in self.pinned_models:
            return True
        return ProtectedBy.REFERENCES in protected_by and self.protects(key)

    def protects(self, key: str) -> bool:
        return self.refusal(key) is not None

    def pin_refusal(self, key: str) -> InUseError | None:
        """The error for removing or cancelling an engine that a pin protects."""
        if key in self.pins:
            return InUseError(f"The engine {key} is pinned. Unpin it first.", remedy="unpin", key=key)
        if model := self._model_by_part.get(key):
            detail = f"The engine {key} is a part of {model}, which is pinned. Unpin that first."
            return InUseError(detail, remedy="unpin", key=model)
        return None

    def refusal(self, key: str) -> InUseError | None:
        """The error for removing an engine that a pin or an alias protects."""
        if refusal := self.pin_refusal(key):
            return refusal
        if names := self.aliases.names_by_key.get(key):
            detail = f"The engine {key} is in the alias {listed(names)}. Move or delete that first."
            return InUseError(detail, remedy="list_aliases", aliases=names)
        # A damaged revision may name any engine that existed when it was written.
        for name, written_at, likely_keys in self.aliases.damaged:
            if key in likely_keys or ((entry := self._manifest(key)) and entry.created_at <= written_at):
                return InUseError(
                    f"The engine {key} may be in the alias {name}, whose newest revision is damaged. Set or delete "
                    "that first."
                )
        return None
