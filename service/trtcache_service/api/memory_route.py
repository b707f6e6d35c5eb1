"""Routes that look for their answer in memory first, before their parameters are parsed or a thread is used."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from trtcache_service import logs
from trtcache_service.api.bodies import read_small_body
from trtcache_service.engines.answers import Answer

_MAX_QUESTION_BYTES = 16 << 10
_Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class MemoryFirstRoute(APIRoute):
    """A route whose endpoint can call `remember`.

    Only an answer that passed all of the endpoint's checks is recalled.
    """

    def get_route_handler(self) -> _Handler:
        handle_in_full = super().get_route_handler()

        async def handle(request: Request) -> Response:
            scope = request.scope
            service, headers = scope["service"], scope["header_map"]
            length = headers.get(b"content-length", b"0")
            is_plain = (
                b"range" not in headers and b"if-none-match" not in headers and b"transfer-encoding" not in headers
            )
            if is_plain and length.isdigit() and int(length) <= _MAX_QUESTION_BYTES:
                body = b"" if length == b"0" else await read_small_body(request, service.settings.idle_timeout)
                scope["question"] = scope["path"], scope["query_string"], headers.get(b"content-type"), body
                if answer := service.answers.recall(scope["question"]):
                    logs.context.get()["key"] = answer.key
                    return _Recalled(answer)
                scope["pending_answer"] = service.answers.begin()
            return await handle_in_full(request)

        return handle


def remember(request: Request, response: Response, key: str, files: Iterable[str] = (), **conditions: Any) -> None:
    """Keep a response about a built engine for equal requests. `conditions` are members of `Answer`. This blocks."""
    if (pending := request.scope.get("pending_answer")) and response.status_code == 200:
        question = request.scope["question"]
        answer = Answer(key, bytes(response.body), tuple(response.raw_headers), **conditions)
        pending.remember(question, sum(len(part or "") for part in question), answer, files)


def json_response(record: BaseModel, headers: dict[str, str] | None = None) -> Response:
    return Response(record.model_dump_json(), headers=headers, media_type="application/json")


class _Recalled(Response):
    """A response whose headers are already encoded."""

    def __init__(self, answer: Answer) -> None:
        self.status_code, self.body, self.raw_headers, self.background = 200, answer.body, list(answer.headers), None
