"""Sending a verified file, with ETags and ranges, directly from the kernel's page cache."""

import asyncio
import base64
import ctypes
import mmap
import os
import re
from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np
from fastapi import HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from trtcache.errors import UnavailableError
from trtcache.support.checksums import FileDigest
from trtcache_service.api.bodies import disconnection
from trtcache_service.engines.answers import MAX_BODY_BYTES
from trtcache_service.engines.files import OpenFile

BYTES = "application/octet-stream"

_UNCACHED = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}  # Logs contain users' text.
_SLICE_BYTES = 2 << 20
_LAST_BYTES = 1 << 16
_RANGE = re.compile(r"bytes=\s*([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)
_mappings: WeakValueDictionary[tuple[int, int, int], mmap.mmap] = WeakValueDictionary()
_libc = ctypes.PyDLL(None)  # PyDLL keeps the GIL, which would take longer to get back than `mincore` takes.


def download(
    request: Request,
    opened: OpenFile,
    media_type: str,
    cache_control: str = "no-cache",
    on_sent: Callable[[int], object] = lambda _: None,
) -> Response:
    """Respond with the open file that was verified, even if it has since been removed or replaced. This blocks."""
    try:
        response = _respond(request, opened, media_type, cache_control, on_sent)
    except BaseException:
        opened.file.close()
        raise
    if not isinstance(response, _Stream):
        opened.file.close()
    return response


def _respond(
    request: Request, opened: OpenFile, media_type: str, cache_control: str, on_sent: Callable[[int], object]
) -> Response:
    if opened.sha256 is None:
        return Response(opened.file.read(), 200, _UNCACHED, media_type)
    digest = FileDigest(size=opened.status.st_size, sha256=opened.sha256)
    status, span, headers = _negotiate(request, opened.name, digest, media_type, cache_control)
    if status == 304:
        return Response(status_code=304, headers=headers)
    if request.method == "HEAD":
        return Response(None, status, headers, media_type)
    if len(span) <= MAX_BODY_BYTES:
        on_sent(len(span))
        return Response(_read_unchanged(opened, span), status, headers, media_type)
    return _Stream(opened, span, on_sent, status, headers, media_type)


def answer_without_bytes(
    request: Request, name: str, digest: FileDigest, cache_control: str, sign: Callable[[], str | None]
) -> Response | None:
    """Answer with only headers or a redirect to the bucket, so that no file is fetched. None if bytes must be sent."""
    status, _, headers = _negotiate(request, name, digest, BYTES, cache_control)
    if status == 304:
        return Response(status_code=304, headers=headers)
    if request.method == "HEAD":  # A URL is signed for GET only.
        return Response(None, status, headers, BYTES)
    if (url := sign()) is None:
        return None
    proof = {name: headers[name] for name in ("ETag", "Repr-Digest")}  # The bucket does not send the SHA-256.
    return Response(status_code=307, headers=_UNCACHED | proof | {"Location": url})


def _negotiate(
    request: Request, name: str, digest: FileDigest, media_type: str, cache_control: str
) -> tuple[int, range, dict[str, str]]:
    disposition = "attachment" if media_type == BYTES else "inline"
    is_shared = "authorization" not in request.headers
    headers = _UNCACHED | {
        "ETag": f'"{digest.sha256}"',
        "Repr-Digest": f"sha-256=:{base64.b64encode(bytes.fromhex(digest.sha256)).decode()}:",
        "Cache-Control": cache_control if is_shared else f"private, {cache_control}",
        "Accept-Ranges": "bytes",
        "Content-Disposition": f'{disposition}; filename="{name}"',
    }
    known_tags = {tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")}
    if known_tags & {headers["ETag"], "*"}:
        return 304, range(0), headers

    size = digest.size
    status, span = 200, range(size)
    if request.headers.get("if-range", headers["ETag"]) == headers["ETag"] and (asked := _asked_range(request, size)):
        status, span = 206, asked
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
    headers["Content-Length"] = str(len(span))
    return status, span, headers


def _asked_range(request: Request, size: int) -> range | None:
    """The requested range. For several ranges or a malformed one, the whole file is sent, as RFC 9110 allows."""
    match = _RANGE.fullmatch(request.headers.get("range", "").strip())
    if match is None or not any(match.groups()) or (all(match.groups()) and int(match[1]) > int(match[2])):
        return None
    first, last = match.groups()
    span = range(int(first), min(int(last or size) + 1, size)) if first else range(max(size - int(last), 0), size)
    if not span:
        raise HTTPException(416, f"The range lies outside the {size} bytes", {"Content-Range": f"bytes */{size}"})
    return span


def _read_unchanged(opened: OpenFile, span: range) -> bytes:
    data = os.pread(opened.file.fileno(), len(span), span.start)
    now = os.fstat(opened.file.fileno())
    # The ctime is not compared, because eviction changes it too.
    if len(data) != len(span) or (now.st_size, now.st_mtime_ns) != (opened.status.st_size, opened.status.st_mtime_ns):
        raise UnavailableError(f"{opened.name} was changed on the disk while it was being sent. Ask for it again.")
    return data


class _Stream(Response):
    """Sends slices of a memory map without copying. Only the kernel reads them, so truncation cannot cause SIGBUS."""

    def __init__(
        self,
        opened: OpenFile,
        span: range,
        on_sent: Callable[[int], object],
        status: int,
        headers: dict[str, str],
        media_type: str,
    ) -> None:
        super().__init__(None, status, headers, media_type)
        self._opened, self._span, self._on_sent = opened, span, on_sent
        self._view = memoryview(_mapping(opened))
        self._address = np.frombuffer(self._view, np.uint8).ctypes.data

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gone = asyncio.ensure_future(disconnection(receive))
        position, last = self._span.start, self._span.stop - _LAST_BYTES
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while position < last and not gone.done():
                span = range(position, min(position + _SLICE_BYTES, last))
                body = self._view[span.start : span.stop] if self._is_resident(span) else await self._read(span)
                await send({"type": "http.response.body", "body": body, "more_body": True})
                position = span.stop
                await asyncio.sleep(0)  # With a fast client, `send` never lets other requests run.
            if not gone.done():
                # The last bytes are sent only after all others, and only if the file is still unchanged.
                await send({"type": "http.response.body", "body": b"", "more_body": True})
                await send({"type": "http.response.body", "body": await self._read(range(last, self._span.stop))})
                position = self._span.stop
        finally:
            gone.cancel()
            self._opened.file.close()
            self._on_sent(position - self._span.start)

    async def _read(self, span: range) -> bytes:
        return await run_in_threadpool(_read_unchanged, self._opened, span)

    def _is_resident(self, span: range) -> bool:
        """Whether a slice is in the page cache. Sending one that is not would make the event loop wait for the disk."""
        start = span.start - span.start % mmap.PAGESIZE
        pages = ctypes.create_string_buffer(-((start - span.stop) // mmap.PAGESIZE))
        failed = _libc.mincore(ctypes.c_void_p(self._address + start), ctypes.c_size_t(span.stop - start), pages)
        return not failed and b"\0" not in pages.raw


def _mapping(opened: OpenFile) -> mmap.mmap:
    """Map a file into memory. Simultaneous downloads share the map, since mapping costs almost as much as sending."""
    status = opened.status
    identity = status.st_dev, status.st_ino, status.st_size
    if (mapping := _mappings.get(identity)) is None:
        mapping = _mappings[identity] = mmap.mmap(opened.file.fileno(), status.st_size, access=mmap.ACCESS_READ)
    return mapping
