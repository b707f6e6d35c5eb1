"""What a run of a model over a data set showed, so that another method need not run it again."""

from contextlib import suppress

from trtcache.store import durable
from trtcache.store.layout import Layout, OnChange
from trtcache.support.checksums import FileDigest

_DIGEST_LENGTH = 64


class StoredStatistics:
    """Each file is a SHA-256 in hex, then the bytes that it proves."""

    def __init__(self, layout: Layout, on_change: OnChange) -> None:
        self._layout = layout
        self._on_change = on_change

    def get(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError):
            stored = self._layout.statistics(key).read_bytes()
            data = stored[_DIGEST_LENGTH:]
            if stored[:_DIGEST_LENGTH] == FileDigest.of_bytes(data).sha256.encode():
                return data
        return None

    def put(self, key: str, data: bytes) -> None:
        durable.write_file(self._layout, self._layout.statistics(key), FileDigest.of_bytes(data).sha256.encode() + data)
        self._on_change("statistics", key)
