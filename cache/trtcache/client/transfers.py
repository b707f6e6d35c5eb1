"""Uploads and downloads, with retries and checksums."""

import base64
import hashlib
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import httpx

from trtcache.client.files import CHUNK_BYTES, OnProgress, Transfer
from trtcache.client.transport import RetryPolicy, TransientError, Transport, is_signed_redirect, with_retries
from trtcache.errors import DigestMismatchError, listed
from trtcache.record import EngineFile

_BUCKET_TIMEOUT_SECONDS = 10


def upload(transport: Transport, policy: RetryPolicy, digest: str, path: Path, progress: OnProgress) -> None:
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
            transport.stream("PUT", f"/blobs/{digest}", policy, headers=headers, content=chunks(file, size)) as it,
        ):
            it.read()

    try:
        with_retries(attempt, policy)
    except DigestMismatchError:
        raise changed from None


def download_from_start(
    transport: Transport, policy: RetryPolicy, path: str, query: dict[str, Any], file: BinaryIO, progress: OnProgress
) -> None:
    """Download a file whose digest is not known in advance, so that a retry cannot resume and starts over.

    The bytes are checked against the response's Repr-Digest header, if it has one.
    """

    def attempt() -> None:
        file.seek(0)
        file.truncate()
        digest = hashlib.sha256()
        with transport.stream("GET", path, policy, params=query) as response:
            total = int(response.headers.get("content-length", 0))
            for chunk in response.iter_bytes():
                file.write(chunk)
                digest.update(chunk)
                progress(Transfer("download", path.rpartition("/")[2], file.tell(), max(total, file.tell())))
        actual = f"sha-256=:{base64.b64encode(digest.digest()).decode()}:"
        if response.headers.get("repr-digest", actual) != actual:
            raise DigestMismatchError(f"{path} was changed on its way from {transport.url}. Check any proxy there.")

    with_retries(attempt, policy)


def check_export(file: BinaryIO, *engines: EngineFile) -> None:
    """Check that the last files in an export's tar are the expected engines. Equal parts share one file."""
    file.seek(0)
    wanted = list(dict.fromkeys(engine.sha256 for engine in engines))
    with suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:") as tar:
        members: list[Any] = [tar.extractfile(it) for it in tar.getmembers()[-len(wanted) :]]
        if [it and hashlib.file_digest(it, "sha256").hexdigest() for it in members] == wanted:
            return
    raise DigestMismatchError(f"The export does not hold the engine with SHA-256 {listed(wanted)}. Ask for it again.")


class Download:
    """A resumable download of an engine into a file, which may already hold the first bytes."""

    def __init__(self, transport: Transport, key: str, engine: EngineFile, file: BinaryIO, progress: OnProgress):
        self._transport = transport
        self._key = key
        self._engine = engine
        self._file = file
        self._progress = progress
        self._digest = hashlib.sha256()
        self._may_use_bucket = True

    def run(self, policy: RetryPolicy) -> None:
        self._file.seek(0)
        while chunk := self._file.read(CHUNK_BYTES):
            self._digest.update(chunk)
        for _ in range(2):  # The second pass drops the bytes of an earlier process, which may be wrong.
            with_retries(lambda: self._attempt(policy), policy, self._file.tell)
            if self._digest.hexdigest() == self._engine.sha256:
                return
            self._start_over()
            self._may_use_bucket = False  # Unlike the bucket, the server verifies what it sends.
        raise DigestMismatchError(
            f"Twice the bytes of the engine {self._key} from {self._transport.url} did not have its SHA-256, "
            f"{self._engine.sha256}. Nothing was written. Check any proxy on the way."
        )

    def _attempt(self, policy: RetryPolicy) -> None:
        engine, file = self._engine, self._file
        if (start := file.tell()) >= engine.size:
            return
        headers = {"Range": f"bytes={start}-", "If-Range": f'"{engine.sha256}"'} if start else {}
        path, query = f"/engines/{self._key}/blob", {"sha256": engine.sha256}
        if not self._may_use_bucket:
            query["redirect"] = "false"
        with self._transport.stream("GET", path, policy, params=query, headers=headers) as response:
            if is_signed_redirect(response):
                response.read()
                self._append_from_bucket(response.headers["location"], policy)
            else:
                self._append(response)
        if file.tell() < engine.size:  # A response with no Content-Length can end early without an error.
            raise TransientError(self._transport.down(f"The download from {self._transport.url} broke off."))

    def _append_from_bucket(self, url: str, policy: RetryPolicy) -> None:
        """The bucket must not see the token. If-Range is left out too, as the URL already names the exact bytes."""
        start, timeout = self._file.tell(), min(policy.read_timeout, _BUCKET_TIMEOUT_SECONDS)
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        with (
            suppress(httpx.HTTPError, httpx.InvalidURL),
            httpx.stream("GET", url, headers=headers, timeout=timeout) as it,
        ):
            self._append(it.raise_for_status())
        if self._file.tell() <= start and self._may_use_bucket:  # This machine may be unable to reach the bucket.
            self._may_use_bucket = False
            self._attempt(policy)

    def _append(self, response: httpx.Response) -> None:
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
