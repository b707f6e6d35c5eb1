"""Statistics, analyses and model summaries: what only saves work. Each proves itself whole, and any copy will do."""

import threading
from contextlib import suppress

from trtcache.graph.summary import ModelSummary, Selection
from trtcache.request import BuildRequest
from trtcache.store import durable
from trtcache.store.bucket.mirror import read_bytes
from trtcache.store.bucket.objects import sharded
from trtcache.store.bucket.remote import Remote
from trtcache.store.outage import BucketDownError
from trtcache.store.statistics import StoredStatistics
from trtcache.store.store import Store
from trtcache.store.summaries import Summaries, identity_of


class BucketStatistics(StoredStatistics):
    def __init__(self, store: Store, remote: Remote) -> None:
        super().__init__(store.layout, store.inventory.refresh)
        self._remote = remote

    def get(self, key: str) -> bytes | None:
        if (data := super().get(key)) is None and (stored := self._remote.objects.get(sharded("statistics", key))):
            durable.write_file(self._layout, self._layout.statistics(key), stored)
            self._on_change("statistics", key)
            self._remote.uses.note("statistics", key)
            return super().get(key)
        return data

    def put(self, key: str, data: bytes) -> None:
        super().put(key, data)
        self.share(key)

    def share(self, key: str) -> None:
        """Send what is here, if it is whole. That also mends a damaged one in the bucket."""
        if super().get(key) is not None and (stored := read_bytes(self._layout.statistics(key))):
            self._remote.objects.put(sharded("statistics", key), stored)


class BucketSummaries(Summaries):
    """A hit whose model comes with it must be served during an outage, so these do without the bucket then."""

    def __init__(self, store: Store, remote: Remote) -> None:
        super().__init__(store.index)
        self._putting = threading.Lock()
        self._remote = remote

    def get(self, request: BuildRequest) -> tuple[ModelSummary, Selection] | None:
        if (remembered := super().get(request)) is not None:
            return remembered
        identity = identity_of(request)
        with suppress(BucketDownError):
            if stored := self._remote.objects.get(sharded("summaries", identity)):
                self._index.remember(identity, stored)
                self._remote.uses.note("summaries", identity)
                return super().get(request)
        return None

    def put(self, request: BuildRequest, summary: ModelSummary, selection: Selection) -> None:
        with self._putting:  # many writes to one object at once queue up in the bucket until they time out
            if super().get(request) == (summary, selection):
                return
            super().put(request, summary, selection)
        with suppress(BucketDownError):
            self.share(identity_of(request))

    def share(self, identity: str) -> None:
        if stored := self._index.recall(identity):
            self._remote.objects.put(sharded("summaries", identity), stored)

    def forget(self, request: BuildRequest) -> None:
        super().forget(request)
        with suppress(BucketDownError):
            self._remote.objects.delete(sharded("summaries", identity_of(request)))
