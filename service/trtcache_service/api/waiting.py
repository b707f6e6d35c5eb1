"""Waiting for a build without holding a thread."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, closing, suppress

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from trtcache.errors import NotFoundError
from trtcache.record import Failure
from trtcache_service.engines.service import EngineService
from trtcache_service.engines.ticket import AnyRecord, Ticket

_POLL_SECONDS = 0.2  # for progress, and for jobs that another process runs
_KEEP_ALIVE_SECONDS = 15

_Read = Callable[[str, bool], AnyRecord]  # of a key, and whether the record may lag


async def _states(
    service: EngineService, read: _Read[AnyRecord], key: str, seconds: float
) -> AsyncGenerator[AnyRecord]:
    """The key's record, again and again, until its job, the time or this process ends.

    It may lag, so the request must have read it once: then it is no older than what another node has told the caller.
    """
    deadline = time.monotonic() + seconds
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    with service.runner.listening(key, lambda: loop.call_soon_threadsafe(ended.set)):
        while True:
            ended.clear()
            is_worth_waiting = service.runner.is_worth_waiting_for(key)
            record = await run_in_threadpool(read, key, True)
            yield record
            remaining = deadline - time.monotonic()
            if not record.is_active or remaining <= 0 or not is_worth_waiting:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), min(_POLL_SECONDS, remaining))


async def wait_for_end(
    request: Request, service: EngineService, read: _Read[AnyRecord], key: str, seconds: float
) -> AnyRecord:
    record = await run_in_threadpool(read, key, False)
    return await _follow(request, service, read, key, seconds) if seconds and record.is_active else record


async def _follow(
    request: Request, service: EngineService, read: _Read[AnyRecord], key: str, seconds: float
) -> AnyRecord:
    async with aclosing(_states(service, read, key, seconds)) as states:
        async for record in states:
            if record.is_active and await request.is_disconnected():
                break
    return record


async def answer_post(
    request: Request,
    response: Response,
    service: EngineService,
    read: _Read[AnyRecord],
    ticket: Ticket[AnyRecord],
    seconds: float,
) -> AnyRecord:
    """200 for a hit, 201 or the problem for a job that ends within the wait, and 202 for one that does not."""
    record = ticket.record
    if record.is_active:
        if seconds:
            record = await _follow(request, service, read, record.key, seconds)
            record.raise_if_failed()
        response.status_code = 202 if record.is_active else 201
    return ticket.answer(record)


async def server_sent_events(service: EngineService, key: str) -> AsyncIterator[str]:
    """A `progress` event for each advance, and an event named after each status, which holds the record."""
    status, of_parts, last_sent = None, None, time.monotonic()
    try:
        with closing(service.follow(key)) as feed:
            async with aclosing(_states(service, service.record, key, float("inf"))) as states:
                async for record in states:
                    events = [_event("progress", progress) for progress in await run_in_threadpool(feed.read)]
                    if record.parts and record.progress and record.progress != of_parts:
                        events.append(_event("progress", of_parts := record.progress))
                    if record.status != status:
                        events.insert(0 if record.is_active else len(events), _event(record.status, record))
                        status = record.status
                    if events or time.monotonic() - last_sent > _KEEP_ALIVE_SECONDS:
                        yield "".join(events) or ": still here\n\n"
                        last_sent = time.monotonic()
    except NotFoundError as error:  # deleted meanwhile
        yield _event("absent", Failure.of(error))


def _event(name: str, data: BaseModel) -> str:
    return f"event: {name}\ndata: {data.model_dump_json()}\n\n"
