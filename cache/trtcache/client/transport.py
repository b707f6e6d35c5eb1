"""HTTP to one service: its problems become exceptions, and what may pass is tried again."""

import logging
import math
import random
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

_Result = TypeVar("_Result")
_Model = TypeVar("_Model", bound=BaseModel)

_FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 10
_CONNECT_SECONDS = 10
_DOWN_STATUSES = (502, 503, 504)
_BUSY_STATUSES = (408, 429)
_PROXY_REFUSALS = {401: errors.UnauthorizedError, 403: errors.ForbiddenError, 413: errors.TooLargeError}

_log = logging.getLogger("trtcache.client")


class ServiceDownError(UnavailableError):
    """No service answered, or it said that it cannot serve. Only this lets a local copy stand in."""


class PassingError(Exception):
    """An attempt failed in a way that a later one may not."""

    def __init__(self, error: TrtcacheError, *, retry_after: float = 0, may_have_acted: bool = False) -> None:
        self.error = error
        self.retry_after = retry_after
        self.may_have_acted = may_have_acted


@dataclass(frozen=True)
class RetryPolicy:
    down: float  # seconds of attempts while the service is down
    busy: float  # and while it says that it is busy
    silence: float  # seconds that it may send nothing


def is_signed_redirect(response: httpx.Response) -> bool:
    """The service sends an engine's download on to its bucket."""
    return response.status_code == 307 and {"location", "repr-digest"} <= response.headers.keys()


class Transport:
    def __init__(self, server: str, token: str | None) -> None:
        url = _parse_url(server)
        self.url = str(url.copy_with(userinfo=b"")).rstrip("/")  # for messages, so with no password
        headers = {"Accept-Encoding": "identity"}  # ranges count bytes as they are sent
        if token := (token or "").strip().removeprefix("\ufeff"):
            if not re.fullmatch(r"[!-~]+", token):
                raise InvalidOptionsError("The token has spaces or other stray characters. Check TRTCACHE_TOKEN.")
            headers["Authorization"] = f"Bearer {token}"
        # Certificates take long to load, and plain HTTP never meets one, as it follows no redirect.
        self._http = httpx.Client(base_url=url, headers=headers, verify=url.scheme == "https")

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def stream(self, method: str, path: str, patience: RetryPolicy, **arguments: Any) -> Iterator[httpx.Response]:
        """One attempt."""
        timeout = httpx.Timeout(
            None if math.isinf(patience.silence) else patience.silence, connect=min(_CONNECT_SECONDS, patience.silence)
        )
        query = {name: value for name, value in arguments.pop("params", {}).items() if value is not None}
        try:
            with self._http.stream(method, path, params=query, timeout=timeout, **arguments) as response:
                if not response.is_success and response.status_code != 304 and not is_signed_redirect(response):
                    response.read()
                    raise self._refusal(response)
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
            raise PassingError(down, may_have_acted=was_sent) from error

    def call(
        self, method: str, path: str, patience: RetryPolicy, *, repeatable: bool = True, **arguments: Any
    ) -> httpx.Response:
        """A request that is not `repeatable` is sent again only if the service certainly did not act on it."""

        def attempt() -> httpx.Response:
            try:
                with self.stream(method, path, patience, **arguments) as response:
                    response.read()
                    return response
            except PassingError as passing:
                if passing.may_have_acted and not repeatable:
                    raise self.down(
                        f"The answer of {self.url} to {method} {path} was lost. The change may have been made; look "
                        "before you repeat it."
                    ) from passing.__cause__
                raise

        return retrying(attempt, patience)

    def parse(self, kind: type[_Model], response: httpx.Response) -> _Model:
        try:
            return kind.model_validate_json(response.content)
        except ValidationError as error:
            raise self.stranger(response) from error

    def down(self, detail: str) -> ServiceDownError:
        return ServiceDownError(detail, server=self.url)

    def stranger(self, response: httpx.Response) -> TrtcacheError:
        moved = f" It points to {response.headers['location']!r:.200}." if response.has_redirect_location else ""
        return _PROXY_REFUSALS.get(response.status_code, UnavailableError)(
            f"{self.url} answered {response.request.method} {response.request.url.path!r:.200} with status "
            f"{response.status_code}, and not as trtcache does.{moved} Check the address, and any proxy on the way."
        )

    def _refusal(self, response: httpx.Response) -> Exception:
        status, is_own = response.status_code, True
        try:
            problem = Failure.model_validate_json(response.content)
            extra = problem.model_dump(exclude={"code", "detail", "retryable", "type", "title", "status"})
            error = errors.error_class(problem.code)(problem.detail, **extra)
        except ValidationError:
            error, is_own = self.stranger(response), False
        if status in _DOWN_STATUSES:
            detail = error.detail if is_own else f"The service at {self.url} is down: a proxy gives status {status}."
            error = self.down(detail)
        elif status not in _BUSY_STATUSES:
            return error
        return PassingError(error, retry_after=_retry_after(response), may_have_acted=not is_own)


def retrying(attempt: Callable[[], _Result], patience: RetryPolicy, mark: Callable[[], int] = lambda: 0) -> _Result:
    """The time runs from the first failure, and anew whenever `mark` shows that an attempt got further than any."""
    best, since, pause = -1, 0.0, 0.0
    while True:
        try:
            return attempt()
        except PassingError as passing:
            if (reached := mark()) > best:
                best, since, pause = reached, time.monotonic(), _FIRST_PAUSE_SECONDS
            allowed = patience.down if isinstance(passing.error, ServiceDownError) else patience.busy
            left = since + allowed - time.monotonic()
            if left <= passing.retry_after:
                raise passing.error from passing.__cause__
            # Spread out, so that a fleet does not return all at once.
            seconds = min(passing.retry_after + random.uniform(pause / 2, pause), left)
            _log.info("%s Trying again in %.1f s.", passing.error.detail, seconds)
        time.sleep(seconds)
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)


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
        is_sound = url.scheme in ("http", "https") and bool(url.host) and 0 < (url.port or 80) < 65536
        if is_sound and not (url.query or url.fragment or "%" in url.host):
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    shown = re.sub(r"[^/]*@", "", text)
    raise InvalidOptionsError(f"The server {shown!r:.200} is not an address. Write it as http://host:8000.")


def _is_about_certificate(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
