"""The sources of entries: recording them, and telling whether their files are still there."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from trtcache.keys.specs import BuildSpec
from trtcache.store.directory import Directory
from trtcache.store.manifests import EngineManifest, StoredSource, Substitute
from trtcache.store.names import blob_key
from trtcache.store.operations.entries import Entries
from trtcache.store.operations.references import References
from trtcache.store.operations.uploads import Uploads

if TYPE_CHECKING:  # Importing the tier loads boto3, which is optional.
    from trtcache.store.bucket.tier import BucketTier


class Sources:
    def __init__(
        self,
        directory: Directory,
        tier: "BucketTier | None",
        entries: Entries,
        uploads: Uploads,
        references: References,
    ) -> None:
        self._directory = directory
        self._tier = tier
        self._entries = entries
        self._uploads = uploads
        self._references = references

    def is_kept(self, source: StoredSource) -> bool:
        """Whether all of a source's files are stored. Every record shows this, so the bucket is never asked."""
        if source.imported or source.pruned:
            return False
        return self._tier is not None or all(self._directory.layout.blob(it).exists() for it in source.digests)

    def asks_for_files(self, key: str, source: StoredSource) -> bool:
        """Whether the next build request for an entry should upload its files, although that request is a hit."""
        if source.imported or self.is_kept(source):
            return False
        if source.wanted or self._tier:
            return source.wanted
        # A directory can also lose the files after the pin or the alias was made, when it is full or damaged.
        return self._references.is_pinned(key) or self._references.is_aliased(key)

    def set_aside(self, key: str) -> EngineManifest | None:
        """The manifest of an entry whose engine was damaged. Its source can build the engine again."""
        return (self._tier.bucket.entries if self._tier else self._directory.entries).set_aside_manifest(key)

    def dependency_paths(self, digests: Iterable[str]) -> list[Path]:
        """The folders that change when one of these files comes or goes, but not when it is used."""
        return list(dict.fromkeys(self._directory.layout.blob(digest).parent for digest in digests))

    def record_from_hit(self, manifest: EngineManifest, of_hit: StoredSource, spec: BuildSpec) -> EngineManifest:
        """Give an entry the files of a hit: as its first source, as its own files again, or as their substitute."""
        source = manifest.source or of_hit
        if source.imported:
            return manifest
        own = source.as_built()
        if set(own.digests) <= set(of_hit.digests):
            choices = [own]
        else:  # A stored substitute stays while its files do, so that two equal requests do not take turns.
            substitutes = [source.substitute, Substitute(request=of_hit.request, names=of_hit.names, spec=spec)]
            choices = [own, *(own.model_copy(update={"substitute": it}) for it in substitutes if it)]
        stored = next(filter(self._mark_used, choices), None)
        return self._write(manifest, stored) if stored else manifest

    def prepare_to_keep(self, key: str) -> bool:
        """Call this when an entry is pinned or aliased. Returns whether its source's files are stored.

        If they are not, the entry is marked so that the next build request uploads them.
        """
        if (manifest := self._entries.manifest(key)) is None or (source := manifest.source) is None or source.imported:
            return False
        is_there = self._mark_used(source)
        self._write(
            manifest, source.model_copy(update={"pruned": bool(self._tier) and not is_there, "wanted": not is_there})
        )
        return is_there

    def _mark_used(self, source: StoredSource) -> bool:
        """Keep a running prune from removing the files, and send a bucket any that it lacks.

        Returns whether all the files exist.
        """
        if self._tier:
            return all(self._tier.items.share("blobs", blob_key(digest)) for digest in source.digests)
        return all(map(self._uploads.touch, source.digests))

    def _write(self, manifest: EngineManifest, source: StoredSource) -> EngineManifest:
        """Put a source in a manifest, unless the entry was built again or gained another source meanwhile."""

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
