"""The one way for a command to open the cache, be it a local directory or a service.

@with_flag_groups
def command(model: ModelArgument, output: Path, place: Place) -> None:
    with reported_failures(), place.open() as cache, progress_display() as show:
        with submission_of(model, options) as submission:
            record = cache.build(submission, progress=show)
        cache.fetch(record, output, progress=show)
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from typer import Option

from trtcache.errors import InvalidOptionsError, NotFoundError
from trtcache_service.cli import common

if TYPE_CHECKING:
    from trtcache.aliases import Alias
    from trtcache.client.files import OnProgress
    from trtcache.client.routes import Expected
    from trtcache.client.submission import Submission
    from trtcache.explain import Diff
    from trtcache.parts import Analysis
    from trtcache.record import CalibrationRecord, Record, Stats
    from trtcache.target import AvailableTarget
    from trtcache.upkeep import Pruning, Verification


class Connection(Protocol):
    """`trtcache.Client` is one, and says what each method does. `LocalCache` is the other."""

    def build(self, model: "Submission", *, wait: bool = True, progress: "OnProgress | None" = None) -> "Record": ...
    def why(self, model: "Submission", *, progress: "OnProgress | None" = None) -> "Record": ...
    def calibrate(self, submission: "Submission", *, progress: "OnProgress | None" = None) -> "CalibrationRecord": ...
    def analyze(self, submission: "Submission", *, progress: "OnProgress | None" = None) -> "Analysis": ...
    def wait(self, key: str, *, progress: "OnProgress | None" = None) -> "Record": ...
    def fetch(
        self, engine: "str | Record", path: Path, *, sha256: str | None = None, progress: "OnProgress | None" = None
    ) -> "Record": ...
    def resolve(self, alias: str, **node: Any) -> "Record": ...
    def fetch_model(
        self, key: str, path: Path, *, part: int | None = None, data: bool = False, progress: "OnProgress | None" = None
    ) -> None: ...
    def export(
        self,
        key: str,
        path: Path,
        format: str,
        *,
        name: str | None = None,
        batching: bool = True,
        progress: "OnProgress | None" = None,
    ) -> None: ...
    def diff(self, key: str, other: str) -> "Diff": ...
    def record(self, key: str) -> "Record": ...
    def info(self, key: str) -> dict[str, Any]: ...
    def log(self, key: str) -> str: ...
    def table(self, of: "str | CalibrationRecord", format: str = "tensorrt", header: str | None = None) -> bytes: ...
    def engines(self, **filters: str | Sequence[str] | None) -> Iterator["Record"]: ...
    def pin(self, key: str) -> None: ...
    def unpin(self, key: str) -> None: ...
    def delete(self, key: str) -> None: ...
    def cancel(self, key: str) -> "Record": ...
    def aliases(self) -> list["Alias"]: ...
    def alias(self, name: str) -> "Alias": ...
    def set_alias(self, name: str, keys: Sequence[str], *, expected: "Expected" = None) -> "Alias": ...
    def roll_back_alias(self, name: str, to: int | None = None, *, expected: "Expected" = None) -> "Alias": ...
    def delete_alias(self, name: str, *, expected: "Expected" = None) -> None: ...
    def verify(self, *, dry_run: bool = False) -> "Verification": ...
    def prune(
        self, *, max_size: str | None = None, unused_for: str | None = None, dry_run: bool = False
    ) -> "Pruning": ...
    def stats(self) -> "Stats": ...
    def targets(self) -> list["AvailableTarget"]: ...


@dataclass(frozen=True)
class CacheLocation:
    """Which cache. --cache-dir with no --server is the local one, whatever TRTCACHE_SERVER says."""

    server: Annotated[str | None, Option(metavar="URL", help="Use this service, not the local cache.")] = None
    token: Annotated[str | None, Option(help="For --server. TRTCACHE_TOKEN keeps it out of process lists.")] = None
    retry_for: Annotated[float | None, Option(help="Seconds to keep trying a server that is down. Default: 30.")] = None
    max_copies: Annotated[str | None, Option(help="Room for copies of a server's engines. Default: 20GB.")] = None
    cache_dir: common.CacheDir = None
    index_dir: common.IndexDir = None

    @property
    def address(self) -> str | None:
        if self.server is not None and not self.server.strip():  # more likely an unset variable than a wish
            raise InvalidOptionsError("--server is empty. Give an address, or leave it out for the local cache.")
        return self.server or (None if self.cache_dir else os.environ.get("TRTCACHE_SERVER", "").strip() or None)

    @property
    def name(self) -> str:
        """For messages."""
        return re.sub(r"[^/]*@", "", address) if (address := self.address) else str(self.directory)

    @property
    def directory(self) -> Path:
        if folder := self.cache_dir or os.environ.get("TRTCACHE_CACHE_DIR"):
            return Path(folder).expanduser().absolute()
        from platformdirs import user_cache_path

        return user_cache_path("trtcache")

    @contextmanager
    def open(self, *, must_exist: bool = False, **settings: Any) -> Iterator[Connection]:
        """`settings` are flags that only a local cache takes, such as `backend`; None where they were not given."""
        if (address := self.address) is None:
            from trtcache_service.cli.local_cache import open_local_cache

            if must_exist and self.cache_dir and not self.cache_dir.expanduser().is_dir():
                # A mistyped path must not pass for a sound, empty cache.
                raise NotFoundError(f"There is no cache directory {str(self.cache_dir)!r}. Check --cache-dir.")
            with open_local_cache(cache_dir=self.cache_dir, index_dir=self.index_dir, **settings) as cache:
                yield cache
            return

        from trtcache.client.client import Client

        for name, value in (settings | {"index_dir": self.index_dir}).items():
            if value is not None:
                flag = f"--{name.replace('_', '-')}"
                remedy = "Leave it out" + ", or ask for one with target.backend" * (name == "backend")
                raise InvalidOptionsError(f"{flag} is for the local cache, and a server has its own. {remedy}.")
        limits: dict[str, Any] = {"max_copies": self.max_copies, "retry_for": self.retry_for}
        with Client(address, self.token, cache_dir=self.cache_dir, **limits) as client, _showing_retries():
            yield client


def whole_key(cache: Connection, text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{4,64}", start := text.strip().lower()):
        raise NotFoundError(f"{text!r:.100} is not a key. Give at least its first four digits, as `ls` shows them.")
    keys = [start] if len(start) == 64 else [it.key for it in cache.engines(q=start) if it.key.startswith(start)]
    if len(keys) != 1:
        raise NotFoundError(f"{len(keys) or 'No'} keys begin with {start}. `trtcache ls --json` shows them whole.")
    return keys[0]


@contextmanager
def _showing_retries() -> Iterator[None]:
    import logging

    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not hasattr(record, "is_in_record"):  # the command prints those with the record's other warnings
                print(f"warning: {record.getMessage()}", file=sys.stderr)

    log, printer = logging.getLogger("trtcache.client"), Printer()
    log.setLevel(logging.INFO)
    log.addHandler(printer)
    try:
        yield
    finally:
        log.removeHandler(printer)
