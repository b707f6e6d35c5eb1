"""Engines that are not kept. They pass through the bucket, as the node that builds one need not hand it over."""

import time
from pathlib import Path

from trtcache.errors import UnavailableError
from trtcache.store import durable
from trtcache.store.bucket import transfers
from trtcache.store.bucket.objects import Listed, Objects, sharded
from trtcache.store.layout import Layout, is_key
from trtcache.store.spool import LIFETIME_SECONDS, Spool
from trtcache.store.usage import set_time
from trtcache.support.checksums import DamagedError, FileDigest


class BucketSpool(Spool):
    def __init__(self, layout: Layout, objects: Objects) -> None:
        super().__init__(layout.cache_dir)
        self._layout = layout
        self._objects = objects

    def put(self, key: str, sha256: str, engine: Path) -> None:
        if not engine.exists() and super().find(key, sha256):  # repeated after an outage
            return
        try:
            digest = FileDigest(size=engine.stat().st_size, sha256=sha256)
            transfers.overwrite(self._objects, _name(key, sha256), engine, digest)  # its time is that of its put
        except DamagedError as damage:
            raise UnavailableError(f"Nothing was published, as {damage}. Check the disk, and retry.") from None
        super().put(key, sha256, engine)

    def find(self, key: str, sha256: str) -> Path | None:
        if (path := super().find(key, sha256)) or not is_key(sha256):
            return path
        found = self._objects.head(_name(key, sha256))
        if found is None or (age := self._objects.now() - found.modified) > LIFETIME_SECONDS:
            return None
        with durable.private_folder(self._layout) as folder:
            if transfers.download(self._objects, found.name, folder / key, FileDigest(size=found.size, sha256=sha256)):
                super().put(key, sha256, folder / key)
        if path := super().find(key, sha256):
            set_time(path, time.time_ns() - int(age * 1e9))
        return path

    def discard_everywhere(self, key: str) -> None:
        for it in list(self._objects.list(f"{sharded('spool', key)}/")):
            self._objects.delete(it.name)
        self.discard(key)

    def expired_in_bucket(self) -> list[Listed]:
        return [it for it in self._objects.list("spool/") if it.modified < self._objects.now() - LIFETIME_SECONDS]


def _name(key: str, sha256: str) -> str:
    return f"{sharded('spool', key)}/{sha256}"
