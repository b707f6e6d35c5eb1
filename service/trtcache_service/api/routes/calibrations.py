"""Making and fetching calibration tables."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from trtcache.record import CalibrationRecord
from trtcache_service import logs
from trtcache_service.api.bodies import build_request, submit_when_read
from trtcache_service.api.dependencies import DryRun, Key, Service, Wait, Waits
from trtcache_service.api.openapi import BUILD_BODY
from trtcache_service.api.problems import documented
from trtcache_service.engines.calibrations import TableForm, convert_table
from trtcache_service.engines.histograms import Histograms, histograms

router = APIRouter(tags=["calibration"], responses=documented(404, 409, 422, 503))

_MEDIA_TYPES = {"tensorrt": "text/plain", "json": "application/json", "ort": "application/octet-stream"}
_TABLE_ROUTE: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}},
}
_Form = Annotated[TableForm, Query(description="TensorRT's text, JSON ranges, or ONNX Runtime's flatbuffers.")]
_Header = Annotated[
    str | None, Query(description="The text form's first line.", examples=["TRT-8601-EntropyCalibration2"])
]


def _table_response(text: bytes, form: TableForm, header: str | None) -> Response:
    return Response(convert_table(text, form, header), 200, {"X-Content-Type-Options": "nosniff"}, _MEDIA_TYPES[form])


@router.post(
    "/calibrations",
    summary="Find or make a calibration table, with no engine",
    response_description="It was there already.",
    responses={
        201: {"model": CalibrationRecord, "description": "Made within the wait."},
        202: {"model": CalibrationRecord, "description": "Queued or running."},
        **documented(408, 413, 429, 507),
    },
    openapi_extra={"requestBody": BUILD_BODY},
)
async def post_calibration(
    request: Request, response: Response, service: Service, waits: Waits, wait: Wait = 0, dry_run: DryRun = False
) -> CalibrationRecord:
    """The body is the same as for `POST /engines`, but needs no profile. A later INT8 build reuses the table."""
    async with build_request(request, service) as (wanted, uploads):
        submitted = await submit_when_read(partial(service.calibrations.submit, wanted, uploads, dry_run=dry_run))
    logs.context.get({})["key"] = submitted.record.key
    response.headers["Location"] = f"/calibrations/{submitted.record.key}"
    return await waits.answer_post(request, response, service.calibrations.record, submitted, wait, dry_run=dry_run)


@router.get("/calibrations/{key}", summary="A table, by its own key", **_TABLE_ROUTE)
async def get_table(
    request: Request,
    service: Service,
    waits: Waits,
    key: Key,
    wait: Wait = 0,
    format: _Form = "tensorrt",
    header: _Header = None,
) -> Response:
    """A calibration that failed answers with its problem."""
    await waits.for_end(request, service.calibrations.record, key, wait)
    return await run_in_threadpool(lambda: _table_response(service.calibrations.table(key), format, header))


@router.get("/calibrations/{key}/record", summary="A table's record, also of a failed calibration")
async def get_table_record(
    request: Request, service: Service, waits: Waits, key: Key, wait: Wait = 0
) -> CalibrationRecord:
    return await waits.for_end(request, service.calibrations.record, key, wait)


@router.delete("/calibrations/{key}", summary="Cancel a calibration, or forget a failed one", status_code=204)
def cancel_calibration(service: Service, key: Key) -> None:
    service.calibrations.cancel(key)


@router.get("/engines/{key}/calibration", summary="An INT8 engine's table", **_TABLE_ROUTE)
def get_engine_table(service: Service, key: Key, format: _Form = "tensorrt", header: _Header = None) -> Response:
    """The table is stored before TensorRT starts, so a failed build has one too."""
    return _table_response(service.files.table(key), format, header)


@router.get("/engines/{key}/calibration/histograms", summary="What calibration saw, and where the table clips")
def get_histograms(
    service: Service, key: Key, tensor: Annotated[str | None, Query(description="Default: the first.")] = None
) -> Histograms:
    return histograms(service.store, service.files, key, tensor)
