"""Errors as RFC 9457 problems."""

import json
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from trtcache.errors import InvalidOptionsError, TrtcacheError
from trtcache.record import Failure
from trtcache.support.durable import disk_error
from trtcache_service import logs

MEDIA_TYPE = "application/problem+json"
_STATUS = {
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "request_timeout": 408,
    "not_ready": 409,
    "in_use": 409,
    "already_finished": 409,
    "engine_not_kept": 410,
    "source_not_kept": 410,
    "precondition_failed": 412,
    "too_large": 413,
    "queue_full": 429,
    "internal_error": 500,
    "unavailable": 503,
    "cache_full": 507,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "30"},
    503: {"Retry-After": "5"},
}

# The layers below name a remedy only as an operation, in the member `remedy`. Here it becomes a route, in `hint`.
_HINTS = {
    "build": "POST /engines",
    "calibrate": "POST /calibrations",
    "list_aliases": "GET /aliases",
    "unpin": "DELETE /engines/{key}/pin",
    "upload": "PUT /blobs/<digest>",
    "wait_for_table": "GET /calibrations/{key}?wait=600",
    "wait": "GET /engines/{key}?wait=600",
}
_log = logging.getLogger(__name__)


class Problem(Failure):
    """An RFC 9457 problem. Further members give particulars, such as `key`, `missing`, `nodes` or `example`."""

    title: str
    status: int


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The OpenAPI entries for a route's problems."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def add_problem_handlers(app: FastAPI) -> None:
    for kind in (TrtcacheError, RequestValidationError, HTTPException, ClientDisconnect, OSError, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = "range_not_satisfiable" if error.status_code == 416 else HTTPStatus(error.status_code).name.lower()
        detail = f"{request.method} {request.scope['path']!r:.200}: {error.detail}. The routes are listed at /docs."
        return _respond(error.status_code, Failure(code=code, detail=detail, retryable=False), error.headers or {})
    return problem_response(_as_known(error))


def problem_response(known: TrtcacheError) -> Response:
    status = _STATUS.get(known.code, 422)
    headers = dict(_HEADERS.get(status, {}))
    if "record" in known.extra:
        headers["Location"] = known.extra["record"]
    failure = Failure.of(known)
    if hint := _HINTS.get(known.extra.get("remedy", "")):
        failure = Failure(**failure.model_dump() | {"hint": hint.format(key=known.extra.get("key", "<key>"))})
    return _respond(status, failure, headers)


def _as_known(error: Exception) -> TrtcacheError:
    if isinstance(error, TrtcacheError):
        return error
    if isinstance(error, RequestValidationError):
        faults = (f"{fault['loc'][:2][-1]}: {fault['msg'].removeprefix('Value error, ')}." for fault in error.errors())
        return InvalidOptionsError(" ".join(faults))
    if isinstance(error, ClientDisconnect):
        return InvalidOptionsError("The upload broke off. Send it again.")
    if isinstance(error, OSError):
        _log.error("A request failed on the disk", exc_info=error)
        return disk_error(error)
    return TrtcacheError("The service failed on this request. Its log has the traceback.")


def _respond(status: int, failure: Failure, headers: Mapping[str, str]) -> Response:
    logs.context.get({})["code"] = failure.code
    problem = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status} | failure.model_dump()
    return Response(json.dumps(problem), status, headers, MEDIA_TYPE)
