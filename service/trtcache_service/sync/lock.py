"""The lock file, which holds each engine's key and SHA-256. It is meant to be committed, so it has no local paths."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from trtcache.errors import InvalidOptionsError, NotFoundError
from trtcache.record import Record
from trtcache.request import validate
from trtcache.section import AnyCase, Section
from trtcache.target import Target
from trtcache_service.sync.matrix import NAME, locating_errors, read_toml

VERSION = 1

_HEADING = "# Written by `trtcache sync`. Commit it, and do not edit it."
_Hex = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$"), AnyCase]


class NewerLockError(InvalidOptionsError):
    """A newer trtcache wrote the lock file. Unlike a damaged file, it must not be overwritten."""


class LockedEngine(Section):
    key: _Hex
    sha256: _Hex
    size: int = Field(ge=0)
    graph_hash: _Hex
    target: Target

    @classmethod
    def of(cls, record: Record) -> Self:
        assert record.engine is not None
        engine = record.engine
        return cls(
            key=record.key, sha256=engine.sha256, size=engine.size, graph_hash=record.graph_hash, target=record.target
        )


class _File(Section):
    version: int
    engines: dict[str, dict[str, Any]]


LockedEngines = dict[str, LockedEngine]  # The names have the form model/precision/target.


def lock_path(matrix_path: Path) -> Path:
    return matrix_path.with_suffix(".lock")


def engine_path(folder: Path, name: str) -> Path:
    model, precision, target = name.split("/")
    return folder / model / f"{precision}-{target}.engine"


def read_lock(path: Path) -> LockedEngines:
    if not path.exists():
        raise NotFoundError(f"There is no lock file {str(path)!r}. `trtcache sync` writes it.")
    members = read_toml(path)
    if isinstance(version := members.get("version"), int) and version > VERSION:
        raise NewerLockError(f"{str(path)!r} is of version {version}, which a newer trtcache wrote. Upgrade.")
    with locating_errors(path):
        engines = validate(_File, members).engines
        for name in engines:
            if not re.fullmatch(f"{NAME}/[a-z0-9]+/{NAME}", name):
                raise InvalidOptionsError(f"{name!r:.200} is not model/precision/target. Run `trtcache sync`.")
    lock = {}
    for name, given in engines.items():
        with locating_errors(path, f'engines."{name}"'):
            lock[name] = validate(LockedEngine, given)
    return lock


def lock_text(lock: LockedEngines) -> str:
    lines = [_HEADING, f"version = {VERSION}"]
    for name, locked in sorted(lock.items()):
        lines += ["", f'[engines."{name}"]', *_pairs(locked.model_dump())]
    return "\n".join(lines) + "\n"


def _pairs(members: dict[str, Any]) -> list[str]:
    """Write `name = value` lines. For strings, numbers and lists, JSON is also valid TOML."""
    return [
        f"{name} = "
        + (f"{{ {', '.join(_pairs(it))} }}" if isinstance(it, dict) else json.dumps(it, ensure_ascii=False))
        for name, it in members.items()
    ]
