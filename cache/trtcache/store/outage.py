"""Sitting out a time in which the bucket does not answer."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from trtcache.errors import UnavailableError

_Result = TypeVar("_Result")

_RETRY_SECONDS = 0.5

_log = logging.getLogger(__name__)


class BucketDownError(UnavailableError):
    """The bucket does not answer, refuses, or is busy. What was asked of it may or may not have been done."""


def retry_while_down(work: Callable[[], _Result], is_wanted: Callable[[], bool]) -> _Result:
    """Repeat `work` until the bucket is back, or raise once it is no longer wanted. Take locks within `work`."""
    told = None
    while True:
        try:
            return work()
        except BucketDownError as error:
            if not is_wanted():
                raise
            if error.detail != told:  # a wrong name or wrong keys trip no breaker, so nothing else logs them
                _log.warning("Waiting for the bucket. %s", told := error.detail)
        time.sleep(_RETRY_SECONDS)
