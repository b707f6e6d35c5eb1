"""Checks of keys and records, which the client and the local cache share."""

import re
from collections.abc import Callable, Mapping, Sequence

from trtcache.aliases import AliasKeys
from trtcache.errors import EngineNotKeptError, InvalidOptionsError, NotFoundError, NotReadyError
from trtcache.record import EngineFile, Record


def is_key(name: str) -> bool:
    """Whether a name that may be an alias or a key is a key."""
    return bool(re.fullmatch(r"[0-9a-f]{64}", name))


def hex_digest(text: str, what: str = "key") -> str:
    """Return a key or a SHA-256 as 64 lower-case hex digits. `what` names it in the error."""
    if not re.fullmatch(r"[0-9a-f]{64}", digits := text.strip().lower().removeprefix("sha256:")):
        raise InvalidOptionsError(f"{text!r:.100} is not a {what}. Give all 64 hex digits.")
    return digits


def ready_engine(
    engine: str | Record, sha256: str | None, look_up: Callable[[str], Record]
) -> tuple[Record, EngineFile]:
    """Return an engine's record and file description, or raise why the engine cannot be fetched.

    With `sha256`, the engine must have that digest.
    """
    wanted = None if sha256 is None else hex_digest(sha256, "SHA-256")
    key = hex_digest(engine) if isinstance(engine, str) else engine.key
    gone = EngineNotKeptError(f"The engine {key} with SHA-256 {wanted} is gone. Building it again gives other bytes.")
    try:
        record = engine if isinstance(engine, Record) and engine.engine else look_up(key)
    except NotFoundError:
        if wanted:
            raise gone from None
        raise
    if wanted and (record.engine is None or record.engine.sha256 != wanted):
        raise gone
    if record.engine is None:  # A failed job that only had to save the model leaves the engine usable.
        record.raise_if_failed()
    if record.parts:
        raise InvalidOptionsError(f"{key} is a model in parts, with no engine of its own. Pull it into a folder.")
    if record.engine is None:
        raise NotReadyError(f"The engine {key} is not ready: its status is {record.status}. Wait for it.", key=key)
    return record, record.engine


def checked_keys(keys: AliasKeys) -> list[str] | dict[str, list[str]]:
    """The keys for an alias or for each of its members. One key may be given without a list."""

    def listing(own: Sequence[str]) -> list[str]:
        return [hex_digest(key) for key in ([own] if isinstance(own, str) else own)]

    return {member: listing(own) for member, own in keys.items()} if isinstance(keys, Mapping) else listing(keys)


def is_key_prefix(text: str) -> bool:
    """Whether the text could be a key that is shortened to its first digits."""
    return re.fullmatch(r"[0-9a-f]{4,63}", text) is not None
