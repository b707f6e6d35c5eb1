"""Downloading an engine, and the files that belong to it."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from trtcache.store.names import engine_name
from trtcache_service.api.dependencies import Key, Service
from trtcache_service.api.downloads import BYTES, answer_without_bytes, download
from trtcache_service.api.from_memory import remember
from trtcache_service.api.openapi import INFO_SCHEMA
from trtcache_service.api.problems import documented
from trtcache_service.engines.answers import MAX_BODY_BYTES

router = APIRouter(prefix="/engines/{key}", tags=["files"], responses=documented(404, 409, 422, 503))

_BYTES_CONTENT = {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}
_BLOB_ROUTE: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: _BYTES_CONTENT,
        206: {"description": "The range that was asked for.", **_BYTES_CONTENT},
        304: {"description": "The ETag matches."},
        **documented(410, 416),
    },
}
_REDIRECT = {307: {"description": "With SIGNED_URLS: fetch it from the bucket, and check it against this ETag."}}


@router.head("/blob", summary="The engine's headers", operation_id="head_engine_blob", **_BLOB_ROUTE)
@router.get("/blob", summary="The engine", response_class=Response, responses=_BLOB_ROUTE["responses"] | _REDIRECT)
def get_blob(
    request: Request,
    service: Service,
    key: Key,
    sha256: Annotated[str | None, Query(pattern="^[0-9a-fA-F]{64}$", description="Exactly these bytes.")] = None,
    redirect: Annotated[bool, Query(description="False: send the bytes even where SIGNED_URLS is set.")] = True,
) -> Response:
    """Takes Range, If-Range and If-None-Match. The ETag is the engine's SHA-256."""
    wanted, store = sha256 and sha256.lower(), service.store
    # A key can be built again into other bytes; a digest cannot.
    cache_control = "max-age=31536000, immutable" if sha256 else "no-cache"
    if service.settings.bucket and (digest := service.files.engine_digest(key, wanted)):
        store.usage.note("engines", key)
        name = engine_name(key)
        # A web page's request is not redirected, because the browser would block the bucket's cross-origin answer.
        may_redirect = redirect and service.settings.signed_urls and "referer" not in request.headers
        sign = partial(store.entries.signed_url, key, name, digest) if may_redirect else lambda: None
        if response := answer_without_bytes(request, name, digest, cache_control, sign):
            return response
    opened = service.files.engine(key, wanted)
    return download(request, opened, BYTES, cache_control, lambda size: store.usage.count("bytes_sent", size))


@router.get(
    "/info",
    summary="The fused layers, in the inspector's shape",
    response_class=Response,
    responses={200: {"content": {"application/json": {"schema": INFO_SCHEMA}}}},
)
def get_info(request: Request, service: Service, key: Key) -> Response:
    response = download(request, opened := service.files.info(key), "application/json")
    if opened.status.st_size <= MAX_BODY_BYTES:  # A larger file is streamed.
        remember(request, response, key, [opened.name])
    return response


@router.get("/log", summary="The build log", response_class=PlainTextResponse)
def get_log(request: Request, service: Service, key: Key) -> Response:
    return download(request, service.files.log(key), "text/plain")


@router.get("/model", summary="The ONNX that TensorRT was given", **_BLOB_ROUTE)
def get_model(request: Request, service: Service, key: Key) -> Response:
    """The model is kept only if the request set `debug.save_model`, even if the build failed."""
    return download(request, service.files.saved_model(key), BYTES)


@router.get("/model.data", summary="Its weights, if it has over 2 GB", **_BLOB_ROUTE)
def get_model_data(request: Request, service: Service, key: Key) -> Response:
    return download(request, service.files.saved_model(key, data=True), BYTES)


@router.get("/parts/{index}/model", summary="A part of a partitioned model, as ONNX", **_BLOB_ROUTE)
def get_part(request: Request, service: Service, key: Key, index: int) -> Response:
    return download(request, service.files.part(key, index), BYTES)


@router.get("/parts/{index}/model.data", summary="Its weights, if it has over 2 GB", **_BLOB_ROUTE)
def get_part_data(request: Request, service: Service, key: Key, index: int) -> Response:
    return download(request, service.files.part(key, index, data=True), BYTES)
