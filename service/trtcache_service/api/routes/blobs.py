"""Uploading a file once, to name it by digest afterwards."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from pydantic import AfterValidator, BaseModel
from starlette.concurrency import run_in_threadpool

from trtcache.errors import DigestMismatchError, NotFoundError
from trtcache.request import normalise_digest
from trtcache_service.api.bodies import clean_up, reserved_room, stream_body
from trtcache_service.api.dependencies import Service
from trtcache_service.api.problems import documented

router = APIRouter(prefix="/blobs", tags=["blobs"], responses=documented(422, 503))

_Digest = Annotated[str, Path(description="`sha256:` and 64 hex digits."), AfterValidator(normalise_digest)]
_BODY = {"required": True, "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class Blob(BaseModel):
    digest: str
    size: int


_UPLOAD_ROUTE: dict[str, Any] = {
    "response_description": "The service had it already.",
    "responses": {201: {"model": Blob, "description": "Stored."}, **documented(408, 413, 507)},
    "openapi_extra": {"requestBody": _BODY},
}


@router.put("/{digest}", summary="Upload a model, weights or data", **_UPLOAD_ROUTE)
async def put_blob(request: Request, response: Response, service: Service, digest: _Digest) -> Blob:
    return await _receive(request, response, service, digest)


@router.post("", summary="Upload a file, and learn its digest", **_UPLOAD_ROUTE)
async def post_blob(request: Request, response: Response, service: Service) -> Blob:
    """This serves a caller that cannot hash the file first, such as a web page."""
    return await _receive(request, response, service, None)


@router.head("/{digest}", summary="Whether the service has it", response_class=Response, responses=documented(404))
def head_blob(service: Service, digest: _Digest) -> Response:
    if (size := service.store.uploads.size(digest)) is None:
        raise NotFoundError(f"The service does not have {digest}. Upload it with PUT.")
    service.store.uploads.touch(digest, hold=True)  # A client that asks is about to name the blob in a request.
    return Response(headers={"Content-Length": str(size)})


async def _receive(request: Request, response: Response, service: Service, digest: str | None) -> Blob:
    blobs = service.store.uploads

    def keep() -> Blob:
        if digest not in (None, actual := upload.finish()):
            raise DigestMismatchError(
                f"The {upload.size} bytes that arrived are {actual}, not {digest}. Hash the file again, and send it "
                "unchanged: curl -T FILE."
            )
        response.status_code = 201 if blobs.put(upload) else 200
        return Blob(digest=actual, size=upload.size)

    async with reserved_room(request, service) as room:
        upload = await run_in_threadpool(blobs.begin)
        try:
            await stream_body(request, service, room, upload.write)
            return await run_in_threadpool(keep)
        finally:
            await clean_up(upload.close)
