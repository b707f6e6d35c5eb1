"""Building, finding, listing and removing engines."""

import time
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from trtcache.errors import TrtcacheError
from trtcache.explain import Diff
from trtcache.precisions import EnginePrecision
from trtcache.record import Page, Record, Status
from trtcache.section import AnyCase
from trtcache.store.layout import checked_key
from trtcache.store.listing import Filter
from trtcache_service import logs
from trtcache_service.api.bodies import build_request
from trtcache_service.api.dependencies import DryRun, Key, Service, Wait
from trtcache_service.api.openapi import BUILD_BODY
from trtcache_service.api.problems import documented
from trtcache_service.api.replay import offer
from trtcache_service.api.waiting import answer_post, server_sent_events, wait_for_end
from trtcache_service.engines.ticket import Ticket

router = APIRouter(prefix="/engines", tags=["engines"], responses=documented(422, 503))

_EVENT = {"type": "object", "properties": {"event": {"type": "string"}, "data": {"type": "string"}}}


@router.post(
    "",
    summary="Find or build an engine",
    response_description="It was built already, or this is a dry run.",
    responses={
        201: {"model": Record, "description": "Built within the wait."},
        202: {"model": Record, "description": "Queued or building."},
        **documented(408, 409, 413, 429, 507),
    },
    openapi_extra={"requestBody": BUILD_BODY},
)
async def post_engine(
    request: Request,
    response: Response,
    service: Service,
    wait: Wait = 0,
    dry_run: DryRun = False,
) -> Record:
    """Equal requests share one build. A build that fails within the wait answers with its problem."""

    def submit() -> Ticket[Record]:
        started = time.time_ns()
        ticket = service.admission.submit(wanted, uploads, dry_run=dry_run)
        if (
            (hit := ticket.record).cached
            and hit.engine
            and hit.engine.kept
            and not (dry_run or uploads or hit.lacks_table)
        ):
            offer(
                request,
                hit.key,
                service.watch(hit.key, started),
                on_use=lambda: service.admission.count(hit),
                is_still_right=lambda: service.admission.submit(wanted, {}, dry_run=True) == ticket,
            )
        return ticket

    async with build_request(request, service) as (wanted, uploads):
        ticket = await run_in_threadpool(submit)
    logs.context.get({})["key"] = ticket.record.key
    response.headers["Location"] = f"/engines/{ticket.record.key}"
    if ticket.table_job and wait:
        with suppress(TrtcacheError):  # the hit stands, and its record says if the table is still missing
            await wait_for_end(request, service, service.calibrations.record, ticket.table_job, wait)
            ticket = await run_in_threadpool(service.admission.submit, wanted, {}, dry_run=True)
    return ticket.answer() if dry_run else await answer_post(request, response, service, service.record, ticket, wait)


@router.get("", summary="List engines and jobs, newest first")
def list_engines(
    service: Service,
    status: Status | None = None,
    graph_hash: str | None = None,
    precision: Annotated[EnginePrecision, AnyCase] | None = None,
    target: Annotated[
        list[str] | None, Query(max_length=16, description="A backend, version, platform, GPU or compute capability.")
    ] = None,
    label: Annotated[list[str] | None, Query(max_length=16, description="`name` or `name=value`.")] = None,
    sha256: Annotated[str | None, Query(description="Of the engine's bytes.")] = None,
    q: Annotated[str | None, Query(max_length=1200, description="A piece of a key, graph hash or label.")] = None,
    cursor: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Page:
    return service.list(Filter(status, graph_hash, precision, target or [], label or [], sha256, q), cursor, limit)


@router.get("/{key}", summary="The record, also of a failed build", responses=documented(404))
async def get_engine(request: Request, service: Service, key: Key, wait: Wait = 0) -> Record:
    return await wait_for_end(request, service, service.record, key, wait)


@router.delete("/{key}", summary="Cancel a build, or remove an engine", status_code=204, responses=documented(404, 409))
def delete_engine(service: Service, key: Key) -> None:
    """The calibration table stays, as other builds may use it."""
    service.delete(key)


@router.post("/{key}/cancel", summary="Cancel a build; this never deletes", responses=documented(404, 409))
def cancel_build(service: Service, key: Key) -> Record:
    """With tokens it needs the scope admin, as it stops the build for everyone who waits for it."""
    return service.cancel(key)


@router.get("/{key}/diff/{other}", summary="How two engines differ", responses=documented(404, 409))
def get_diff(service: Service, key: Key, other: str) -> Diff:
    return service.diff(key, checked_key(other.lower()))


@router.put(
    "/{key}/pin", summary="Keep from eviction and deletion", status_code=204, responses=documented(404, 409, 507)
)
def put_pin(service: Service, key: Key) -> None:
    service.pin(key)


@router.delete("/{key}/pin", summary="Take the pin off", status_code=204, responses=documented(404))
def delete_pin(service: Service, key: Key) -> None:
    service.unpin(key)


@router.get(
    "/{key}/events",
    summary="Progress, as server-sent events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {"schema": _EVENT}}}, **documented(404)},
)
async def get_events(service: Service, key: Key) -> Response:
    """`progress` events hold a Progress. The others are named after a status and hold the Record."""
    await run_in_threadpool(service.record, key)
    events = server_sent_events(service, key)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)
