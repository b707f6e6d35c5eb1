"""HTTP requests to one server. Error responses become exceptions, and transient failures are retried."""

import logging
import math
import re
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from trtcache import errors
from trtcache.errors import InvalidOptionsError, TrtcacheError, UnavailableError
from trtcache.record import Failure
from trtcache.support.retry import Backoff

_Result = TypeVar("_Result")
_Model = TypeVar("_Model", bound=BaseModel)

_BACKOFF = Backoff(first=0.2, longest=10)
_CONNECT_SECONDS = 10
_DOWN_STATUSES = (502, 503, 504)
_BUSY_STATUSES = (408, 429)
_PROXY_REFUSALS = {401: errors.UnauthorizedError, 403: errors.ForbiddenError, 413: errors.TooLargeError}

_log = logging.getLogger("trtcache.client")


class ServiceDownError(UnavailableError):
    """The server is unreachable or cannot serve.

    This is the only error after which the client falls back to a local copy.
    """


class TransientError(Exception):
    """A failure that a retry may cure. The caller gets `error` once the time for retries is up."""

    def __init__(self, error: TrtcacheError, *, retry_after: float = 0, may_have_acted: bool = False) -> None:
        self.error = error
        self.retry_after = retry_after
        self.may_have_acted = may_have_acted


@dataclass(frozen=True)
class RetryPolicy:
    """Time limits of a request, in seconds."""

    while_down: float  # How long to retry while the server is down.
    while_busy: float  # How long to retry while the server says that it is busy.
    read_timeout: float  # How long the server may send nothing during one attempt.


def is_signed_redirect(response: httpx.Response) -> bool:
    """Whether the server redirects an engine's download to a signed URL of its bucket."""
    return response.status_code == 307 and {"location", "repr-digest"} <= response.headers.keys()


class Transport:
    def __init__(self, server: str, token: str | None) -> None:
        url = _parse_url(server)
        self.url = str(url.copy_with(userinfo=b"")).rstrip("/")  # Messages show this URL, so it has no password.
        headers = {"Accept-Encoding": "identity"}  # Compression would change the offsets of a Range.
        if token := (token or "").strip().removeprefix("\ufeff"):
            if not re.fullmatch(r"[!-~]+", token):
                raise InvalidOptionsError("The token has spaces or other stray characters. Check TRTCACHE_TOKEN.")
            headers["Authorization"] = f"Bearer {token}"
        # Certificates are slow to load. An http:// server needs none, because this client follows no redirects.
        self._http = httpx.Client(base_url=url, headers=headers, verify=url.scheme == "https")

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def stream(self, method: str, path: str, policy: RetryPolicy, **arguments: Any) -> Iterator[httpx.Response]:
        """Send a request once, and yield its response with the body still unread."""
        timeout = httpx.Timeout(
            None if math.isinf(policy.read_timeout) else policy.read_timeout,
            connect=min(_CONNECT_SECONDS, policy.read_timeout),
        )
        query = {name: value for name, value in arguments.pop("params", {}).items() if value is not None}
        try:
            with self._http.stream(method, path, params=query, timeout=timeout, **arguments) as response:
                if not response.is_success and response.status_code != 304 and not is_signed_redirect(response):
                    response.read()
                    raise self._error_for(response)
                yield response
        except (UnicodeEncodeError, httpx.InvalidURL):
            raise InvalidOptionsError("An argument is not Unicode, or is far too long. Give plain text.") from None
        except httpx.RequestError as error:
            reason = str(error).rstrip(".") or type(error).__name__
            if _is_about_certificate(error):
                raise UnavailableError(
                    f"The certificate of {self.url} is not trusted: {reason}. Name its authority in SSL_CERT_FILE."
                ) from error
            down = self.down(f"The service at {self.url} does not answer: {reason}. Check that it runs there.")
            was_sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise TransientError(down, may_have_acted=was_sent) from error

    def call(
        self, method: str, path: str, policy: RetryPolicy, *, repeatable: bool = True, **arguments: Any
    ) -> httpx.Response:
        """Send a request with retries, and read its response.

        A request that is not `repeatable` is retried only if the server certainly did not act on it.
        """

        def attempt() -> httpx.Response:
            try:
                with self.stream(method, path, policy, **arguments) as response:
                    response.read()
                    return response
            except TransientError as failure:
                if failure.may_have_acted and not repeatable:
                    raise self.down(
                        f"The answer of {self.url} to {method} {path} was lost. The change may have been made; look "
                        "before you repeat it."
                    ) from failure.__cause__
                raise

        return with_retries(attempt, policy)

    def parse(self, kind: type[_Model], response: httpx.Response) -> _Model:
        try:
            return kind.model_validate_json(response.content)
        except ValidationError as error:
            raise self.unexpected_response(response) from error

    def down(self, detail: str) -> ServiceDownError:
        return ServiceDownError(detail, server=self.url)

    def unexpected_response(self, response: httpx.Response) -> TrtcacheError:
        moved = f" It points to {response.headers['location']!r:.200}." if response.has_redirect_location else ""
        return _PROXY_REFUSALS.get(response.status_code, UnavailableError)(
            f"{self.url} answered {response.request.method} {response.request.url.path!r:.200} with status "
            f"{response.status_code}, and not as trtcache does.{moved} Check the address, and any proxy on the way."
        )

    def _error_for(self, response: httpx.Response) -> Exception:
        status, is_from_trtcache = response.status_code, True
        try:
            problem = Failure.model_validate_json(response.content)
            extra = problem.model_dump(exclude={"code", "detail", "retryable", "type", "title", "status"})
            error = errors.error_class(problem.code)(problem.detail, **extra)
        except ValidationError:
            error, is_from_trtcache = self.unexpected_response(response), False
        if status in _DOWN_STATUSES:
            detail = (
                error.detail
                if is_from_trtcache
                else f"The service at {self.url} is down: a proxy gives status {status}."
            )
            error = self.down(detail)
        elif status not in _BUSY_STATUSES:
            return error
        return TransientError(error, retry_after=_retry_after(response), may_have_acted=not is_from_trtcache)


def with_retries(
    attempt: Callable[[], _Result], policy: RetryPolicy, position: Callable[[], int] = lambda: 0
) -> _Result:
    """Call `attempt` until it raises no TransientError, or until the policy's time since the first failure is up.

    `position` tells how many bytes a download has. Whenever that number grows, the time and the pauses start over.
    """
    furthest, since, failures = -1, 0.0, 0
    while True:
        try:
            return attempt()
        except TransientError as failure:
            if (reached := position()) > furthest:
                furthest, since, failures = reached, time.monotonic(), 0
            failures += 1
            allowed = policy.while_down if isinstance(failure.error, ServiceDownError) else policy.while_busy
            left = since + allowed - time.monotonic()
            if left <= failure.retry_after:
                raise failure.error from failure.__cause__
            seconds = min(failure.retry_after + _BACKOFF.pause(failures), left)
            _log.info("%s Trying again in %.1f s.", failure.error.detail, seconds)
        time.sleep(seconds)


def _retry_after(response: httpx.Response) -> float:
    text = response.headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text)
    try:
        return max(parsedate_to_datetime(text).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return 0


def _parse_url(server: str) -> httpx.URL:
    text = server.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        url.raw_host.decode().encode("idna")
        is_valid = url.scheme in ("http", "https") and bool(url.host) and 0 < (url.port or 80) < 65536
        if is_valid and not (url.query or url.fragment or "%" in url.host):
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    shown = re.sub(r"[^/]*@", "", text)
    raise InvalidOptionsError(f"The server {shown!r:.200} is not an address. Write it as http://host:8000.")


def _is_about_certificate(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
