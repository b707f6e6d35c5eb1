"""Downloading an engine packed for Triton or ONNX Runtime, or an OCI archive of an engine or an alias."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from trtcache.section import AnyCase
from trtcache_service.api.dependencies import Key, Service
from trtcache_service.api.problems import documented
from trtcache_service.engines.exports.archive import DEFAULT_NAME, Export, ExportFormat
from trtcache_service.engines.oci.writer import Archive

router = APIRouter(tags=["files"], responses=documented(404, 409, 410, 422, 503))

_TAR = "application/x-tar"
_TAR_CONTENT: dict[int | str, dict[str, Any]] = {
    200: {"content": {_TAR: {"schema": {"type": "string", "format": "binary"}}}}
}


@router.get(
    "/engines/{key}/export",
    summary="A Triton model, an ONNX Runtime EPContext model or an OCI archive, as a tar",
    response_class=Response,
    responses=_TAR_CONTENT,
)
def get_export(
    service: Service,
    key: Key,
    form: Annotated[ExportFormat, AnyCase, Query(alias="format", description="`triton` needs classic TensorRT.")],
    name: Annotated[str, Query(description="Of the model: letters, digits and `_.-`.")] = DEFAULT_NAME,
    batching: Annotated[bool, Query(description="Triton: false where the first axis is not a batch.")] = True,
) -> Response:
    export = (
        service.archives.of_engine(key) if form == "oci" else service.exports.open(key, form, name, batching=batching)
    )
    return _TarResponse(export, lambda size: service.store.usage.count("bytes_sent", size))


@router.get(
    "/aliases/{name}/export",
    summary="An OCI archive of the alias, its engines and their signatures",
    response_class=Response,
    responses=_TAR_CONTENT,
)
def get_alias_export(
    service: Service, name: str, form: Annotated[Literal["oci"], AnyCase, Query(alias="format")] = "oci"
) -> Response:
    return _TarResponse(service.archives.of_alias(name), lambda size: service.store.usage.count("bytes_sent", size))


class _TarResponse(StreamingResponse):
    def __init__(self, export: Export | Archive, on_sent: Callable[[int], object]) -> None:
        headers = {
            "Content-Length": str(export.size),
            "Content-Disposition": f'attachment; filename="{export.name}"',
            "Cache-Control": "private, no-cache",
            "X-Content-Type-Options": "nosniff",
        }
        self._export, self._on_sent, self._sent = export, on_sent, 0
        super().__init__(self._counted(), headers=headers, media_type=_TAR)

    def _counted(self) -> Iterator[bytes]:
        for chunk in self._export.chunks():
            self._sent += len(chunk)
            yield chunk

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:  # This also runs if the client has disconnected.
            self._export.close()
            self._on_sent(self._sent)
