"""The rules by which a request becomes a job or joins one, whoever runs it."""

import secrets
from collections.abc import Collection
from datetime import UTC, datetime

from trtcache.errors import QueueFullError
from trtcache.explain import Miss
from trtcache.keys.specs import BuildSpec
from trtcache.request import BuildRequest
from trtcache.store.jobs import Job
from trtcache_service import logs


def new_job(
    request: BuildRequest,
    spec: BuildSpec,
    new_blobs: dict[str, int],
    miss: Miss | None = None,
    *,
    asked_for: bool = True,
) -> Job:
    return Job(
        id=secrets.token_hex(8),
        status="queued",
        request=request,
        spec=spec,
        created_at=datetime.now(UTC),
        new_blobs=new_blobs,
        miss=miss,
        asked_for=asked_for,
        request_id=logs.context.get({}).get("request_id"),
    )


def join(running: Job, joining: Job) -> Job:
    """One build must give all that either request asks for."""
    old, new = running.request.options, joining.request.options
    wishes = {
        "use_static_engine": old.use_static_engine or new.use_static_engine,
        "inspector_serialize": old.inspector_serialize or new.inspector_serialize,
        "debug": old.debug.model_copy(update={"save_model": old.debug.save_model or new.debug.save_model}),
        "labels": old.labels | new.labels,
    }
    request = running.request.model_copy(update={"options": old.model_copy(update=wishes)})
    return running.model_copy(update={"request": request, "asked_for": running.asked_for or joining.asked_for})


def require_room(key: str, active: Collection[str], limit: int) -> None:
    if key not in active and len(active) >= limit:
        raise QueueFullError(
            f"{len(active)} jobs are waiting or running, and the limit is {limit}. Retry later, or raise --max-queue."
        )
