"""Keeping two nodes from crossing where a change takes more than one request: a pin and a delete, say.

A guard is an object that a conditional put makes. It is held for a few requests, never for a transfer. Which manifest
and which alias revision stand is decided by their own conditional puts, and not here. But a put's condition can name
only the object that it writes, so it cannot say "unless this key is pinned" or "if its files are still there".
"""

import random
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trtcache.store.bucket.objects import Fetched, Objects
from trtcache.store.outage import BucketDownError

REFERENCES = "references"  # held to pin, to move an alias and to remove an entry; taken before a key's guard

_LIFETIME_SECONDS = 30  # after which its holder counts as dead
_WORK_SECONDS = 15  # the rest of its lifetime is for both tries of the last write to time out
_WAIT_SECONDS = 10


class Leases:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._held: set[tuple[int, str]] = set()
        self._stranded: dict[bytes, str] = {}  # this process's, which an outage may have left behind

    @contextmanager
    def holding(self, what: str) -> Iterator[None]:
        """A thread that holds a guard may take it again."""
        if (holder := (threading.get_ident(), what)) in self._held:
            yield
            return
        name, token = f"locks/{what}", secrets.token_hex(16).encode()
        self._objects.breaker.check()
        try:
            with self._objects.writing_until(self._take(name, token) + _WORK_SECONDS):
                self._held.add(holder)
                yield
        finally:
            self._held.discard(holder)
            try:
                self._release(name, token)
            except BucketDownError:
                self._stranded[token] = name

    def wait_for(self, what: str) -> None:
        """Until whoever holds it now has finished."""
        for _ in _turns():
            if self._is_free(self._objects.read(f"locks/{what}")):
                return
        raise self._busy()

    def release_stranded(self) -> None:
        for token, name in list(self._stranded.items()):
            self._release(name, token)
            with suppress(KeyError):
                del self._stranded[token]

    def _take(self, name: str, token: bytes) -> float:
        """Returns a time no later than the guard's own."""
        held = None
        for _ in _turns():
            began = self._objects.now()
            # A held guard is only read. Where writes to a key are limited, a waiter's would delay the holder's delete.
            if held is None and self._objects.try_put(name, token, None):
                return began
            if (held := self._objects.read(name)) and held.data == token:
                return held.modified
            if held and self._is_free(held) and self._objects.put_if(name, token, held.etag):
                return began
        raise self._busy()

    def _release(self, name: str, token: bytes) -> None:
        if (held := self._objects.read(name)) and held.data == token:
            self._objects.delete_if(name, held.etag)  # a second try may arrive when another has taken it

    def _is_free(self, held: Fetched | None) -> bool:
        return held is None or held.data in self._stranded or held.modified < self._objects.now() - _LIFETIME_SECONDS

    def _busy(self) -> BucketDownError:
        return BucketDownError(f"Another node is in the middle of a change in {self._objects.url}. Retry.")


def _turns() -> Iterator[None]:
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(random.uniform(0.02, 0.1))
