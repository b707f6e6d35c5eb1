"""Requests to S3. Objects have the names of the cache directory's files, below `<prefix>/v1/`."""

import base64
import hashlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from botocore.loaders import Loader
from botocore.session import get_session
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

from trtcache.errors import InvalidOptionsError, UnavailableError
from trtcache.store.bucket.breaker import Breaker
from trtcache.store.bucket.throttling import (
    BucketThrottledError,
    is_throttling,
    may_be_throttling,
    next_pause,
    status_of,
)
from trtcache.store.disk.layout import FORMAT
from trtcache.store.outage import BucketDownError
from trtcache.support.retry import Backoff

IDENTITY = "bucket.json"
SIGNED_SECONDS = 600

_URL = re.compile(r"s3://([A-Za-z0-9][A-Za-z0-9._-]{1,254})((?:/[A-Za-z0-9_=-][A-Za-z0-9._=-]*)*)/*", re.IGNORECASE)
_TIMEOUT_SECONDS = 2.5  # This is the timeout of one try. Each call gets two tries.
_TRANSFER_TIMEOUT_SECONDS = 15  # The server takes a while to join the parts of a large object.
_THROTTLED_SECONDS = 8  # A throttled call is retried for this long.
_TRANSFER_THROTTLED_SECONDS = 30  # This is longer, since giving up a part loses all parts that were sent.
_LATE_DELETE_SECONDS = 3
_REGION = re.compile(r"[a-z0-9]+(?:-[a-z0-9]+)*")
_CONNECTIONS = 64
_PAGE_ITEMS = 1000
_CONFLICT_BACKOFF, _CONFLICT_SECONDS = Backoff(0.05, 1), 1.5
_API_MODELS = Loader()  # Sharing the loader makes botocore parse its API models only once.

_write_deadline: ContextVar[float] = ContextVar("write_deadline", default=float("inf"))
_is_probing: ContextVar[bool] = ContextVar("is_probing", default=False)


@dataclass(frozen=True)
class ObjectInfo:
    name: str
    size: int
    modified: float  # The unit is seconds since 1970, by the bucket's clock.
    etag: str


@dataclass(frozen=True)
class Fetched:
    data: bytes
    modified: float
    etag: str


@dataclass
class Refusal:
    status: int | None = None


def sharded(folder: str, key: str) -> str:
    return f"{folder}/{key[:2]}/{key}"


class Objects:
    """Every method raises BucketDownError unless the bucket has given a clear answer."""

    def __init__(self, url: str) -> None:
        if (match := _URL.fullmatch(url.strip())) is None:
            raise InvalidOptionsError(
                f"--bucket or TRTCACHE_BUCKET is {url!r:.200}. Write s3://NAME or s3://NAME/PREFIX, in letters, digits "
                "and . _ = -; a server other than Amazon's goes in AWS_ENDPOINT_URL."
            )
        self.url = f"s3://{match[1]}{match[2]}"
        self._name, self._prefix = match[1], f"{match[2]}/".lstrip("/")
        self._root = f"{self._prefix}v{FORMAT}/"
        self.breaker = Breaker(self._answers)
        self._clock_offset = time.time() - time.monotonic()
        try:
            (core := get_session()).register_component("data_loader", _API_MODELS)
            self._session = session = boto3.Session(botocore_session=core)
            self._client = _client(session, _TIMEOUT_SECONDS)
            self.transfer_client = _client(session, _TRANSFER_TIMEOUT_SECONDS)
        except (BotoCoreError, ValueError) as error:
            raise InvalidOptionsError(f"The AWS_* settings for {self.url} cannot be used: {error}") from None
        self._named_region: str | None = None
        self._accepted_region: str | None = None
        self._signers: dict[str, Any] = {}
        self._signers_mutex = threading.Lock()  # A session is not safe to share between threads.
        self._client.meta.events.register("after-call.s3", self._read_clock)
        self._client.meta.events.register("after-call.s3", self._read_region)
        for client, limit in ((self._client, _THROTTLED_SECONDS), (self.transfer_client, _TRANSFER_THROTTLED_SECONDS)):
            client.meta.events.register_first("needs-retry.s3", partial(self._back_off, limit))

    def close(self) -> None:
        self.breaker.close()
        for client in (self._client, self.transfer_client, *self._signers.values()):
            client.close()

    def now(self) -> float:
        """The time by the bucket's clock, which all nodes share although their own clocks may differ."""
        return time.monotonic() + self._clock_offset

    def address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._name, "Key": self._root + name}

    def get(self, name: str) -> bytes | None:
        return found.data if (found := self.read(name)) else None

    def read(self, name: str) -> Fetched | None:
        with self.translating_errors(unless=(404,)):
            answer = self._client.get_object(**self.address(name))
            return Fetched(answer["Body"].read(), answer["LastModified"].timestamp(), answer["ETag"])
        return None

    def head(self, name: str) -> ObjectInfo | None:
        with self.translating_errors(unless=(404,)):
            answer = self._client.head_object(**self.address(name))
            return ObjectInfo(name, answer["ContentLength"], answer["LastModified"].timestamp(), answer["ETag"])
        return None

    def put(self, name: str, data: bytes) -> None:
        with self._writing():
            self._client.put_object(**self.address(name), **_body(data))

    def put_if(self, name: str, data: bytes, etag: str | None) -> bool:
        """Write only if the object has this ETag or, with None, does not exist. False if another write came first."""
        # S3 can refuse a write because of another write that has not ended, or has failed.
        for _ in _CONFLICT_BACKOFF.attempts(_CONFLICT_SECONDS):
            if self.try_put(name, data, etag):
                return True
            # The first of two tries may have succeeded without its answer arriving, so the object is read back.
            if (found := self.read(name)) and found.data == data:
                return True
            if (found and found.etag) != etag:
                return False
        raise BucketDownError(
            f"The bucket {self.url} keeps refusing a conditional put whose condition holds. Retry; if that goes on, "
            "check that its server and any proxy before it take If-Match with the ETags that they give."
        )

    def try_put(self, name: str, data: bytes, etag: str | None) -> bool:
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        with self._writing(unless=(404, 409, 412)):  # S3 answers 409 to one of two simultaneous writes.
            self._client.put_object(**self.address(name), **_body(data), **condition)
            return True
        return False

    def delete(self, name: str) -> None:
        with self._writing(unless=(404,)):
            self._client.delete_object(**self.address(name))

    def delete_if(self, name: str, etag: str) -> None:
        """Delete only the version with this ETag, if the server supports that. The write deadline does not apply."""
        with self.translating_errors(unless=(400, 404, 412, 501)) as refusal:
            self._client.delete_object(**self.address(name), IfMatch=etag)
        if refusal.status in (400, 501):
            # A plain delete would remove any version, so it is retried only briefly.
            with self.writing_until(self.now() + _LATE_DELETE_SECONDS), self.translating_errors(unless=(404,)):
                self._client.delete_object(**self.address(name))

    @contextmanager
    def writing_until(self, deadline: float) -> Iterator[None]:
        """Within the block, this thread starts no put or delete after `deadline`, by the bucket's clock."""
        before = _write_deadline.set(min(deadline, _write_deadline.get()))
        try:
            yield
        finally:
            _write_deadline.reset(before)

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        for it in self._pages("list_objects_v2", "Contents", Prefix=self._root + prefix):
            if not it["Key"].endswith("/"):  # Web consoles create such names for folders.
                yield ObjectInfo(
                    it["Key"].removeprefix(self._root), it["Size"], it["LastModified"].timestamp(), it["ETag"]
                )

    def newest_format(self) -> int:
        folders = self._pages("list_objects_v2", "CommonPrefixes", Prefix=self._prefix, Delimiter="/")
        found = (re.fullmatch(r"v([0-9]{1,9})/", it["Prefix"].removeprefix(self._prefix)) for it in folders)
        return max((int(match[1]) for match in found if match), default=0)

    def unfinished_uploads(self) -> Iterator[tuple[ObjectInfo, Callable[[], None]]]:
        """Yield each open multipart upload, with the time of its last part, and a function that aborts it."""
        for upload in self._pages("list_multipart_uploads", "Uploads", Prefix=self._root):
            which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}

            def abort(which: dict[str, str] = which) -> None:
                with self.translating_errors(unless=(404,)):
                    self._client.abort_multipart_upload(Bucket=self._name, **which)

            parts = [*self._pages("list_parts", "Parts", **which)]
            # SeaweedFS does not say when an upload began.
            if times := [*filter(None, [upload.get("Initiated"), *(part["LastModified"] for part in parts)])]:
                name, size = upload["Key"].removeprefix(self._root), sum(part["Size"] for part in parts)
                yield ObjectInfo(name, size, max(times).timestamp(), ""), abort

    def signed_url(self, name: str, saved_as: str) -> str | None:
        """A presigned download URL. It is None until some answer has shown the bucket's region."""
        if (region := self._named_region or self._accepted_region) is None:
            return None
        headers = {
            "ResponseContentDisposition": f'attachment; filename="{saved_as}"',
            "ResponseContentType": "application/octet-stream",
        }
        with self.translating_errors():
            signer = self._signer(region)
            return str(signer.generate_presigned_url("get_object", self.address(name) | headers, SIGNED_SECONDS))

    @contextmanager
    def translating_errors(self, unless: tuple[int, ...] = ()) -> Iterator[Refusal]:
        """Turn boto3's errors into trtcache's. A status in `unless` just ends the block, and is put in the Refusal."""
        self.breaker.check()
        refusal = Refusal()
        try:
            yield refusal
        except ClientError as error:
            status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
            if code == "NoSuchBucket":
                raise BucketDownError(f"There is no bucket {self._name}. Make it, or fix TRTCACHE_BUCKET.") from None
            if self._is_throttled(error):
                raise BucketThrottledError(
                    f"The bucket {self.url} is throttling requests: it keeps answering {error.operation_name} with "
                    f"{code}. Retry in a moment. If that goes on, lower the load on it, or raise its rate limit."
                ) from None
            if _is_from_elsewhere(error):
                fault = f"No S3 server answers for {self.url} (404). Retry later, or check AWS_ENDPOINT_URL."
                raise self.breaker.trip(fault) from None
            if status in unless:
                refusal.status = status
            elif status >= 500:
                raise self.breaker.trip(f"The bucket {self.url} fails with {code}. Retry later.") from None
            else:
                raise BucketDownError(
                    f"The bucket {self.url} refuses {error.operation_name} with {code}. Check the AWS_* settings, and "
                    "that their keys may list, read, write and delete there."
                ) from None
        except NoCredentialsError:
            raise BucketDownError(
                f"There are no keys for the bucket {self.url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        except ParamValidationError as error:
            raise UnavailableError(f"The bucket {self.url} cannot be asked: {error}. Upgrade boto3.") from None
        except S3DownloadFailedError:
            raise BucketDownError(f"An object in {self.url} was replaced while it was read. Retry.") from None
        except (BotoCoreError, RetriesExceededError) as error:  # The error's text has the server's private address.
            fault = f"The bucket {self.url} does not answer ({type(error).__name__}). Retry later."
            raise self.breaker.trip(fault) from None

    def _writing(self, unless: tuple[int, ...] = ()) -> AbstractContextManager[Refusal]:
        if self.now() > _write_deadline.get():
            raise BucketDownError(f"A change in {self.url} took too long, and was broken off. Retry.")
        return self.translating_errors(unless)

    def _pages(self, operation: str, member: str, **arguments: str) -> Iterator[Any]:
        paginator = self._client.get_paginator(operation)
        pages = iter(paginator.paginate(Bucket=self._name, PaginationConfig={"PageSize": _PAGE_ITEMS}, **arguments))
        while True:
            page = None
            with self.translating_errors(unless=(404,)):  # A multipart upload may have just ended.
                page = next(pages, None)
            if page is None:
                return
            yield from page.get(member, ())

    def _back_off(
        self, limit: float, response: Any, attempts: int, request_dict: dict[str, Any], **_: object
    ) -> float | bool | None:
        """botocore's hook for retries: seconds to wait, False to give up, or None to leave it to botocore."""
        if response is None or not may_be_throttling(answer := response[1]):
            return None
        if _is_probing.get():
            return False
        # A conditional delete only releases a lease, which is harmless however late it comes.
        method, is_conditional = request_dict["method"], "If-Match" in request_dict["headers"]
        has_deadline = method == "PUT" or (method == "DELETE" and not is_conditional)
        pause = next_pause(answer, attempts, request_dict["context"], limit)
        if pause is None or (has_deadline and self.now() + pause > _write_deadline.get()):
            return False
        return pause

    def _is_throttled(self, error: ClientError) -> bool:
        if error.operation_name == "HeadObject" and status_of(error.response) == 503:
            return self._answers()  # The answer to a GET has a body, which tells throttling from an outage.
        return is_throttling(error.response)

    def _answers(self) -> bool:
        """Whether the server is up. A server that throttles counts as up."""
        before = _is_probing.set(True)
        try:
            self._client.get_object(**self.address(IDENTITY))["Body"].close()
        except ClientError as error:
            return is_throttling(error.response) or (status_of(error.response) < 500 and not _is_from_elsewhere(error))
        except BotoCoreError:
            return False
        finally:
            _is_probing.reset(before)
        return True

    def _read_region(self, http_response: Any, context: dict[str, Any], **_: object) -> None:
        """botocore follows the server to the bucket's region for calls, but signs URLs for the configured one."""
        if _REGION.fullmatch(named := http_response.headers.get("x-amz-bucket-region", "")):
            self._named_region = named
        elif http_response.status_code < 300:  # Some servers give the region only in the body of a refusal.
            self._accepted_region = context.get("signing", {}).get("region") or self._client.meta.region_name

    def _signer(self, region: str) -> Any:
        with self._signers_mutex:
            if region not in self._signers:
                self._signers[region] = signer = _client(self._session, _TIMEOUT_SECONDS, region)
                signer.meta.events.register("before-parameter-build.s3", _use_regional_host)
            return self._signers[region]

    def _read_clock(self, http_response: Any, **_: object) -> None:
        with suppress(KeyError, ValueError):
            self._clock_offset = parsedate_to_datetime(http_response.headers["date"]).timestamp() - time.monotonic()


def _is_from_elsewhere(error: ClientError) -> bool:
    """Whether a 404 comes from a proxy with no server behind it, and so does not mean that an object is missing."""
    is_missing = error.response["ResponseMetadata"]["HTTPStatusCode"] == 404 and error.operation_name != "HeadObject"
    return is_missing and not str(error.response["Error"].get("Code")).startswith("NoSuch")


def _use_regional_host(context: dict[str, Any], **_: object) -> None:
    """botocore would put Amazon's global host into a signed URL, and that host does not serve every region."""
    context["use_global_endpoint"] = False


def _body(data: bytes) -> dict[str, object]:
    """The arguments for a put. SeaweedFS checks Content-MD5, but not the CRC that boto3 adds."""
    return {"Body": data, "ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}


def _client(session: Any, timeout: float, region: str | None = None) -> Any:
    config = Config(
        connect_timeout=_TIMEOUT_SECONDS,
        read_timeout=timeout,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=_CONNECTIONS,
        signature_version="s3v4",
    )
    return session.client("s3", region_name=region, config=config)
