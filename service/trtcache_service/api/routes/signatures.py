"""Reading attestations, and signing what was stored unsigned."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Response

from trtcache.signatures.statements import Signed
from trtcache_service.api.dependencies import Key, Service
from trtcache_service.api.problems import documented

router = APIRouter(tags=["signatures"], responses=documented(404, 409, 422, 503))

_Name = Annotated[str, Path(description="NAME or NAME:TAG.", examples=["detector:prod"])]
_BUNDLE: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"application/json": {"schema": {"type": "object"}}}}},
}


def _bundle(data: bytes) -> Response:
    return Response(data, headers={"Cache-Control": "no-store"}, media_type="application/json")


@router.get("/engines/{key}/attestation", summary="The engine's Sigstore bundle", **_BUNDLE)
def get_engine_attestation(service: Service, key: Key) -> Response:
    return _bundle(service.signatures.of_engine(key))


@router.get("/aliases/{name}/attestation", summary="The Sigstore bundle of a revision", **_BUNDLE)
def get_alias_attestation(
    service: Service,
    name: _Name,
    revision: Annotated[int | None, Query(ge=1, le=10**18, description="Default: the newest.")] = None,
) -> Response:
    return _bundle(service.signatures.of_alias(name, revision))


@router.post("/engines/{key}/sign", summary="Vouch for an engine as it is stored", responses=documented(410, 507))
def sign_engine(service: Service, key: Key) -> Signed:
    """With tokens it needs the scope admin."""
    return service.signatures.sign_engine(key)


@router.post("/aliases/{name}/sign", summary="Vouch for a revision and its engines", responses=documented(410, 507))
def sign_alias(service: Service, name: _Name) -> Signed:
    """The newest revision is signed, and keeps its number. With tokens it needs the scope admin."""
    return service.signatures.sign_alias(name)
