"""The middleware that every request passes. It assigns a request id, checks access and writes a line to the log."""

import os
import re
import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtcache.errors import TrtcacheError
from trtcache_service import logs
from trtcache_service.api.access import create_guard
from trtcache_service.api.metrics import Metrics
from trtcache_service.api.problems import problem_response
from trtcache_service.settings import Settings

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_KEY = re.compile(r"/(?:engines|calibrations)/([0-9a-f]{64})")


class Gateway:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app = app
        self._guard = create_guard(settings)
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, method, path = time.perf_counter(), scope["method"], scope["path"]
        scope["header_map"] = headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = os.urandom(8).hex().encode()
        fields: dict[str, Any] = {"request_id": request_id.decode()}
        if key := _KEY.match(path):
            fields["key"] = key[1]
        logs.context.set(fields)
        status = 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), (b"x-request-id", request_id)]}
            await send(message)

        try:
            try:
                if name := self._guard.admit(method, path, headers):
                    fields["token"] = name
            except TrtcacheError as refusal:
                await problem_response(refusal)(scope, receive, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        finally:
            self._metrics.count_request(status)
            # The query and the headers are never logged, because callers put secrets there.
            milliseconds = round((time.perf_counter() - started) * 1000, 1)
            about = {"method": method, "path": path[:300], "status": status, "ms": milliseconds}
            logs.write_line("request", fields | about | {"client": (scope.get("client") or ("",))[0]})
