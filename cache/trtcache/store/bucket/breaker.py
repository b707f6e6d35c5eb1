"""A circuit breaker. While the bucket is down, requests fail at once and do not each wait for a time-out."""

import logging
import threading
from collections.abc import Callable

from trtcache.store.outage import BucketDownError

_PROBE_SECONDS = 0.25

_log = logging.getLogger(__name__)


class Breaker:
    """A background thread calls `answers` until the bucket is back, so no user's request has to find that out."""

    def __init__(self, answers: Callable[[], bool]) -> None:
        self._answers = answers
        self._mutex = threading.Lock()
        self._closing = threading.Event()
        self._fault: str | None = None

    @property
    def is_tripped(self) -> bool:
        return self._fault is not None

    def check(self) -> None:
        if (fault := self._fault) is not None:
            raise BucketDownError(fault)

    def trip(self, fault: str) -> BucketDownError:
        with self._mutex:
            if self._fault is None:
                _log.warning("%s Until it is back, only what this node has is served.", fault)
                self._fault = fault
                threading.Thread(target=self._probe, name="bucket-probe", daemon=True).start()
        return BucketDownError(fault)

    def close(self) -> None:
        self._closing.set()

    def _probe(self) -> None:
        while not self._closing.wait(_PROBE_SECONDS):
            if self._answers():
                _log.info("The bucket answers again.")
                self._fault = None
                return
