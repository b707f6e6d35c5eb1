"""Submitting a job to a server, and waiting for it to finish."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import ValidationError

from trtcache.client.files import OnProgress
from trtcache.client.submission import Submission
from trtcache.client.transfers import upload
from trtcache.client.transport import RetryPolicy, Transport, with_retries
from trtcache.errors import BlobMissingError, NotReadyError
from trtcache.lifecycle import ComparisonRecord
from trtcache.record import JobRecord, Progress

AnyRecord = TypeVar("AnyRecord", bound=JobRecord)

_MAX_ROUNDS = 4  # A full cache can evict one upload to make room for the next.
_LONG_POLL_SECONDS = 20  # Many proxies close a silent connection after a minute.
_SHORT_POLL_SECONDS = 0.5


def post_submission(
    transport: Transport,
    policy: RetryPolicy,
    route: str,
    submission: Submission,
    progress: OnProgress,
    *,
    first_policy: RetryPolicy | None = None,
    **query: Any,
) -> httpx.Response:
    """Post a request that names its files by digest. If the server lacks some, upload them and post it again.

    `first_policy` replaces `policy` until the server has answered once.
    """
    # Defaults are left out, so that an older server is not sent options that it does not know.
    body = submission.request.as_sent()
    return post_with_files(transport, policy, route, submission.files, progress, first_policy, params=query, json=body)


def post_with_files(
    transport: Transport,
    policy: RetryPolicy,
    route: str,
    files: Mapping[str, Path],
    progress: OnProgress,
    first_policy: RetryPolicy | None = None,
    **arguments: Any,
) -> httpx.Response:
    """Post any body that names `files` by their digests, and upload those that the server asks for."""
    current, rounds = first_policy or policy, 0
    while True:
        try:
            return transport.call("POST", route, current, **arguments)
        except BlobMissingError as error:
            missing = [digest for digest in files if digest in error.extra.get("missing", ())]
            if (rounds := rounds + 1) == _MAX_ROUNDS or not missing:
                raise
        current = policy
        for digest in missing:
            upload(transport, policy, digest, files[digest], progress)


def wait_for_job(
    transport: Transport, policy: RetryPolicy, record: AnyRecord, progress: OnProgress | None, timeout: float | None
) -> AnyRecord:
    """Return the job's final record, or raise its error. The wait continues across a restart of the server."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    is_engine = "events" in record.links
    path = f"/engines/{record.key}" if is_engine else f"/calibrations/{record.key}/record"
    if isinstance(record, ComparisonRecord):
        path = f"/comparisons/{record.key}"
    poll = min(_SHORT_POLL_SECONDS if progress else _LONG_POLL_SECONDS, policy.read_timeout / 2)
    while record.is_active:
        if (left := deadline - (started := time.monotonic())) <= 0:
            raise NotReadyError(
                f"The job {record.key} is still {record.status} after {timeout:g} seconds. It goes on; wait again.",
                key=record.key,
            )
        if progress and is_engine and timeout is None:
            with_retries(lambda: _relay_events(transport, policy, path, progress), policy)
        response = transport.call("GET", path, policy, params={"wait": round(min(poll, left), 3)})
        record = transport.parse(type(record), response)
        if progress and record.progress:
            progress(record.progress)
        if record.is_active:  # A server that is shutting down ignores `wait` and answers at once.
            time.sleep(max(0, min(started + _SHORT_POLL_SECONDS, deadline) - time.monotonic()))
    record.raise_if_failed()
    return record


def _relay_events(transport: Transport, policy: RetryPolicy, path: str, progress: OnProgress) -> None:
    with transport.stream("GET", f"{path}/events", policy) as response:
        event = ""
        for line in response.iter_lines():
            field, _, value = line.partition(": ")
            if field == "event":
                event = value
            elif field == "data" and event == "progress":
                try:
                    advance = Progress.model_validate_json(value)
                except ValidationError:  # A newer server may report a step that this client does not know.
                    continue
                progress(advance)
