"""What the service can build for, and whether it is well."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from trtcache.record import Stats
from trtcache.target import AvailableTarget
from trtcache_service.api.dependencies import Service
from trtcache_service.api.metrics import MEDIA_TYPE
from trtcache_service.api.problems import documented
from trtcache_service.tokens import SCOPES, current_grant

router = APIRouter(tags=["service"])


class Targets(BaseModel):
    items: list[AvailableTarget]


class Rights(BaseModel):
    name: str | None = Field(description="The token's name. Null if the service has no tokens.")
    scope: str
    aliases: list[str] = Field(description="The patterns of the aliases that it may change. Empty for all.")
    can_sign: bool = Field(description="Whether the service has a signing key.")


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/targets", summary="What can be built here", responses=documented(503))
def get_targets(service: Service) -> Targets:
    return Targets(items=service.builders.targets())


@router.get("/token", summary="What the request's token may do", responses=documented(503))
async def get_token(service: Service, response: Response) -> Rights:
    response.headers["Cache-Control"] = "no-store"
    can_sign = service.settings.signing_key is not None
    if (grant := current_grant.get()) is None:
        return Rights(name=None, scope=SCOPES[-1], aliases=[], can_sign=can_sign)
    return Rights(name=grant.name, scope=grant.scope, aliases=list(grant.aliases), can_sign=can_sign)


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
