"""The file of bearer tokens. It stores their SHA-256. A token has 256 random bits, so no slower hash is needed."""

import hashlib
import os
import re
import secrets
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from trtcache.errors import ForbiddenError, InvalidOptionsError, NotFoundError, listed
from trtcache.support.durable import sync
from trtcache.support.file_lock import Lock
from trtcache.support.text import decode_text

SCOPES = ("read", "build", "admin")  # Each scope includes the scopes before it.
TOKEN_PATTERN = r"trtc_[A-Za-z0-9_-]{43}"

MAX_PATTERNS = 64
_PATTERN = re.compile(r"[a-z0-9._:*?-]{1,201}")
_NAME = re.compile(r"[\w.@-]{1,64}")
_LINE = re.compile(
    rf"sha256:([0-9a-f]{{64}})\s+({'|'.join(SCOPES)})\s+({_NAME.pattern})"
    rf"(?:\s+aliases=({_PATTERN.pattern}(?:,{_PATTERN.pattern})*))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Grant:
    name: str
    scope: str
    aliases: tuple[str, ...] = ()  # The token may move only the aliases that match. With none, it may move all.

    def allows(self, scope: str) -> bool:
        return SCOPES.index(self.scope) >= SCOPES.index(scope)

    def covers(self, alias: str) -> bool:
        return not self.aliases or any(fnmatchcase(alias, it) for it in self.aliases)

    @property
    def is_team(self) -> bool:
        """A team's token has the scope build and alias patterns. It may also delete and import those aliases."""
        return self.scope == "build" and bool(self.aliases)


# This is the grant of the request that is being served. Commands, and a service without tokens, have none.
current_grant: ContextVar[Grant | None] = ContextVar("grant", default=None)


def require_alias_right(name: str) -> None:
    """Refuse to change an alias that the present request's token is not meant for. `name` must be normalised."""
    if (grant := current_grant.get()) and not grant.covers(name):
        raise ForbiddenError(
            f"The token {grant.name!r} may change only the aliases {listed(grant.aliases)}, not {name}. Use another."
        )


def require_admin(action: str) -> None:
    """Refuse what a team's token may not do on a route that it may call."""
    if (grant := current_grant.get()) and not grant.allows("admin"):
        raise ForbiddenError(f"The token {grant.name!r} has the scope {grant.scope}, and {action} needs admin.")


def hash_token(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def read_grants(path: Path) -> dict[str, Grant]:
    """Read what each token may do, by the token's hash."""
    return dict(filter(None, (_parse(line, number, path) for number, line in enumerate(_lines(path), start=1))))


def create_token(path: Path, name: str, scope: str, aliases: Sequence[str] = ()) -> str:
    """Each of `aliases` is a glob, or several with commas between them."""
    if not _NAME.fullmatch(name):
        raise InvalidOptionsError(f"{name!r:.100} cannot name a token. Use up to 64 letters, digits and . _ - @.")
    limit = f" aliases={','.join(_patterns(aliases))}" if aliases else ""
    token = f"trtc_{secrets.token_urlsafe(32)}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock(path):
        if path.exists() and any(grant.name == name for grant in read_grants(path).values()):
            raise InvalidOptionsError(f"There is a token named {name!r} already. Revoke it, or choose another name.")
        _write(
            path,
            [*(_lines(path) if path.exists() else []), f"sha256:{hash_token(token.encode())} {scope} {name}{limit}"],
        )
    return token


def revoke_token(path: Path, name: str) -> None:
    read_grants(path)
    with _lock(path):
        lines = _lines(path)
        parsed = (_parse(line, number, path) for number, line in enumerate(lines, start=1))
        kept = [line for line, entry in zip(lines, parsed, strict=True) if entry is None or entry[1].name != name]
        if kept == lines:
            raise NotFoundError(f"There is no token named {name!r:.100} in {path}. `trtcache token list` shows them.")
        _write(path, kept)


def _patterns(texts: Sequence[str]) -> list[str]:
    """An empty pattern is refused. It may come from an unset shell variable, and must not give a token every alias."""
    patterns = list(dict.fromkeys(it.strip().lower() for text in texts for it in text.split(",")))
    if len(patterns) > MAX_PATTERNS:
        raise InvalidOptionsError(f"A token takes up to {MAX_PATTERNS} alias patterns. Join some with *.")
    for pattern in patterns:
        if not _PATTERN.fullmatch(pattern):
            raise InvalidOptionsError(
                f"{pattern!r:.250} is not an alias pattern. Write a name with * or ? in it, such as speech-*."
            )
    return patterns


def _lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidOptionsError(
            f"The tokens file {path} cannot be read: {error.strerror}. `trtcache token create` makes one."
        ) from None
    return decode_text(data, errors="replace").splitlines()


def _parse(line: str, number: int, path: Path) -> tuple[str, Grant] | None:
    if not (text := line.partition("#")[0].strip()):
        return None
    if (match := _LINE.fullmatch(text)) is None:  # The error does not show the line, which may be a token.
        raise InvalidOptionsError(
            f"Line {number} of the tokens file {path} is not `sha256:<64 hex digits> <read, build or admin> <name>`, "
            "with an optional `aliases=<patterns>`. Remove it; `trtcache token create` writes such lines."
        )
    return match[1].lower(), Grant(match[3], match[2].lower(), tuple(match[4].lower().split(",")) if match[4] else ())


def _lock(path: Path) -> Lock:
    return Lock(path.with_name(f".{path.name}.lock"))


def _write(path: Path, lines: list[str]) -> None:
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.touch(0o600)
        if path.exists():  # The owner and mode are kept, since the service may run as another user.
            old = path.stat()
            partial.chmod(old.st_mode)
            if os.getuid() == 0:
                os.chown(partial, old.st_uid, old.st_gid)
        partial.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)
