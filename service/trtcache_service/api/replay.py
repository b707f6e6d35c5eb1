"""Giving an answer again without making it again, for as long as the files that it rests on are unchanged.

A route offers its answer with `offer`. An equal request then costs a few `stat` calls: no thread and no parsing.
An answer that is in demand is checked in full behind the requests, before it expires, so that none waits for that.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtcache.support.file_state import Watch
from trtcache_service import logs
from trtcache_service.api.bodies import idle_error
from trtcache_service.api.problems import problem_response

MAX_ANSWER_BYTES = 1 << 20
_MAX_REQUEST_BYTES = 16 << 10
_MAX_TOTAL_BYTES = 32 << 20
_LIFETIME_SECONDS = 1  # on a network filesystem, `stat` may tell of another machine's change late
_RENEWAL_SECONDS = 0.3  # before the end of that
_CONDITIONS = {b"range", b"if-none-match"}

_Question = tuple[str, str, bytes, bytes | None, bytes]


@dataclass(frozen=True)
class _Offer:
    key: str
    watch: Watch
    on_use: Callable[[], object]
    is_still_right: Callable[[], bool] | None


@dataclass
class _Answer:
    offer: _Offer
    messages: list[Message]
    expires: float
    renewal: asyncio.Task[None] | None = None

    def renew_in_time(self) -> None:
        if (
            (check := self.offer.is_still_right)
            and not self.renewal
            and time.monotonic() > self.expires - _RENEWAL_SECONDS
        ):
            self.renewal = asyncio.create_task(self._renew(check))

    async def _renew(self, is_still_right: Callable[[], bool]) -> None:
        expires, is_right = time.monotonic() + _LIFETIME_SECONDS, False
        with suppress(Exception):  # the next request meets the fault itself, and reports it
            is_right = await run_in_threadpool(is_still_right)
        self.expires, self.renewal = expires if is_right else 0, None


def offer(
    request: Request,
    key: str,
    watch: Watch | None,
    on_use: Callable[[], object],
    is_still_right: Callable[[], bool] | None = None,
) -> None:
    """`is_still_right` must change nothing: no request has asked for it."""
    if watch is not None:
        request.scope["offer"] = _Offer(key, watch, on_use, is_still_right)


class Replay:
    def __init__(self, app: ASGIApp, idle_seconds: float) -> None:
        self._app = app
        self._idle_seconds = idle_seconds
        self._answers: dict[_Question, _Answer] = {}
        self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (length := _small_length(scope)) is None:
            await self._app(scope, receive, send)
            return
        body = b""
        if length:
            try:
                async with asyncio.timeout(self._idle_seconds):
                    first = await receive()
            except TimeoutError:
                await problem_response(idle_error(self._idle_seconds))(scope, receive, send)
                return
            receive = _beginning_with(first, receive)
            if len(body := first.get("body", b"")) != length:
                await self._app(scope, receive, send)
                return
        content_type = scope["header_map"].get(b"content-type")
        question = (scope["method"], scope["path"], scope["query_string"], content_type, body)
        answer = self._answers.get(question)
        if answer and time.monotonic() < answer.expires and answer.offer.watch.holds():
            logs.context.get()["key"] = answer.offer.key
            answer.offer.on_use()
            answer.renew_in_time()
            for message in answer.messages:
                await send(message)
        else:
            await self._record(question, scope, receive, send)

    async def _record(self, question: _Question, scope: Scope, receive: Receive, send: Send) -> None:
        messages: list[Message] = []

        async def send_and_keep(message: Message) -> None:
            if "offer" in scope:
                messages.append(message)
            await send(message)

        await self._app(scope, receive, send_and_keep)
        if len(messages) == 2 and messages[0]["status"] == 200 and len(messages[1]["body"]) <= MAX_ANSWER_BYTES:
            size = len(messages[1]["body"]) + len(question[2]) + len(question[4]) + 4096
            if (total := self._bytes + size) > _MAX_TOTAL_BYTES:
                self._answers.clear()
                total = size
            self._bytes = total
            self._answers[question] = _Answer(scope["offer"], messages, time.monotonic() + _LIFETIME_SECONDS)


def _small_length(scope: Scope) -> int | None:
    """The length of the body, if the request is of a kind whose answer may be offered."""
    headers = scope["header_map"]
    length = headers.get(b"content-length", b"0")
    if scope["method"] not in ("GET", "POST") or b"transfer-encoding" in headers or not _CONDITIONS.isdisjoint(headers):
        return None
    return int(length) if length.isdigit() and int(length) <= _MAX_REQUEST_BYTES else None


def _beginning_with(first: Message, receive: Receive) -> Receive:
    pending = [first]

    async def receive_again() -> Message:
        return pending.pop() if pending else await receive()

    return receive_again
