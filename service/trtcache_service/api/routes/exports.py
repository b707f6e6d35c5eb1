"""Downloading an engine packed for Triton or ONNX Runtime."""

from collections.abc import Callable, Iterator
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from trtcache.section import AnyCase
from trtcache_service.api.dependencies import Key, Service
from trtcache_service.api.problems import documented
from trtcache_service.engines.exports.archive import DEFAULT_NAME, Export, ExportFormat

router = APIRouter(prefix="/engines/{key}", tags=["files"], responses=documented(404, 409, 410, 422, 503))

_TAR = "application/x-tar"


@router.get(
    "/export",
    summary="A Triton model, or an ONNX Runtime EPContext model, as a tar",
    response_class=Response,
    responses={200: {"content": {_TAR: {"schema": {"type": "string", "format": "binary"}}}}},
)
def get_export(
    service: Service,
    key: Key,
    form: Annotated[ExportFormat, AnyCase, Query(alias="format", description="`triton` needs classic TensorRT.")],
    name: Annotated[str, Query(description="Of the model: letters, digits and `_.-`.")] = DEFAULT_NAME,
    batching: Annotated[bool, Query(description="Triton: false where the first axis is not a batch.")] = True,
) -> Response:
    export = service.exports.open(key, form, name, batching=batching)
    return _TarResponse(export, lambda size: service.store.usage.count("bytes_sent", size))


class _TarResponse(StreamingResponse):
    def __init__(self, export: Export, on_sent: Callable[[int], object]) -> None:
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
        finally:  # also when the client has gone
            self._export.close()
            self._on_sent(self._sent)
