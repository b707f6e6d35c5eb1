"""Asking for work by digest, and following it to its end."""

import time
from typing import Any, TypeVar

import httpx
from pydantic import ValidationError

from trtcache.client.files import OnProgress
from trtcache.client.submission import Submission
from trtcache.client.transfers import upload
from trtcache.client.transport import RetryPolicy, Transport, retrying
from trtcache.errors import BlobMissingError, NotReadyError
from trtcache.record import JobRecord, Progress

AnyRecord = TypeVar("AnyRecord", bound=JobRecord)

_MAX_ROUNDS = 4  # a full cache can evict one upload to make room for the next
_LONG_POLL_SECONDS = 20  # under the minute after which proxies give up
_SHORT_POLL_SECONDS = 0.5


class Asker:
    """Sends a submission. `first` is the patience until the service has shown that it is up."""

    def __init__(self, transport: Transport, first: RetryPolicy, later: RetryPolicy, progress: OnProgress) -> None:
        self._transport = transport
        self._first = first
        self._later = later
        self._progress = progress

    def post(self, route: str, submission: Submission, **query: Any) -> httpx.Response:
        # Without defaults, so that an older service meets no option that the caller did not use.
        body = submission.request.model_dump(mode="json", exclude_defaults=True)
        patience, rounds = self._first, 0
        while True:
            try:
                return self._transport.call("POST", route, patience, params=query, json=body)
            except BlobMissingError as error:
                missing = [digest for digest in submission.files if digest in error.extra.get("missing", ())]
                if (rounds := rounds + 1) == _MAX_ROUNDS or not missing:
                    raise
            patience = self._later
            for digest in missing:
                upload(self._transport, patience, digest, submission.files[digest], self._progress)


def follow(
    transport: Transport, patience: RetryPolicy, record: AnyRecord, progress: OnProgress | None, timeout: float | None
) -> AnyRecord:
    """The record once its job has ended well. The job outlives a restart of the service, and so does this."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    is_engine = "events" in record.links
    path = f"/engines/{record.key}" if is_engine else f"/calibrations/{record.key}/record"
    poll = min(_SHORT_POLL_SECONDS if progress else _LONG_POLL_SECONDS, patience.silence / 2)
    while record.is_active:
        if (left := deadline - (started := time.monotonic())) <= 0:
            raise NotReadyError(
                f"The job {record.key} is still {record.status} after {timeout:g} seconds. It goes on; wait again.",
                key=record.key,
            )
        if progress and is_engine and timeout is None:
            retrying(lambda: _relay_events(transport, patience, path, progress), patience)
        response = transport.call("GET", path, patience, params={"wait": round(min(poll, left), 3)})
        record = transport.parse(type(record), response)
        if progress and record.progress:
            progress(record.progress)
        if record.is_active:  # a service that is shutting down answers at once
            time.sleep(max(0, min(started + _SHORT_POLL_SECONDS, deadline) - time.monotonic()))
    record.raise_if_failed()
    return record


def _relay_events(transport: Transport, patience: RetryPolicy, path: str, progress: OnProgress) -> None:
    with transport.stream("GET", f"{path}/events", patience) as response:
        event = ""
        for line in response.iter_lines():
            field, _, value = line.partition(": ")
            if field == "event":
                event = value
            elif field == "data" and event == "progress":
                try:
                    advance = Progress.model_validate_json(value)
                except ValidationError:  # a step that only a newer service has
                    continue
                progress(advance)
