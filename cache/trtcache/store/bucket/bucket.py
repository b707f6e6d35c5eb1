"""One bucket: its objects, leases, use marks and manifests. This class knows nothing of a cache directory."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trtcache.errors import UnavailableError
from trtcache.store.bucket.leases import Leases
from trtcache.store.bucket.manifest_store import ManifestStore
from trtcache.store.bucket.objects import IDENTITY, Objects, sharded
from trtcache.store.bucket.uses import UseMarks
from trtcache.store.disk.labels import LabelFile
from trtcache.store.disk.layout import FORMAT
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.manifests import EngineManifest, TableManifest
from trtcache.store.names import checked_key, is_key
from trtcache.store.outage import BucketDownError
from trtcache.support.checksums import ChecksummedModel, DamagedError

CHANGES = "changes/"


def labels_name(key: str) -> str:
    return f"{sharded('labels', key)}.json"


def pin_name(key: str) -> str:
    return f"pins/{checked_key(key)}"


class Identity(ChecksummedModel):
    """A random id that tells a bucket from any other, also from the same bucket before it was emptied."""

    id: str
    url: str


class Bucket:
    def __init__(self, url: str) -> None:
        self.objects = objects = Objects(url)
        self.leases = Leases(objects)
        self.uses = UseMarks(objects, self.leases)
        self.manifests: dict[Kind, ManifestStore[Any]] = {
            kind: ManifestStore(objects, self.leases, kind)
            for kind, rules in KINDS.items()
            if rules.manifest and rules.is_shared
        }
        self.entries: ManifestStore[EngineManifest] = self.manifests["engines"]
        self.tables: ManifestStore[TableManifest] = self.manifests["calibration"]
        self._unannounced: set[str] = set()

    def identify(self) -> Identity:
        """Return the bucket's identity, and create one in an empty bucket. A newer format is refused."""
        objects = self.objects
        if (newest := objects.newest_format()) > FORMAT:
            raise UnavailableError(
                f"The bucket {objects.url} has format v{newest}, and this trtcache reads v{FORMAT}. Upgrade trtcache, "
                "or choose another prefix in TRTCACHE_BUCKET. Nothing in it was changed."
            )
        while (stored := objects.get(IDENTITY)) is None:
            self._require_conditions()
            objects.put_if(IDENTITY, Identity(id=secrets.token_hex(16), url=objects.url).dump(), None)
        try:
            return Identity(id=Identity.load(stored).id, url=objects.url)
        except DamagedError:
            raise UnavailableError(
                f"v{FORMAT}/{IDENTITY} in {objects.url} is damaged. Copy that of any node's cache directory there."
            ) from None

    @contextmanager
    def announcing(self, key: str) -> Iterator[None]:
        """After the block, leave a change note, which tells the other nodes to read the key's state again."""
        self.objects.breaker.check()
        try:
            yield
            self.objects.put(f"{CHANGES}{key}.{secrets.token_hex(8)}", b"")
        except BucketDownError:
            self._unannounced.add(key)
            raise

    def finish_interrupted(self) -> None:
        """Release the leases and write the change notes that an outage has left undone."""
        self.leases.release_leftovers()
        for key in list(self._unannounced):
            with self.announcing(key):
                self._unannounced.discard(key)

    def merge_labels(self, key: str, labels: dict[str, str], *, overwrite: bool = True) -> None:
        while True:
            stored, old = self.objects.read(labels_name(key)), {}
            with suppress(DamagedError):
                old = LabelFile.load(stored.data if stored else b"").labels
            merged = LabelFile(labels=old | labels if overwrite else labels | old)
            if self.objects.put_if(labels_name(key), merged.dump(), stored.etag if stored else None):
                return

    def pins(self) -> set[str]:
        return set(filter(is_key, (it.name.removeprefix("pins/") for it in self.objects.list("pins/"))))

    def _require_conditions(self) -> None:
        """Test conditional puts. Some servers ignore the conditions, and some refuse their own ETags."""
        name = f"locks/probe-{secrets.token_hex(8)}"
        try:
            self.objects.put(name, b"first")
            is_lax = any(self.objects.try_put(name, b"second", etag) for etag in (None, f'"{"0" * 32}"'))
            if probe := self.objects.read(name):
                self.objects.put_if(name, b"third", probe.etag)
        finally:
            with suppress(UnavailableError):
                self.objects.delete(name)
        if is_lax:
            raise UnavailableError(
                f"The server of {self.objects.url} ignores If-None-Match or If-Match on a put, so two nodes could "
                "overwrite each other's engines. Upgrade it, or use one that has conditional writes."
            )
