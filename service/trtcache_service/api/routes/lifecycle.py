"""Comparing, promoting and rebuilding engines."""

import time
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from trtcache.errors import NotFoundError
from trtcache.lifecycle import (
    AliasRebuild,
    AliasRebuildRequest,
    ComparisonRecord,
    ComparisonRequest,
    Promotion,
    PromotionRequest,
    RebuildRequest,
)
from trtcache.links import engine_link
from trtcache.record import Record
from trtcache_service.api.bodies import json_body
from trtcache_service.api.dependencies import DryRun, Key, Service, Wait, Waits
from trtcache_service.api.problems import documented
from trtcache_service.api.routes.aliases import AliasName, Expected

router = APIRouter(responses=documented(404, 422, 503))
_SUBMITTING = documented(408, 409, 410, 413, 429, 507)


def _body(kind: type[BaseModel], *, required: bool = True) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"requestBody": {"required": required, "content": {"application/json": {"schema": schema}}}}


@router.post(
    "/engines/{key}/rebuild",
    tags=["engines"],
    summary="Build an engine again from its kept source, with the present TensorRT",
    response_description="It was built already, or this is a dry run.",
    responses={
        201: {"model": Record, "description": "Built within the wait."},
        202: {"model": Record, "description": "Queued or building."},
        **_SUBMITTING,
    },
    openapi_extra=_body(RebuildRequest, required=False),
)
async def rebuild_engine(
    request: Request,
    response: Response,
    service: Service,
    waits: Waits,
    key: Key,
    wait: Wait = 0,
    dry_run: DryRun = False,
) -> Record:
    asked = await json_body(request, service, RebuildRequest, may_be_empty=True)
    submitted = await run_in_threadpool(service.rebuilds.engine, key, asked.options, dry_run=dry_run)
    response.headers["Location"] = engine_link(submitted.record.key)
    return await waits.answer_post(request, response, service.record, submitted, wait, dry_run=dry_run)


@router.post(
    "/aliases/{name}/rebuild",
    tags=["aliases"],
    summary="Rebuild an alias's engines, and add them beside the old ones",
    responses={202: {"model": AliasRebuild, "description": "Builds are running. Repeat the request."}, **_SUBMITTING},
    openapi_extra=_body(AliasRebuildRequest, required=False),
)
async def rebuild_alias(
    request: Request,
    response: Response,
    service: Service,
    waits: Waits,
    name: AliasName,
    wait: Wait = 0,
    dry_run: DryRun = False,
) -> AliasRebuild:
    """The alias moves only during a request that finds all the builds ended."""
    asked = await json_body(request, service, AliasRebuildRequest, may_be_empty=True)
    deadline = time.monotonic() + wait
    result = await run_in_threadpool(service.rebuilds.alias, name, asked, dry_run=dry_run)
    if wait and result.active_keys and not dry_run:
        for key in result.active_keys:
            with suppress(NotFoundError):  # The next look reports the build that has been deleted.
                await waits.for_end(request, service.record, key, max(deadline - time.monotonic(), 0))
        if not await request.is_disconnected():
            asked = asked.model_copy(update={"started": result.started})
            result = await run_in_threadpool(service.rebuilds.alias, name, asked)
    response.status_code = 202 if result.status == "building" else 200
    return result


@router.post(
    "/aliases/{name}/promote",
    tags=["aliases"],
    summary="Move an alias if the new engines' outputs are close to the present ones",
    responses={
        202: {"model": Promotion, "description": "Comparisons are running. Repeat the request."},
        **documented(412),
        **_SUBMITTING,
    },
    openapi_extra=_body(PromotionRequest),
)
async def promote_alias(
    request: Request,
    response: Response,
    service: Service,
    waits: Waits,
    name: AliasName,
    expected: Expected,
    wait: Wait = 0,
) -> Promotion:
    """The alias moves only during a request that finds all the comparisons finished."""
    asked = await json_body(request, service, PromotionRequest)
    deadline = time.monotonic() + wait
    promotion = await run_in_threadpool(service.promotions.attempt, name, asked, expected)
    if wait and promotion.status == "comparing":
        for key in (it.key for it in promotion.comparisons if it.is_active):
            seconds = max(deadline - time.monotonic(), 0)
            (await waits.for_end(request, service.comparisons.record, key, seconds)).raise_if_failed()
        if not await request.is_disconnected():  # A caller that has given up does not expect a move.
            promotion = await run_in_threadpool(service.promotions.attempt, name, asked, expected)
    response.status_code = 202 if promotion.status == "comparing" else 200
    return promotion


@router.post(
    "/comparisons",
    tags=["comparisons"],
    summary="Compare the outputs of two engines' graphs on uploaded data",
    response_description="It was there already.",
    responses={
        201: {"model": ComparisonRecord, "description": "Compared within the wait."},
        202: {"model": ComparisonRecord, "description": "Queued or running."},
        **_SUBMITTING,
    },
    openapi_extra=_body(ComparisonRequest),
)
async def post_comparison(
    request: Request, response: Response, service: Service, waits: Waits, wait: Wait = 0
) -> ComparisonRecord:
    submitted = await run_in_threadpool(
        service.comparisons.submit, await json_body(request, service, ComparisonRequest)
    )
    response.headers["Location"] = submitted.record.links["self"]
    return await waits.answer_post(request, response, service.comparisons.record, submitted, wait)


@router.get("/comparisons/{key}", tags=["comparisons"], summary="A comparison's record, also of a failed one")
async def get_comparison(
    request: Request, service: Service, waits: Waits, key: Key, wait: Wait = 0
) -> ComparisonRecord:
    return await waits.for_end(request, service.comparisons.record, key, wait)


@router.delete(
    "/comparisons/{key}", tags=["comparisons"], summary="Cancel a comparison, or forget a failed one", status_code=204
)
def cancel_comparison(service: Service, key: Key) -> None:
    service.comparisons.cancel(key)
