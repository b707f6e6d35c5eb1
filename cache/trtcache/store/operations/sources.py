"""The sources of entries: recording them, and telling whether their files are still there."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from trtcache.store.directory import Directory
from trtcache.store.manifests import EngineManifest, StoredSource
from trtcache.store.names import blob_key
from trtcache.store.operations.entries import Entries
from trtcache.store.operations.uploads import Uploads

if TYPE_CHECKING:  # Importing the tier loads boto3, which is optional.
    from trtcache.store.bucket.tier import BucketTier


class Sources:
    def __init__(self, directory: Directory, tier: "BucketTier | None", entries: Entries, uploads: Uploads) -> None:
        self._directory = directory
        self._tier = tier
        self._entries = entries
        self._uploads = uploads

    def is_kept(self, source: StoredSource) -> bool:
        """Whether all the files are stored. A record needs this, so it never asks the bucket."""
        if source.imported or source.pruned:
            return False
        return self._tier is not None or all(self._directory.layout.blob(it).exists() for it in source.digests)

    def set_aside(self, key: str) -> EngineManifest | None:
        """The manifest of an entry whose engine was damaged. Its source can build the engine again."""
        return (self._tier.bucket.entries if self._tier else self._directory.entries).set_aside_manifest(key)

    def dependency_paths(self, digests: Iterable[str]) -> list[Path]:
        """The folders that change when one of these files comes or goes, but not when it is used."""
        return list(dict.fromkeys(self._directory.layout.blob(digest).parent for digest in digests))

    def offer(self, manifest: EngineManifest, offered: StoredSource) -> EngineManifest:
        """Record a hit's files as the entry's source if it has none, or mark its source as stored again."""
        source = manifest.source or offered
        if source.imported or not set(source.digests) <= set(offered.digests) or not self._hold(source):
            return manifest
        return self._store(manifest, source.model_copy(update={"pruned": False, "wanted": False}))

    def secure(self, key: str) -> bool:
        """Prepare for a pin or an alias, which will keep the entry's source. Returns whether the files are there."""
        if (manifest := self._entries.manifest(key)) is None or (source := manifest.source) is None or source.imported:
            return False
        is_there = self._hold(source)
        self._store(
            manifest, source.model_copy(update={"pruned": bool(self._tier) and not is_there, "wanted": not is_there})
        )
        return is_there

    def _hold(self, source: StoredSource) -> bool:
        """Mark the files as used, so that a prune that is under way leaves them. A bucket gets this node's copies."""
        if self._tier:
            return all(self._tier.items.share("blobs", blob_key(digest)) for digest in source.digests)
        return all(map(self._uploads.touch, source.digests))

    def _store(self, manifest: EngineManifest, source: StoredSource) -> EngineManifest:
        def changed(latest: EngineManifest) -> EngineManifest:
            is_same_source = latest.source is None or latest.source.request == source.request
            is_same_entry = latest.created_at == manifest.created_at
            return latest.model_copy(update={"source": source}) if is_same_entry and is_same_source else latest

        if manifest.source == source:
            return manifest
        directory, key = self._directory, manifest.key
        with directory.locks.changing(key):
            if self._tier:
                self._tier.amend(key, changed)
            elif (latest := self._entries.manifest(key)) and (new := changed(latest)) != latest:
                directory.entries.rewrite_manifest(new)
                directory.inventory.refresh("engines", key)
            return self._entries.manifest(key) or manifest
