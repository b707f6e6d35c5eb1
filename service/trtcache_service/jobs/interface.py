"""What the service asks of those who build: this machine, or a farm."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from trtcache.keys.specs import BuildSpec, PluginDigests
from trtcache.options import Options
from trtcache.request import BuildRequest
from trtcache.store.jobs import Job
from trtcache.target import AvailableTarget, Target
from trtcache_service.build.plugins.catalogue import PluginItem

Chores = dict[Callable[[], object], float]  # each with its period in seconds


class Builders(Protocol):
    """What they have, which goes into the keys."""

    @property
    def last_report(self) -> str | None:
        """The answer to `probe_arguments`, where that and the directory's files are all that a hit rests on."""

    @property
    def probe_arguments(self) -> list[str]: ...

    def targets(self) -> list[AvailableTarget]:
        """Raises UnavailableError where there is none."""

    def targets_for(self, options: Options) -> list[AvailableTarget]:
        """Those among which a request chooses."""

    def plugins_for(self, options: Options) -> PluginDigests: ...

    def workers(self) -> dict[str, int]:
        """How many each task queue of a farm had when they were last counted."""

    def watched_paths(self, plugins: Iterable[str]) -> list[Path]:
        """The files whose change may give a request another key."""

    def check_for(self, request: BuildRequest, spec: BuildSpec) -> None:
        """Refuse a job that nobody is there to run."""


class PluginList(Protocol):
    def items(self, target: Target) -> list[PluginItem]: ...


class Runner(Protocol):
    """Runs each key's job once. What it last learned of a job lies in `store.jobs`."""

    def start(self) -> Chores:
        """Get ready to serve. The chores are the caller's to run."""

    def job(self, key: str, may_lag: bool = False) -> Job | None:
        """As it was at some moment of this call. `may_lag` is for those who poll, and have asked once without it."""

    def engine_job(self, key: str, may_lag: bool = False) -> Job | None: ...

    def refresh(self, keys: Iterable[str] | None = None, may_lag: bool = False) -> None:
        """Bring `store.jobs` up to date, for these keys or all. Call with no key's lock."""

    def log_path(self, key: str) -> Path:
        """Of the key's job, with all that it has written so far."""

    def check_queue(self, key: str) -> None:
        """A request may always join a job that is there."""

    def enqueue(self, new: Job) -> Job:
        """Start the key's job, or join it. Call while holding `space` and `changing` the key."""

    def cancel(self, job: Job) -> None:
        """Call while `changing` the key."""

    def forget(self, job: Job) -> None:
        """Remove a job that has ended. Call while `changing` the key."""

    def adopt(self, key: str) -> None:
        """See to it that the key's job, if it is active, has someone to run it."""

    def listening(self, key: str, on_end: Callable[[], object]) -> AbstractContextManager[None]:
        """May call `on_end` from another thread when the key's job ends. Callers poll as well."""

    @property
    def is_draining(self) -> bool: ...

    def is_worth_waiting_for(self, key: str) -> bool: ...

    def drain(self, seconds: float) -> None: ...

    def close(self) -> None: ...
