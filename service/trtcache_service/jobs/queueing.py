"""Making a job, and the limits of the queue. The local runner and the farm share these rules."""

import getpass
import os
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime

from trtcache.errors import QueueFullError
from trtcache.explain import Miss
from trtcache.keys.specs import BuildSpec
from trtcache.request import BuildRequest
from trtcache.store.job import Job
from trtcache_service import logs

# With tokens, a caller may hold this many places in the queue for each place that is left free.
_PLACES_PER_FREE_PLACE = 4


def current_caller() -> str | None:
    """The name of the token of the request that is being served, if the service has tokens."""
    return logs.context.get({}).get("token")


def current_actor() -> str | None:
    """Who is acting: the token's name, or the user who runs a command. None for a request without a token."""
    if logs.context.get({}).get("request_id"):
        return current_caller()
    try:
        return getpass.getuser().encode(errors="replace").decode()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


def new_job(request: BuildRequest, spec: BuildSpec, miss: Miss | None = None, *, asked_for: bool = True) -> Job:
    return Job(
        id=secrets.token_hex(8),
        status="queued",
        request=request,
        spec=spec,
        created_at=datetime.now(UTC),
        new_blobs={},
        miss=miss,
        asked_for=asked_for,
        request_id=logs.context.get({}).get("request_id"),
        caller=current_caller(),
        actor=current_actor(),
    )


def log_as(job: Job) -> None:
    """Attribute this thread's log lines, and any jobs that it makes, to the request that made `job`."""
    logs.context.set({"request_id": job.request_id, "key": job.key} | ({"token": job.caller} if job.caller else {}))


def require_room(key: str, active: Sequence[Job], limit: int) -> None:
    """Refuse a new job if the queue is full, or if the current caller has taken its share of the queue."""
    if any(job.key == key for job in active):
        return
    if len(active) >= limit:
        raise QueueFullError(
            f"{len(active)} jobs are waiting or running, and the limit is {limit}. Retry later, or raise --max-queue."
        )
    caller = current_caller()
    own = sum(job.caller == caller for job in active) if caller else 0
    if own and own + 1 > _PLACES_PER_FREE_PLACE * (limit - len(active) - 1):
        raise QueueFullError(
            f"The token {caller!r} has {own} of the {limit} places in the queue, and the rest are kept for other "
            "callers. Retry when some of its jobs have ended, or raise --max-queue."
        )
