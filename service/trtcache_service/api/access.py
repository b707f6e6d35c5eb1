"""Access control. With tokens, each request needs one. Without, requests from foreign web pages are refused."""

import ipaddress
import logging
import socket
import time
from pathlib import Path

from trtcache.errors import ForbiddenError, InvalidOptionsError, UnauthorizedError, UnavailableError
from trtcache.support.file_state import Watch
from trtcache_service.settings import Settings
from trtcache_service.tokens import Grant, current_grant, hash_token, read_grants

Headers = dict[bytes, bytes]

OPEN_PATHS = frozenset({"/", "/healthz", "/readyz", "/docs", "/openapi.json"})  # These reveal nothing about the cache.

_log = logging.getLogger(__name__)


def needed_scope(method: str, path: str) -> str:
    is_admin_post = method == "POST" and path.rstrip("/").endswith(("/cancel", "/sign", "/imports"))
    if path.startswith("/upkeep/") or is_admin_post:
        return "admin"
    return "read" if method in ("GET", "HEAD") else "build" if method in ("POST", "PUT") else "admin"


class TokenGuard:
    """Requires a bearer token.

    Browsers never add one by themselves, so foreign web pages need no check of their own.
    """

    def __init__(self, path: Path, *, verifies_imports: bool) -> None:
        self._path = path
        self._verifies_imports = verifies_imports
        self._grants: dict[str, Grant] = {}
        self._watch: Watch | None = None

    def admit(self, method: str, path: str, headers: Headers) -> str | None:
        """Raise if the request is not allowed. Otherwise return its token's name."""
        if path in OPEN_PATHS or (path.startswith("/web/") and method in ("GET", "HEAD")):
            return None
        kind, _, token = headers.get(b"authorization", b"").strip().partition(b" ")
        if kind.lower() != b"bearer" or not token:
            raise UnauthorizedError("This service needs a token. Send the header `Authorization: Bearer <token>`.")
        if (grant := self._current_grants().get(hash_token(token.strip()))) is None:
            raise UnauthorizedError("The token is unknown or revoked. `trtcache token create` makes one.")
        scope = needed_scope(method, path)
        if not (grant.allows(scope) or (grant.is_team and self._is_open_to_teams(method, path))):
            raise ForbiddenError(
                f"The token {grant.name!r} has the scope {grant.scope}, and this {method} needs {scope}. Use another."
            )
        current_grant.set(grant)
        return grant.name

    def _is_open_to_teams(self, method: str, path: str) -> bool:
        """Deleting an alias and importing. Each operation then checks the alias's name against the token's patterns."""
        if (method, path) == ("POST", "/imports"):
            # An imported engine also answers other teams' build requests, so a trusted key must have signed it.
            return self._verifies_imports
        return method == "DELETE" and path.rpartition("/")[0] == "/aliases"

    def _current_grants(self) -> dict[str, Grant]:
        if self._watch is None or not self._watch.holds():
            self._watch, started = None, time.time_ns()
            try:
                self._grants = read_grants(self._path)
            except InvalidOptionsError as error:
                _log.error("Nobody is let in: %s", error.detail)
                raise UnavailableError("The service cannot read its tokens file. Its log says why.") from None
            self._watch = Watch.since(started, [self._path])
        return self._grants


class OriginGuard:
    """Refuses requests that a foreign web page makes a browser send, either across sites or by DNS rebinding."""

    def __init__(self, allowed_hosts: tuple[str, ...], *, is_public: bool) -> None:
        self._is_public = is_public
        self._allowed = {_name_of(host) for host in allowed_hosts}
        self._names = self._allowed | {"localhost", socket.gethostname().lower()}
        self._last_host = b"localhost"

    def admit(self, method: str, path: str, headers: Headers) -> str | None:
        host = headers.get(b"host", b"localhost").lower()
        if host != self._last_host and path not in ("/healthz", "/readyz"):
            if not self._is_ours(name := _name_of(host.decode("latin-1"))):
                raise ForbiddenError(
                    f"The request is for the host {name!r:.100}, which this service does not know as its own. Add it "
                    "with --allowed-hosts, or set --tokens-file."
                )
            self._last_host = host
        if (origin := headers.get(b"origin")) is not None:
            sender = origin.lower().partition(b"://")[2]
            is_foreign = sender != host and _name_of(sender.decode("latin-1")) not in self._allowed
        else:  # A request for an image, say, has no Origin. A link that the user follows is allowed.
            is_followed = method == "GET" and headers.get(b"sec-fetch-dest") == b"document"
            is_foreign = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site") and not is_followed
        if is_foreign:
            raise ForbiddenError(
                "The request comes from a web page of another origin. Call the service from a program, or from its "
                "own pages."
            )
        return None

    def _is_ours(self, name: str) -> bool:
        if name in self._names or name.endswith(".localhost"):
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return (
                self._is_public and "." not in name
            )  # Nobody can register a name without a dot, such as a container's.
        return self._is_public or address.is_loopback or address.is_unspecified


def create_guard(settings: Settings) -> TokenGuard | OriginGuard:
    if settings.tokens_file:
        return TokenGuard(settings.tokens_file, verifies_imports=bool(settings.verify_key))
    return OriginGuard(settings.allowed_hosts, is_public=settings.allow_anonymous)


def _name_of(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")
