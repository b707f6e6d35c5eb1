"""Leases, which keep two nodes from interleaving changes that take several requests, such as a pin and a delete.

A lease is an object that a conditional put creates. It is held for a few requests, and never during a transfer.
Conditional puts alone decide which manifest or alias revision wins. But a condition can name only the object that is
written, so it cannot say "unless this key is pinned" or "if its files are still there".
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trtcache.store.bucket.objects import Fetched, Objects
from trtcache.store.outage import BucketDownError
from trtcache.support.retry import Backoff

# This lease is held to pin, to move an alias and to remove an entry. It is taken before a key's lease.
REFERENCES = "references"

_LIFETIME_SECONDS = 30  # After this time, the holder counts as dead.
# A holder starts no write after this time, so that its last write ends before the lease expires.
_WRITE_DEADLINE_SECONDS = 15
_WAIT_SECONDS = 10
_BACKOFF = Backoff(0.04, 0.1)


class Leases:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._held: set[tuple[int, str]] = set()
        self._unreleased: dict[bytes, str] = {}  # An outage kept this process from releasing these.

    @contextmanager
    def holding(self, what: str) -> Iterator[None]:
        """Hold the lease on a key, or on REFERENCES. A thread that holds it may take it again."""
        if (holder := (threading.get_ident(), what)) in self._held:
            yield
            return
        name, token = f"locks/{what}", secrets.token_hex(16).encode()
        self._objects.breaker.check()
        try:
            with self._objects.writing_until(self._take(name, token) + _WRITE_DEADLINE_SECONDS):
                self._held.add(holder)
                yield
        finally:
            self._held.discard(holder)
            try:
                self._release(name, token)
            except BucketDownError:
                self._unreleased[token] = name

    def wait_for(self, what: str) -> None:
        """Wait until the present holder of a lease, if there is one, has released it."""
        for _ in _BACKOFF.attempts(_WAIT_SECONDS):
            if self._is_free(self._objects.read(f"locks/{what}")):
                return
        raise self._busy()

    def release_leftovers(self) -> None:
        for token, name in list(self._unreleased.items()):
            self._release(name, token)
            with suppress(KeyError):
                del self._unreleased[token]

    def _take(self, name: str, token: bytes) -> float:
        """Acquire a lease, and return a time that is no later than its start."""
        held = None
        for _ in _BACKOFF.attempts(_WAIT_SECONDS):
            began = self._objects.now()
            # Waiters only read. If the server limits writes to an object, their puts would delay the release.
            if held is None and self._objects.try_put(name, token, None):
                return began
            if (held := self._objects.read(name)) and held.data == token:
                return held.modified
            if held and self._is_free(held) and self._objects.put_if(name, token, held.etag):
                return began
        raise self._busy()

    def _release(self, name: str, token: bytes) -> None:
        if (held := self._objects.read(name)) and held.data == token:
            self._objects.delete_if(name, held.etag)  # A retried delete may arrive after another node has the lease.

    def _is_free(self, held: Fetched | None) -> bool:
        return held is None or held.data in self._unreleased or held.modified < self._objects.now() - _LIFETIME_SECONDS

    def _busy(self) -> BucketDownError:
        return BucketDownError(f"Another node is in the middle of a change in {self._objects.url}. Retry.")
