"""Storing entries and alias revisions that were made elsewhere."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from trtcache.aliases import Revision
from trtcache.errors import InUseError, NotFoundError, PreconditionFailedError
from trtcache.store.directory import Directory
from trtcache.store.disk.aliases import StoredRevision
from trtcache.store.manifests import EngineManifest
from trtcache.store.operations.entries import Entries
from trtcache.store.operations.publishing import Publisher
from trtcache.support import durable

if TYPE_CHECKING:  # Importing the tier loads boto3, which is optional.
    from trtcache.store.bucket.tier import BucketTier


class Imports:
    def __init__(self, directory: Directory, tier: "BucketTier | None", entries: Entries, publisher: Publisher) -> None:
        self._directory = directory
        self._tier = tier
        self._entries = entries
        self._publisher = publisher
        self._history = tier.aliases if tier else directory.aliases

    def existing(self, manifest: EngineManifest) -> EngineManifest | None:
        """The key's entry, if it has the same engine. Raises InUseError if it has other bytes."""
        self._entries.refresh(key := manifest.key)
        if (first := self._entries.get(key)) is None or not first.keeps_engine:
            return None
        if first.essential_files != manifest.essential_files:
            raise InUseError(
                f"The cache has other bytes under the key {key}, from another build. An engine is never replaced, so "
                "delete the one that is here first.",
                key=key,
            )
        return first

    def add_entry(self, folder: Path, manifest: EngineManifest, labels: dict[str, str]) -> bool:
        """Make a folder the key's entry, and end any job of the key. Returns False if the entry was there already.

        The caller has reserved the room, and has verified the files.
        """
        key = manifest.key
        if self._tier and not self.existing(manifest):  # The large files go before the lock is taken.
            self._tier.bucket.entries.send(key, folder, manifest.files)
        with self._directory.locks.changing(key):
            is_new = not self.existing(manifest) and self._publisher.move_in(
                folder, manifest, replace=self._entries.manifest(key) is not None
            )
            if not is_new:
                self.existing(manifest)  # Another node may just have published other bytes.
                durable.sync(self._directory.layout.entry(key).parent)  # An earlier import may have died before this.
            self._entries.close_job(manifest, labels)
        self._directory.usage.note("engines", key)
        return is_new

    def has_revision(self, name: str, revision: Revision) -> bool:
        """Whether the alias has this revision. Raises PreconditionFailedError if it has passed it another way."""
        newest, number = self._history.storage.newest(name, exact=True), revision.revision
        if newest < number:
            return False
        if number in (numbers := self._history.storage.numbers(name)):
            if self._history.read(name, number).has_engines_of(revision):
                return True
            fault = "has other engines"
        else:
            fault = f"was never imported, and {numbers[0]} was"
        raise PreconditionFailedError(
            f"The archive has revision {number} of the alias {name}. Here the alias is at revision {newest}, and "
            f"revision {number} {fault}. Export a revision after {newest}, or export the engines by their keys and set "
            "the alias here."
        )

    def add_revision(self, name: str, revision: Revision, attestation: bytes | None) -> bool:
        """Store a revision under its own number. Returns False if the alias has it already."""
        data, number = StoredRevision(name=name, **vars(revision)).dump(), revision.revision
        # In a directory, the space lock keeps the engines from being evicted or deleted before the revision exists.
        with nullcontext() if self._tier else self._directory.locks.space():
            while not self.has_revision(name, revision):
                if gone := [key for key in revision.keys_with_parts if self._entries.manifest(key) is None]:
                    raise NotFoundError(
                        f"The engine {gone[0]} was removed during the import. Import the archive again."
                    )
                if (
                    self._tier.add_revision(name, revision, data, attestation)
                    if self._tier
                    else self._history.storage.add(name, number, data, attestation)
                ):
                    return True
        if self._tier and self._history.storage.newest(name, exact=True) == number:
            self._tier.add_revision(name, revision, None)  # An earlier import may have died before it told the nodes.
        return False
