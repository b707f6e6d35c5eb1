"""Building, finding, listing and removing engines."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from trtcache.errors import TrtcacheError
from trtcache.explain import Diff
from trtcache.links import engine_link
from trtcache.precisions import EnginePrecision
from trtcache.record import Page, Record, Status
from trtcache.section import AnyCase
from trtcache.store.index.listing import Filter
from trtcache.store.names import checked_key
from trtcache_service import logs
from trtcache_service.api.bodies import build_request, submit_when_read
from trtcache_service.api.dependencies import DryRun, FileNames, Key, Service, Wait, Waits
from trtcache_service.api.from_memory import json_response, remember
from trtcache_service.api.openapi import BUILD_BODY
from trtcache_service.api.problems import documented
from trtcache_service.engines.submit_result import SubmitResult

router = APIRouter(prefix="/engines", tags=["engines"], responses=documented(422, 503))


class RevisionUse(BaseModel):
    alias: str
    revision: int


class RevisionUses(BaseModel):
    items: list[RevisionUse]


@router.post(
    "",
    response_model=Record,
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
    waits: Waits,
    names: FileNames,
    wait: Wait = 0,
    dry_run: DryRun = False,
    keep_source: Annotated[bool, Query(description="Answer `blob_missing` for absent files, even on a hit.")] = False,
) -> Record | Response:
    """Equal requests share one build. If the build fails within the wait, the answer is its error."""

    def submit(*, blocking: bool) -> SubmitResult[Record] | Response:
        given = request.scope.get("file_names", {}) | names
        submitted = service.admission.submit(
            wanted, uploads, dry_run=dry_run, blocking=blocking, names=given, keep_source=keep_source
        )
        logs.context.get({})["key"] = (record := submitted.record).key
        if dry_run or not record.cached or record.lacks_table:
            return submitted
        hit = json_response(submitted.answer(), {"Location": engine_link(record.key)})
        if not (uploads or keep_source):
            remember(request, hit, record.key, saved_seconds=record.build_seconds or 0, inputs=wanted.digests())
        return hit

    async with build_request(request, service) as (wanted, uploads):
        if isinstance(submitted := await submit_when_read(submit), Response):
            return submitted
    response.headers["Location"] = engine_link(submitted.record.key)
    if submitted.table_job and wait:
        with suppress(TrtcacheError):  # The hit is valid either way, and its record says if the table is missing.
            await waits.for_end(request, service.calibrations.record, submitted.table_job, wait)
            submitted = await run_in_threadpool(service.admission.submit, wanted, {}, dry_run=True)
    return await waits.answer_post(request, response, service.record, submitted, wait, dry_run=dry_run)


@router.get("", summary="List engines and jobs, newest first")
def list_engines(
    service: Service,
    status: Status | None = None,
    graph_hash: str | None = None,
    precision: Annotated[EnginePrecision, AnyCase] | None = None,
    target: Annotated[
        list[str] | None,
        Query(
            max_length=16, description="Where it must load: a backend, version, platform, GPU or compute capability."
        ),
    ] = None,
    label: Annotated[list[str] | None, Query(max_length=16, description="`name` or `name=value`, in any case.")] = None,
    sha256: Annotated[str | None, Query(description="The SHA-256 of the engine's file.")] = None,
    q: Annotated[
        str | None,
        Query(
            max_length=1200, description="Words that must each match a name, precision, alias, label, target or key."
        ),
    ] = None,
    pinned: Annotated[bool | None, Query(description="Only pinned engines, or only others.")] = None,
    count: Annotated[bool, Query(description="False leaves `total` out, which saves time on a large cache.")] = True,
    cursor: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Page:
    wanted = Filter(status, graph_hash, precision, target or [], label or [], sha256, q, pinned)
    return service.page(wanted, cursor, limit, count=count)


@router.get("/{key}", summary="The record, also of a failed build", response_model=Record, responses=documented(404))
async def get_engine(request: Request, service: Service, waits: Waits, key: Key, wait: Wait = 0) -> Response:
    response = json_response(record := await waits.for_end(request, service.record, key, wait))
    if record.status == "ready" and not record.lacks_table:
        await run_in_threadpool(remember, request, response, key)
    return response


@router.delete("/{key}", summary="Cancel a build, or remove an engine", status_code=204, responses=documented(404, 409))
def delete_engine(service: Service, key: Key) -> None:
    """The calibration table stays, as other builds may use it."""
    service.delete(key)


@router.post("/{key}/cancel", summary="Cancel a build; this never deletes", responses=documented(404, 409))
def cancel_build(service: Service, key: Key) -> Record:
    """With tokens it needs the scope admin, as it stops the build for everyone who waits for it."""
    return service.cancel(key)


@router.get("/{key}/revisions", summary="The recent alias revisions that need this engine", responses=documented(404))
def list_revisions(service: Service, key: Key) -> RevisionUses:
    """It looks at each alias's newest revision and the ten before it, or at more if KEEP_REVISIONS is higher."""
    found = service.aliases.revisions_with(key, max(service.settings.keep_revisions or 0, 10))
    return RevisionUses(items=[RevisionUse(alias=name, revision=number) for name, number in found])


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


def _existing_key(service: Service, key: Key) -> str:
    """Look the key up before the stream starts, while an unknown one can still be answered with 404."""
    return service.record(key).key


@router.get(
    "/{key}/events",
    summary="Progress, as server-sent events",
    response_class=EventSourceResponse,
    responses=documented(404),
)
async def get_events(waits: Waits, key: Annotated[str, Depends(_existing_key)]) -> AsyncIterator[ServerSentEvent]:
    """A `progress` event holds a Progress. Every other event is named after a status, and holds the Record."""
    async with aclosing(waits.events(key)) as events:
        async for event in events:
            yield event
