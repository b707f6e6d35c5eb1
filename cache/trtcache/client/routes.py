"""The part of the client that passes one call on to one route."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, RootModel

from trtcache.aliases import Alias, Aliases, alias_name
from trtcache.client.names import hex_digest
from trtcache.client.transport import RetryPolicy, Transport
from trtcache.explain import Diff
from trtcache.record import CalibrationRecord, Page, Record, Stats
from trtcache.target import AvailableTarget
from trtcache.upkeep import Pruning, Verification

_Model = TypeVar("_Model", bound=BaseModel)

Expected = int | Literal["absent"] | None  # the revision that the caller has seen; None is any state

_PAGE_ITEMS = 1000


class _Targets(BaseModel):
    items: list[AvailableTarget]


class _Plugins(BaseModel):
    items: list[dict[str, Any]]


class Routes:
    def __init__(self, transport: Transport, patience: RetryPolicy) -> None:
        self._transport = transport
        self._patience = patience

    def record(self, key: str) -> Record:
        return self._get(Record, engine_path(key))

    def info(self, key: str) -> dict[str, Any]:
        """The layers and the inputs and outputs, in the shape of TensorRT's inspector."""
        return self._get(RootModel[dict[str, Any]], f"{engine_path(key)}/info").root

    def log(self, key: str) -> str:
        return self._call("GET", f"{engine_path(key)}/log").decode(errors="replace")

    def table(self, of: str | CalibrationRecord, format: str = "tensorrt", header: str | None = None) -> bytes:
        """The calibration table of an engine's key, or of what `calibrate` gave: `tensorrt`, `json` or `ort`."""
        path = f"{engine_path(of)}/calibration" if isinstance(of, str) else f"/calibrations/{hex_digest(of.key)}"
        return self._call("GET", path, params={"format": format, "header": header})

    def diff(self, key: str, other: str) -> Diff:
        return self._get(Diff, f"{engine_path(key)}/diff/{hex_digest(other)}")

    def engines(self, **filters: str | Sequence[str] | None) -> Iterator[Record]:
        """Newest first. The filters are those of `GET /engines`."""
        cursor = None
        while True:
            page = self._get(Page, "/engines", **filters, cursor=cursor, limit=_PAGE_ITEMS)
            yield from page.items
            if (cursor := page.next) is None:
                return

    def pin(self, key: str) -> None:
        self._call("PUT", f"{engine_path(key)}/pin")

    def unpin(self, key: str) -> None:
        self._call("DELETE", f"{engine_path(key)}/pin")

    def delete(self, key: str) -> None:
        """Cancel a build, or remove an engine."""
        self._call("DELETE", engine_path(key), repeatable=False)

    def cancel(self, key: str) -> Record:
        """Stop a waiting or running build. It never deletes: a build that has ended raises AlreadyFinishedError."""
        return self._ask(Record, "POST", f"{engine_path(key)}/cancel", repeatable=False)

    def aliases(self) -> list[Alias]:
        return self._get(Aliases, "/aliases").items

    def alias(self, name: str) -> Alias:
        """With its history."""
        return self._get(Alias, f"{alias_path(name)}/history")

    def set_alias(self, name: str, keys: Sequence[str], *, expected: Expected = None) -> Alias:
        """One key for each target. Unless the alias is at the revision `expected`, PreconditionFailedError."""
        body = {"keys": [hex_digest(key) for key in ([keys] if isinstance(keys, str) else keys)]}
        return self._ask(Alias, "PUT", alias_path(name), json=body, **_change(expected))

    def roll_back_alias(self, name: str, to: int | None = None, *, expected: Expected = None) -> Alias:
        return self._ask(Alias, "POST", f"{alias_path(name)}/rollback", params={"to": to}, **_change(expected))

    def delete_alias(self, name: str, *, expected: Expected = None) -> None:
        self._call("DELETE", alias_path(name), **_change(expected))

    def stats(self) -> Stats:
        return self._get(Stats, "/stats")

    def targets(self) -> list[AvailableTarget]:
        return self._get(_Targets, "/targets").items

    def plugins(self) -> list[dict[str, Any]]:
        return self._get(_Plugins, "/plugins").items

    def verify(self, *, dry_run: bool = False) -> Verification:
        return self._upkeep(Verification, "verify", dry_run=dry_run)

    def prune(self, *, max_size: str | None = None, unused_for: str | None = None, dry_run: bool = False) -> Pruning:
        return self._upkeep(Pruning, "prune", max_size=max_size, unused_for=unused_for, dry_run=dry_run)

    def _upkeep(self, kind: type[_Model], work: str, **query: Any) -> _Model:
        # It lasts as long as the cache is large, and a second run would not report what the first one found.
        patience = replace(self._patience, silence=math.inf)
        return self._ask(kind, "POST", f"/upkeep/{work}", patience, params=query, repeatable=False)

    def _call(self, method: str, path: str, **arguments: Any) -> bytes:
        return self._transport.call(method, path, self._patience, **arguments).content

    def _get(self, kind: type[_Model], path: str, /, **query: Any) -> _Model:
        return self._ask(kind, "GET", path, params=query)

    def _ask(
        self, kind: type[_Model], method: str, path: str, patience: RetryPolicy | None = None, **arguments: Any
    ) -> _Model:
        return self._transport.parse(kind, self._transport.call(method, path, patience or self._patience, **arguments))


def engine_path(key: str) -> str:
    return f"/engines/{hex_digest(key)}"


def alias_path(name: str) -> str:
    return f"/aliases/{alias_name(name)}"


def _change(expected: Expected) -> dict[str, Any]:
    """Sent twice, a move could undo another's that came between, and a rollback would undo itself."""
    headers = (
        {} if expected is None else {"If-None-Match": "*"} if expected == "absent" else {"If-Match": f'"{expected}"'}
    )
    return {"headers": headers, "repeatable": False}
