"""Reading request bodies. Uploads are streamed to the disk by threads, so the event loop only moves bytes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from typing import TypeVar

import anyio
from fastapi import Request
from pydantic import BaseModel
from python_multipart.multipart import parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive

from trtcache.errors import BlobMissingError, InvalidOptionsError, RequestTimeoutError, TooLargeError
from trtcache.request import BuildRequest, check_json_size, load_json_object, validate
from trtcache.store.operations.uploads import Upload
from trtcache.store.upkeep.space import Reservation
from trtcache.support.background import background_threads
from trtcache_service.api.form import BuildForm
from trtcache_service.engines.model_reader import StillReadingError
from trtcache_service.engines.service import EngineService

_BATCH_BYTES = 2 << 20  # Batches of this size make the cost of handing them to a thread negligible.
_writers = background_threads("upload", 40)
_Answer = TypeVar("_Answer")
_Parsed = TypeVar("_Parsed", bound=BaseModel)


def idle_error(seconds: float) -> RequestTimeoutError:
    return RequestTimeoutError(
        f"Nothing of the body arrived for {seconds:g} seconds. Send it again, or raise --idle-timeout."
    )


async def _chunks(request: Request, idle_seconds: float) -> AsyncIterator[bytes]:
    stream = request.stream()
    while True:
        try:
            async with asyncio.timeout(idle_seconds):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise idle_error(idle_seconds) from None
        if chunk is None:
            return
        yield chunk


def _declared_size(request: Request) -> int:
    declared = request.headers.get("content-length", "")
    return int(declared) if declared.isdecimal() else 0


@asynccontextmanager
async def reserved_room(request: Request, service: EngineService) -> AsyncIterator[Reservation]:
    """Reserve room before the body is read, so that a client that waits for `100 Continue` sends nothing in vain."""
    _check_upload_size(size := _declared_size(request), service.settings.max_upload)
    reservation = service.store.uploads.reserve()
    try:
        await run_in_threadpool(reservation.grow_to, size)
        yield reservation
    finally:
        await clean_up(reservation.close)


async def stream_body(
    request: Request, service: EngineService, room: Reservation, consume: Callable[[bytes], object]
) -> None:
    """Pass the body to `consume` in batches. One batch is written while the next one arrives."""
    batch: list[bytes] = []
    received = handed_over = 0
    writing: asyncio.Future[None] | None = None

    def write(chunks: list[bytes], total: int) -> None:
        room.grow_to(total)
        consume(b"".join(chunks))

    try:
        async for chunk in _chunks(request, service.settings.idle_timeout):
            received += len(chunk)
            _check_upload_size(received, service.settings.max_upload)
            batch.append(chunk)
            if received - handed_over >= _BATCH_BYTES:
                if writing:
                    await asyncio.shield(writing)
                writing = asyncio.wrap_future(_writers.submit(copy_context().run, write, batch, received))
                batch, handed_over = [], received
    finally:
        if writing:  # The file must not be closed while a thread writes to it.
            await asyncio.shield(writing)
    await run_in_threadpool(write, batch, received)
    service.store.usage.count("bytes_received", received)


def _check_upload_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(
            f"The request has at least {size} bytes, and the limit is {limit}. Upload large files one by one to "
            "/blobs, or raise --max-upload."
        )


async def clean_up(close: Callable[[], object]) -> None:
    """Call `close` even if the request was cancelled. It runs in a thread, since removing a large file is slow."""
    with anyio.CancelScope(shield=True):
        await run_in_threadpool(close)


async def json_body(
    request: Request, service: EngineService, kind: type[_Parsed], *, may_be_empty: bool = False
) -> _Parsed:
    check_json_size(_declared_size(request), "The body")
    body = bytearray()
    async for chunk in _chunks(request, service.settings.idle_timeout):
        body += chunk
        check_json_size(len(body), "The body")
    if may_be_empty and not body:
        return kind()
    return await run_in_threadpool(lambda: validate(kind, load_json_object(bytes(body), "The body")))


@asynccontextmanager
async def build_request(
    request: Request, service: EngineService
) -> AsyncIterator[tuple[BuildRequest, dict[str, Upload]]]:
    """Parse a JSON or multipart build request. Uploads that the block has not stored are removed after it."""
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    media_type = media_type.lower()
    if media_type == b"application/octet-stream":
        raise InvalidOptionsError("Send the model as a form part (curl -F model=@model.onnx), or JSON with its digest.")
    if media_type != b"multipart/form-data":
        yield await json_body(request, service, BuildRequest), {}
        return
    form = BuildForm(service.store.uploads, parameters.get(b"boundary", b""))
    async with reserved_room(request, service) as room:
        try:
            await stream_body(request, service, room, form.feed)
            request.scope["file_names"] = form.names
            yield await run_in_threadpool(form.finish), form.uploads
        finally:
            await clean_up(form.close)


async def submit_when_read(submit: Callable[..., _Answer]) -> _Answer:
    """Call `submit(blocking=...)` in a thread. While the request's model is being read, no thread is held."""
    try:
        return await run_in_threadpool(submit, blocking=False)
    except StillReadingError as waiting:
        reading = asyncio.wrap_future(waiting.reading)
    # Other requests share this reading, so it must not be cancelled. If it failed because another request's upload was
    # removed, the call below reads ours.
    with suppress(BlobMissingError, FileNotFoundError):
        await asyncio.shield(reading)
    return await run_in_threadpool(submit, blocking=True)


async def disconnection(receive: Receive) -> None:
    """Wait until the client has closed its connection."""
    while (await receive())["type"] != "http.disconnect":
        pass
