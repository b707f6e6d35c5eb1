"""The two interfaces behind which this machine and a farm look the same to the service."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from trtcache.keys.specs import PluginDigests
from trtcache.options import Options
from trtcache.store.job import Job
from trtcache.store.operations.references import JobControl
from trtcache.store.store import PeriodicTasks
from trtcache.target import AvailableTarget
from trtcache_service.build.plugins.catalogue import PluginItem


class Builders(Protocol):
    """The TensorRT versions, GPUs and plugins of the machines that build. They are part of each key."""

    def targets(self) -> list[AvailableTarget]:
        """All that can be built for. Raises UnavailableError if there is nothing."""

    def targets_for(self, options: Options) -> list[AvailableTarget]:
        """The targets from which this request's target is chosen."""

    def plugins_for(self, options: Options) -> PluginDigests:
        """The digests of the plugins that a request names."""

    def plugins(self) -> list[PluginItem]:
        """The plugins that a request may name."""

    def workers(self) -> dict[str, int]:
        """The number of workers on each task queue of a farm, as last counted."""

    def version(self) -> object:
        """An object that is replaced whenever the same request could get another key. This never blocks."""

    def watched_paths(self, plugins: Iterable[str]) -> list[Path]:
        """The files whose change could give a request with these plugins another key."""

    def check_for(self, job: Job) -> None:
        """Refuse a job for which no builder is running."""


class Runner(JobControl, Protocol):
    """Runs each key's job once. `store.jobs` holds the latest state that it knows of each job."""

    def start(self) -> PeriodicTasks:
        """Get ready to serve, and return the tasks that the caller must then run regularly."""

    def refresh(self, keys: Iterable[str] | None = None, may_lag: bool = False) -> None:
        """Bring `store.jobs` up to date, for these keys or for all."""

    def state(self, key: str) -> Hashable:
        """A value that changes when a key's job may have changed. This is cheap enough to poll, and never blocks."""

    def log_path(self, key: str) -> Path:
        """The path of the log of a key's job, with all that the job has written so far."""

    def check_queue(self, key: str) -> None:
        """Refuse a new job if the queue is full. A request may always join a job that exists."""

    def enqueue(self, new: Job) -> Job:
        """Start a job, or merge it into the active job of its key. Returns the job that the key now has."""

    def adopt(self, key: str) -> None:
        """Make sure that a key's active job is run, even if the process that accepted it has died."""

    def listening(self, key: str, on_end: Callable[[], object]) -> AbstractContextManager[None]:
        """Within the block, `on_end` may be called from another thread when a key's job ends. Callers also poll."""

    @property
    def is_draining(self) -> bool: ...

    def is_worth_waiting_for(self, key: str) -> bool:
        """False if this process is shutting down, and will not see the end of a key's job."""

    def drain(self, seconds: float) -> None:
        """Start no more jobs, and give the running ones this long to finish."""

    def close(self) -> None: ...


def engine_job(runner: Runner, key: str, may_lag: bool = False) -> Job | None:
    """A key's job, unless the key is that of a calibration table or an analysis."""
    return job if (job := runner.job(key, may_lag)) and job.kind == "engine" else None
