"""Driving promotions and rebuilds to their end. The client and the local cache share this."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtcache.aliases import WHOLE, AliasKeys, alias_name
from trtcache.client.checks import checked_keys, hex_digest
from trtcache.client.files import StrPath, existing_file, file_sha256
from trtcache.errors import TrtcacheError, UnauthorizedError
from trtcache.lifecycle import (
    AliasRebuild,
    AliasRebuildRequest,
    ComparisonRecord,
    ComparisonRequest,
    Promotion,
    PromotionRequest,
)
from trtcache.record import Failure
from trtcache.request import validate

_ALIASES_AT_ONCE = 32  # More would take the whole queue, and leave new engines unprotected for longer.
_QUEUE_FULL_SECONDS = 1
# This is a file of samples, or such a file for each member of an alias. The member "" stands for all others.
ValidationData = StrPath | Mapping[str, StrPath]


def hashed(path: StrPath, files: dict[str, Path]) -> str:
    """Return the digest of a data file, and add the file to `files`."""
    path = existing_file(Path(path), "The validation_data")
    files[digest := f"sha256:{file_sha256(path)}"] = path
    return digest


def comparison_request(
    key: str, other: str, data: StrPath, preprocess: Mapping[str, Any] | None
) -> tuple[ComparisonRequest, dict[str, Path]]:
    """Return the request, and its file by digest."""
    files: dict[str, Path] = {}
    members = {"key": hex_digest(key), "other": hex_digest(other), "validation_data": hashed(data, files)}
    return validate(ComparisonRequest, members | {"preprocess": preprocess and dict(preprocess)}), files


def promotion_request(keys: AliasKeys, data: ValidationData, **more: Any) -> tuple[PromotionRequest, dict[str, Path]]:
    """Return the request, and its files by digest. `more` has further fields, which are None if they are not given."""
    files: dict[str, Path] = {}
    by_member = {
        member: hashed(it, files) for member, it in (data if isinstance(data, Mapping) else {WHOLE: data}).items()
    }
    members = {
        "members" if isinstance(keys, Mapping) else "keys": checked_keys(keys),
        "validation_data": by_member.pop(WHOLE, None),
        "member_data": by_member,
    }
    return validate(PromotionRequest, members | {name: it for name, it in more.items() if it is not None}), files


def promote(attempt: Callable[[], Promotion], wait: Callable[[ComparisonRecord], object]) -> Promotion:
    while (promotion := attempt()).status == "comparing":
        for comparison in promotion.comparisons:
            wait(comparison)
    return promotion


def rebuild_all(
    names: Iterable[str],
    asked: AliasRebuildRequest,
    advance: Callable[[str, AliasRebuildRequest], AliasRebuild],
    wait: Callable[[str], object],
    on_end: Callable[[AliasRebuild], object] | None,
) -> list[AliasRebuild]:
    """Rebuild aliases, several at a time. An alias that fails does not stop the others."""

    def step(name: str, started: list[str]) -> AliasRebuild:
        try:
            return advance(name, asked.model_copy(update={"started": started}))
        except TrtcacheError as error:
            if "server" in error.extra or isinstance(error, UnauthorizedError):  # Every alias would fail alike.
                raise
            return AliasRebuild(name=name, status="unchanged", error=Failure.of(error))

    waiting, ended = deque(dict.fromkeys(map(alias_name, names))), []
    running: deque[AliasRebuild] = deque()
    while waiting or running:
        while waiting and len(running) < _ALIASES_AT_ONCE:
            running.append(step(waiting.popleft(), []))
        if (first := running.popleft()).status != "building":
            ended.append(first)
            if on_end:
                on_end(first)
            continue
        for key in first.active_keys:
            with suppress(TrtcacheError):  # The next step reports the failure.
                wait(key)
        if not first.active_keys:
            time.sleep(_QUEUE_FULL_SECONDS)
        running.appendleft(step(first.name, first.started))
    return ended
