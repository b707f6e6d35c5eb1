"""Uploads and downloads that outlast a bad connection."""

import base64
import hashlib
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import httpx

from trtcache.client.files import CHUNK_BYTES, OnProgress, Transfer
from trtcache.client.transport import PassingError, RetryPolicy, Transport, is_signed_redirect, retrying
from trtcache.errors import DigestMismatchError
from trtcache.record import EngineFile

_BUCKET_SILENCE_SECONDS = 10


def upload(transport: Transport, patience: RetryPolicy, digest: str, path: Path, progress: OnProgress) -> None:
    changed = DigestMismatchError(f"{str(path)!r} changed while it was read, or on its way. Try again.")

    def chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
        while file.tell() < size:
            if not (chunk := file.read(min(CHUNK_BYTES, size - file.tell()))):
                raise changed
            yield chunk
            progress(Transfer("upload", path.name, file.tell(), size))

    def attempt() -> None:
        size = path.stat().st_size
        headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
        with (
            path.open("rb") as file,
            transport.stream("PUT", f"/blobs/{digest}", patience, headers=headers, content=chunks(file, size)) as it,
        ):
            it.read()

    try:
        retrying(attempt, patience)
    except DigestMismatchError:
        raise changed from None


def download_whole(
    transport: Transport, patience: RetryPolicy, path: str, query: dict[str, Any], file: BinaryIO, progress: OnProgress
) -> None:
    """For what has no known digest to resume by. It is checked against the one that comes with it, if one does."""

    def attempt() -> None:
        file.seek(0)
        file.truncate()
        digest = hashlib.sha256()
        with transport.stream("GET", path, patience, params=query) as response:
            total = int(response.headers.get("content-length", 0))
            for chunk in response.iter_bytes():
                file.write(chunk)
                digest.update(chunk)
                progress(Transfer("download", path.rpartition("/")[2], file.tell(), max(total, file.tell())))
        actual = f"sha-256=:{base64.b64encode(digest.digest()).decode()}:"
        if response.headers.get("repr-digest", actual) != actual:
            raise DigestMismatchError(f"{path} was changed on its way from {transport.url}. Check any proxy there.")

    retrying(attempt, patience)


def check_export(file: BinaryIO, engine: EngineFile) -> None:
    """The engine is an export's last member."""
    file.seek(0)
    with suppress(tarfile.TarError, IndexError), tarfile.open(fileobj=file, mode="r:") as tar:
        member: Any = tar.extractfile(tar.getmembers()[-1])
        if member and hashlib.file_digest(member, "sha256").hexdigest() == engine.sha256:
            return
    raise DigestMismatchError(f"The export does not hold the engine with SHA-256 {engine.sha256}. Ask for it again.")


class Download:
    """Completes a file that holds the start of an engine, or nothing."""

    def __init__(self, transport: Transport, key: str, engine: EngineFile, file: BinaryIO, progress: OnProgress):
        self._transport = transport
        self._key = key
        self._engine = engine
        self._file = file
        self._progress = progress
        self._digest = hashlib.sha256()
        self._may_use_bucket = True

    def run(self, patience: RetryPolicy) -> None:
        self._file.seek(0)
        while chunk := self._file.read(CHUNK_BYTES):
            self._digest.update(chunk)
        for _ in range(2):  # what an earlier process left may be what is wrong
            retrying(lambda: self._attempt(patience), patience, self._file.tell)
            if self._digest.hexdigest() == self._engine.sha256:
                return
            self._start_over()
            self._may_use_bucket = False  # the service checks what it sends, and sets damage aside
        raise DigestMismatchError(
            f"Twice the bytes of the engine {self._key} from {self._transport.url} did not have its SHA-256, "
            f"{self._engine.sha256}. Nothing was written. Check any proxy on the way."
        )

    def _attempt(self, patience: RetryPolicy) -> None:
        engine, file = self._engine, self._file
        if (start := file.tell()) >= engine.size:
            return
        headers = {"Range": f"bytes={start}-", "If-Range": f'"{engine.sha256}"'} if start else {}
        path, query = f"/engines/{self._key}/blob", {"sha256": engine.sha256}
        if not self._may_use_bucket:
            query["redirect"] = "false"
        with self._transport.stream("GET", path, patience, params=query, headers=headers) as response:
            if is_signed_redirect(response):
                response.read()
                self._take_from_bucket(response.headers["location"], patience)
            else:
                self._take(response)
        if file.tell() < engine.size:  # a proxy that gives no length can end early with no error
            raise PassingError(self._transport.down(f"The download from {self._transport.url} broke off."))

    def _take_from_bucket(self, url: str, patience: RetryPolicy) -> None:
        """With neither the token nor If-Range: the bucket has ETags of its own, and the URL holds the digest."""
        start, timeout = self._file.tell(), min(patience.silence, _BUCKET_SILENCE_SECONDS)
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        with (
            suppress(httpx.HTTPError, httpx.InvalidURL),
            httpx.stream("GET", url, headers=headers, timeout=timeout) as it,
        ):
            self._take(it.raise_for_status())
        if self._file.tell() <= start and self._may_use_bucket:  # this machine may have no way there
            self._may_use_bucket = False
            self._attempt(patience)

    def _take(self, response: httpx.Response) -> None:
        if response.status_code != 206:
            self._start_over()
        for chunk in response.iter_bytes():
            self._file.write(chunk)
            self._digest.update(chunk)
            if self._file.tell() > self._engine.size:
                return
            self._progress(Transfer("download", self._key[:12], self._file.tell(), self._engine.size))

    def _start_over(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._digest = hashlib.sha256()
