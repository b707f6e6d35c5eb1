"""Looking for a request's answer in the store's in-memory cache, before FastAPI parses the request.

A route calls `remember` with its response. So only an answer that has passed all of that route's checks is ever given
from memory. engines/answers.py decides for how long it stays right.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtcache_service import logs
from trtcache_service.api.bodies import idle_error
from trtcache_service.api.problems import problem_response
from trtcache_service.engines.answers import Answer
from trtcache_service.engines.service import EngineService

_MAX_QUESTION_BYTES = 16 << 10


class FromMemory:
    def __init__(self, app: ASGIApp, service: Callable[[], EngineService]) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (length := _question_length(scope)) is None:
            await self._app(scope, receive, send)
            return
        service, body = self._service(), b""
        if length:
            try:
                async with asyncio.timeout(service.settings.idle_timeout):
                    first = await receive()
            except TimeoutError:
                await problem_response(idle_error(service.settings.idle_timeout))(scope, receive, send)
                return
            body, receive = first.get("body", b""), _starting_with(first, receive)
        if len(body) == length:  # A body that arrives in pieces is left to the route.
            content_type = scope["header_map"].get(b"content-type", b"")
            question = scope["method"], scope["path"], scope["query_string"], content_type, body
            if answer := service.answers.recall(question):
                logs.context.get()["key"] = answer.key
                await send({"type": "http.response.start", "status": 200, "headers": answer.headers})
                await send({"type": "http.response.body", "body": answer.body})
                return
            scope["pending_answer"] = question, service.answers.begin()
        await self._app(scope, receive, send)


def remember(request: Request, response: Response, key: str, files: Iterable[str] = (), **conditions: Any) -> None:
    """Keep a response about a built engine for equal requests. `conditions` are members of `Answer`. This blocks."""
    if "pending_answer" in request.scope and response.status_code == 200:
        question, pending = request.scope["pending_answer"]
        answer = Answer(key, bytes(response.body), tuple(response.raw_headers), **conditions)
        pending.remember(question, sum(map(len, question)), answer, files)


def json_response(record: BaseModel, headers: dict[str, str] | None = None) -> Response:
    return Response(record.model_dump_json(), headers=headers, media_type="application/json")


def _question_length(scope: Scope) -> int | None:
    """The length of a request's body, or None if the answer to such a request is never remembered."""
    headers = scope["header_map"]
    if b"range" in headers or b"if-none-match" in headers or b"transfer-encoding" in headers:
        return None
    length = headers.get(b"content-length", b"0")
    is_small = length.isdigit() and int(length) <= _MAX_QUESTION_BYTES
    return int(length) if is_small and scope["method"] in ("GET", "POST") else None


def _starting_with(first: Message, receive: Receive) -> Receive:
    unread = [first]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
