"""Backing off when the bucket's server asks for fewer requests."""

import time
from collections.abc import Mapping
from typing import Any

from trtcache.store.outage import BucketDownError
from trtcache.support.retry import Backoff

_CODES = ("SlowDown", "Throttl", "TooManyRequests", "RequestThrottled", "RequestLimitExceeded", "BandwidthLimit")
_BACKOFF = Backoff(0.25, 2)  # Cloudflare R2 takes one write a second to a key, so later pauses are longer than that.
_BEGAN = "trtcache_throttled_at"


class BucketThrottledError(BucketDownError):
    """The bucket is up, but has gone on asking for fewer requests."""


def is_throttling(answer: Mapping[str, Any]) -> bool:
    """`answer` is a response as botocore parses it. Codes count by their start, as MinIO's is `SlowDownWrite`."""
    return status_of(answer) == 429 or str(answer.get("Error", {}).get("Code")).startswith(_CODES)


def may_be_throttling(answer: Mapping[str, Any]) -> bool:
    """A 503 can also be an outage, and the answer to a HEAD has no body that would tell which."""
    return is_throttling(answer) or status_of(answer) == 503


def status_of(answer: Mapping[str, Any]) -> int:
    return int(answer["ResponseMetadata"]["HTTPStatusCode"])


def next_pause(answer: Mapping[str, Any], attempts: int, context: dict[str, Any], limit: float) -> float | None:
    """Seconds until the next try, or None if that would be over `limit` seconds after the first throttled one.

    `context` is botocore's, which lasts for all the tries of one call.
    """
    waited = time.monotonic() - context.setdefault(_BEGAN, time.monotonic())
    pause = _BACKOFF.pause(attempts)
    if (asked := answer["ResponseMetadata"].get("HTTPHeaders", {}).get("retry-after", "")).isdecimal():
        pause += float(asked)
    return pause if waited + pause < limit else None
