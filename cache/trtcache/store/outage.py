"""Waiting for a bucket that is down. This module does not import boto3, so every caller can use it."""

import logging
from collections.abc import Callable
from typing import TypeVar

from trtcache.errors import UnavailableError
from trtcache.support.retry import Backoff, retry

_Result = TypeVar("_Result")
_BACKOFF = Backoff(0.5, 0.5)
_log = logging.getLogger(__name__)


class BucketDownError(UnavailableError):
    """The bucket does not answer, refuses or is busy. The request to it may or may not have taken effect."""


def retry_while_down(work: Callable[[], _Result], is_wanted: Callable[[], bool]) -> _Result:
    """Repeat `work` until the bucket is back. The outage is raised once `is_wanted` returns False."""
    logged = set()

    def should_retry(error: Exception) -> bool:
        if not (isinstance(error, BucketDownError) and is_wanted()):
            return False
        if error.detail not in logged:  # A wrong name or wrong keys trip no breaker, so nothing else logs them.
            _log.warning("Waiting for the bucket. %s", error.detail)
            logged.add(error.detail)
        return True

    return retry(work, should_retry, _BACKOFF)
