"""Importing a plan or an OCI archive."""

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from trtcache.imports import ImportedArchive
from trtcache.links import engine_link
from trtcache.record import Record
from trtcache_service.api.bodies import clean_up, reserved_room, stream_body
from trtcache_service.api.dependencies import Service
from trtcache_service.api.import_form import IMPORT_BODY, ImportForm
from trtcache_service.api.problems import documented
from trtcache_service.tokens import require_admin

router = APIRouter(prefix="/imports", tags=["imports"], responses=documented(422, 503))


@router.post(
    "",
    summary="Store an engine that was built elsewhere, or an OCI archive",
    response_description="The cache had it already.",
    responses={
        201: {"model": Record | ImportedArchive, "description": "Stored."},
        **documented(404, 408, 409, 412, 413, 507),
    },
    openapi_extra={"requestBody": IMPORT_BODY},
)
async def post_import(request: Request, response: Response, service: Service) -> Record | ImportedArchive:
    """A plan is answered with its record.

    With tokens it needs the scope admin. If the server has a VERIFY_KEY, a token with alias patterns may import the
    archives of those aliases.
    """

    def store() -> Record | ImportedArchive:
        if archive := form.finish():
            return service.archive_importer.add(archive)
        require_admin("importing a plan")
        return service.plan_importer.add(*form.plan())

    form = ImportForm(service.store.uploads, request.headers.get("content-type"))
    async with reserved_room(request, service) as room:
        try:
            await stream_body(request, service, room, form.feed)
            result = await run_in_threadpool(store)
        finally:
            await clean_up(form.close)
    if isinstance(result, Record):
        response.headers["Location"] = engine_link(result.key)
    response.status_code = 201 if (not result.cached if isinstance(result, Record) else result.changed) else 200
    return result
