"""One bucket, with its parts wired together. It knows of no cache directory."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trtcache.errors import UnavailableError
from trtcache.store.bucket.guards import Leases
from trtcache.store.bucket.objects import IDENTITY, Objects
from trtcache.store.bucket.shelves import ManifestStore
from trtcache.store.bucket.uses import Uses
from trtcache.store.layout import FORMAT
from trtcache.store.manifest import EngineManifest, TableManifest
from trtcache.store.models import ModelManifest
from trtcache.store.outage import BucketDownError
from trtcache.support.checksums import ChecksummedModel, DamagedError

CHANGES = "changes/"


class Identity(ChecksummedModel):
    """It tells a bucket from another, and from what had its name before it was emptied."""

    id: str
    url: str


class Remote:
    def __init__(self, url: str) -> None:
        self.objects = objects = Objects(url)
        self.guards = Leases(objects)
        self.uses = Uses(objects, self.guards)
        self.entries = ManifestStore(objects, self.guards, "engines", EngineManifest)
        self.tables = ManifestStore(objects, self.guards, "calibration", TableManifest)
        self.models = ManifestStore(objects, self.guards, "models", ModelManifest)
        self._unannounced: set[str] = set()

    def identify(self) -> Identity:
        """Refuses a later format, and begins a bucket that is empty."""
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
        """Tell the other nodes that the block has changed something of the key, or may have."""
        self.objects.breaker.check()
        try:
            yield
            self.objects.put(f"{CHANGES}{key}.{secrets.token_hex(8)}", b"")
        except BucketDownError:
            self._unannounced.add(key)
            raise

    def make_up(self) -> None:
        """Finish what an outage has broken off."""
        self.guards.release_stranded()
        for key in list(self._unannounced):
            with self.announcing(key):
                self._unannounced.discard(key)

    def _require_conditions(self) -> None:
        """Some servers accept the headers and ignore them, and some refuse their own ETags."""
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
