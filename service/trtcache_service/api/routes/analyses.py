"""Asking what TensorRT supports, and which plugins there are."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from trtcache.parts import Analysis
from trtcache_service.api.bodies import build_request, submit_when_read
from trtcache_service.api.dependencies import Service, Waits
from trtcache_service.api.openapi import BUILD_BODY
from trtcache_service.api.problems import documented
from trtcache_service.build.plugins.catalogue import PluginItem

router = APIRouter(tags=["support"], responses=documented(422, 503))


class Plugins(BaseModel):
    items: list[PluginItem]


@router.post(
    "/analyses",
    summary="Which nodes TensorRT supports, with no build",
    responses=documented(404, 408, 413, 429, 507),
    openapi_extra={"requestBody": BUILD_BODY},
)
async def post_analysis(
    request: Request,
    service: Service,
    waits: Waits,
    wait: Annotated[float, Query(ge=0, le=3600, description="Seconds to wait, before a 503.")] = 3600,
) -> Analysis:
    """The body is the same as for `POST /engines`. Only `target`, `plugins` and `fold_constants` apply."""
    async with build_request(request, service) as (wanted, uploads):
        key = (await submit_when_read(partial(service.analyses.submit, wanted, uploads))).record.key
    await waits.for_end(request, service.analyses.record, key, wait)
    return await run_in_threadpool(service.analyses.result, key)


@router.get("/plugins", summary="The plugins that a request may name")
def list_plugins(service: Service) -> Plugins:
    return Plugins(items=service.builders.plugins())
