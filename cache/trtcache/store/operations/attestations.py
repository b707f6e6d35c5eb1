"""Storing the attestations of engines and of alias revisions. The store never reads what they say.

An engine's attestation is a member of its manifest. So it appears together with the engine, has the manifest's backup,
and is on every node of a bucket. A revision never changes, so its attestation is a file beside it.
"""

from typing import TYPE_CHECKING

from trtcache.store.directory import Directory
from trtcache.store.disk.aliases import ATTESTATION_FILE
from trtcache.store.manifests import EngineManifest

if TYPE_CHECKING:  # Importing the tier loads boto3, which is optional.
    from trtcache.store.bucket.tier import BucketTier


class Attestations:
    def __init__(self, directory: Directory, tier: "BucketTier | None") -> None:
        self._directory = directory
        self._tier = tier
        self._revisions = (tier.aliases if tier else directory.aliases).storage

    def put_for_entry(self, manifest: EngineManifest, bundle: str) -> bool:
        """Give an entry this attestation. Returns False if the entry has gone, or has been built again."""

        def changed(latest: EngineManifest) -> EngineManifest:
            is_same = (latest.created_at, latest.engine) == (manifest.created_at, manifest.engine)
            return latest.model_copy(update={"attestation": bundle}) if is_same else latest

        directory, key = self._directory, manifest.key
        with directory.locks.changing(key):
            if self._tier:
                self._tier.amend(key, changed)
            elif latest := directory.entries.manifest(key):
                try:
                    directory.entries.rewrite_manifest(changed(latest))
                finally:
                    directory.inventory.refresh("engines", key)
            return bool((stored := directory.entries.manifest(key)) and stored.attestation == bundle)

    def of_revision(self, name: str, number: int) -> bytes | None:
        return self._revisions.read_bytes(name, number, ATTESTATION_FILE)

    def put_for_revision(self, name: str, number: int, bundle: bytes) -> None:
        """Sign a revision that exists. A new revision is stored together with its attestation."""
        self._revisions.write_bytes(name, number, ATTESTATION_FILE, bundle)
