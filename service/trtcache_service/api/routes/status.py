"""What the service can build for, and whether it is well."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from trtcache.record import Stats
from trtcache.target import AvailableTarget
from trtcache_service.api.dependencies import Service
from trtcache_service.api.metrics import MEDIA_TYPE
from trtcache_service.api.problems import documented

router = APIRouter(tags=["service"])


class Targets(BaseModel):
    items: list[AvailableTarget]


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/targets", summary="What can be built here", responses=documented(503))
def get_targets(service: Service) -> Targets:
    return Targets(items=service.builders.targets())


@router.get("/stats", summary="Use, hits and time saved", responses=documented(503))
def get_stats(service: Service) -> Stats:
    return service.stats()


@router.get(
    "/metrics",
    summary="For Prometheus",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}, **documented(503)},
)
def get_metrics(request: Request, service: Service) -> Response:
    text = request.app.state.metrics.render(get_stats(service), service.builders.workers())
    return Response(text, media_type=MEDIA_TYPE)


@router.get("/healthz", summary="The process answers")
async def get_health() -> Health:
    return Health()


@router.get("/readyz", summary="The cache can be written and TensorRT loads", responses=documented(503))
def get_readiness(service: Service) -> Health:
    service.check_ready()
    return Health()
