"""Waiting for jobs without holding threads.

All requests that wait for one key share one watcher. A single task polls a cheap state of every watched job, and a
job's record is read again only when that state has changed.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack, aclosing, closing, contextmanager
from typing import Any, cast

from fastapi import Request, Response
from fastapi.sse import ServerSentEvent
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from trtcache.errors import NotFoundError
from trtcache.record import Failure, JobRecord, Record
from trtcache_service.api.bodies import disconnection
from trtcache_service.engines.service import EngineService
from trtcache_service.engines.submit_result import AnyRecord, SubmitResult
from trtcache_service.jobs.interface import Runner

_POLL_SECONDS = 0.1
_REREAD_SECONDS = 30  # This catches a change that the state does not show, such as the deletion of a model in parts.
ReadRecord = Callable[[str, bool], AnyRecord]  # It takes the key, and whether the record may lag.


class _Watcher:
    def __init__(self, runner: Runner, read: ReadRecord[Any], key: str) -> None:
        self.waiters = 0
        self.outcome: JobRecord | Exception | None = None
        self.read_at = -math.inf  # The reading that gave `outcome` began at this time.
        self.is_worth_waiting_for = True
        self.updated = asyncio.Event()  # It is set and replaced after each reading.
        self._runner, self._read, self._key = runner, read, key
        self._keys = [key]
        self._state: object = None
        self._is_stale = False
        self._reading: asyncio.Task[None] | None = None

    def poll(self) -> None:
        if self._reading is None and (
            self._state != self._present_state() or time.monotonic() > self.read_at + _REREAD_SECONDS
        ):
            self.read_again()

    def read_again(self) -> None:
        self._is_stale = True
        if self._reading is None:
            self._reading = asyncio.create_task(self._read_while_stale())

    def _present_state(self) -> object:
        return [(self._runner.state(key), self._runner.is_worth_waiting_for(key)) for key in self._keys]

    async def _read_while_stale(self) -> None:
        while self._is_stale and self.waiters:
            self._is_stale, started = False, time.monotonic()
            try:
                self._state = self._present_state()
                self.is_worth_waiting_for = self._runner.is_worth_waiting_for(self._key)
                self.outcome = await run_in_threadpool(self._read, self._key, True)
            except Exception as error:
                self.outcome = error
            if isinstance(self.outcome, Record):
                self._keys = [self._key, *(part.key for part in self.outcome.parts or () if part.key)]
            self.read_at = started
            updated, self.updated = self.updated, asyncio.Event()
            updated.set()
        self._reading = None


class Waiting:
    """The requests of one server process that wait for jobs."""

    def __init__(self, service: EngineService) -> None:
        self._service = service
        self._watchers: dict[tuple[ReadRecord[Any], str], tuple[_Watcher, ExitStack]] = {}
        self._polling: asyncio.Task[None] | None = None

    async def for_end(self, request: Request, read: ReadRecord[AnyRecord], key: str, seconds: float) -> AnyRecord:
        """A key's record once its job has ended, or after `seconds`."""
        record = await run_in_threadpool(read, key, False)
        return await self._follow(request, read, key, seconds) if seconds and record.is_active else record

    async def answer_post(
        self,
        request: Request,
        response: Response,
        read: ReadRecord[AnyRecord],
        submitted: SubmitResult[AnyRecord],
        seconds: float,
        *,
        dry_run: bool = False,
    ) -> AnyRecord:
        """Answer 200 for a hit or a dry run, 201 or the error for a job that ends within `seconds`, and else 202."""
        record = submitted.record
        if record.is_active and not dry_run:
            if seconds:
                record = await self._follow(request, read, record.key, seconds)
                record.raise_if_failed()
            response.status_code = 202 if record.is_active else 201
        return submitted.answer(record)

    async def events(self, key: str) -> AsyncGenerator[ServerSentEvent]:
        """A `progress` event for each advance, and for each status an event with that name and the record."""
        status, parts_progress = None, None
        try:
            with closing(self._service.store.jobs.follow(key)) as feed:
                async with aclosing(self._records(self._service.record, key)) as records:
                    async for record in records:
                        events = [_event("progress", progress) for progress in await run_in_threadpool(feed.read)]
                        if record.parts and record.progress and record.progress != parts_progress:
                            events.append(_event("progress", parts_progress := record.progress))
                        if record.status != status:
                            events.insert(0 if record.is_active else len(events), _event(record.status, record))
                            status = record.status
                        for event in events:
                            yield event
        except NotFoundError as error:  # The key has been deleted meanwhile.
            yield _event("absent", Failure.of(error))

    async def _follow(self, request: Request, read: ReadRecord[AnyRecord], key: str, seconds: float) -> AnyRecord:
        async def last_record() -> AnyRecord:
            async with aclosing(self._records(read, key)) as records:
                async for record in records:  # noqa: B007
                    pass
            return record

        ending, gone = asyncio.create_task(last_record()), asyncio.create_task(disconnection(request.receive))
        try:
            await asyncio.wait([ending, gone], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if ending.done():
                return ending.result()
        finally:
            ending.cancel()
            gone.cancel()
        return await run_in_threadpool(read, key, True)

    async def _records(self, read: ReadRecord[AnyRecord], key: str) -> AsyncGenerator[AnyRecord]:
        """Yield a key's record after each change, until its job ends or this process shuts down.

        These records may lag, so a request must first read one that does not. Then it never gets an older state than
        another node has already reported.
        """
        with self._watching(read, key) as watcher:
            seen = time.monotonic()  # A reading from before this moment could be of an earlier job.
            watcher.read_again()
            while True:
                while watcher.read_at <= seen:
                    await watcher.updated.wait()
                seen, outcome, is_worth_waiting = watcher.read_at, watcher.outcome, watcher.is_worth_waiting_for
                if isinstance(outcome, Exception):
                    raise outcome
                yield (record := cast(AnyRecord, outcome))
                if not (record.is_active and is_worth_waiting):
                    return

    @contextmanager
    def _watching(self, read: ReadRecord[Any], key: str) -> Iterator[_Watcher]:
        if (read, key) not in self._watchers:
            runner, loop, listening = self._service.runner, asyncio.get_running_loop(), ExitStack()
            new = _Watcher(runner, read, key)
            listening.enter_context(runner.listening(key, lambda: loop.call_soon_threadsafe(new.read_again)))
            self._watchers[read, key] = new, listening
            self._polling = self._polling or asyncio.create_task(self._poll())
        watcher, listening = self._watchers[read, key]
        watcher.waiters += 1
        try:
            yield watcher
        finally:
            watcher.waiters -= 1
            if not watcher.waiters:
                del self._watchers[read, key]
                listening.close()

    async def _poll(self) -> None:
        while self._watchers:
            await asyncio.sleep(_POLL_SECONDS)
            for watcher, _ in self._watchers.values():
                try:
                    watcher.poll()
                except OSError:  # The reading meets the same error, and reports it to the waiting requests.
                    watcher.read_again()
        self._polling = None


def _event(name: str, data: BaseModel) -> ServerSentEvent:
    return ServerSentEvent(event=name, raw_data=data.model_dump_json())
