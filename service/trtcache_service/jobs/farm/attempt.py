"""One worker's attempt at a farm job. It gives the job to this machine's local runner, and reports its progress."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from trtcache.errors import CacheFullError, UnavailableError
from trtcache.record import Failure, Progress
from trtcache.store.job import Job
from trtcache.store.operations.jobs import read_progress
from trtcache.support.retry import Backoff, retry
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.workflows import job_error
from trtcache_service.jobs.interface import Runner
from trtcache_service.jobs.queueing import log_as, new_job

_Result = TypeVar("_Result")

_TICK_SECONDS = 0.25
_BACKOFF = Backoff(0.25, 0.5)
_LOG_SECONDS = 1  # The pause between two uploads of a log is this long for each megabyte of the log.

_log = logging.getLogger(__name__)


class _UnwantedError(Exception):
    pass


def is_worth_repeating(failure: Failure, steps: list[Progress]) -> bool:
    """Whether another worker might succeed. A full cache after the build is not retried, as each try costs a build."""
    has_built = any(it.step in ("build", "publish") for it in steps)
    return failure.code == UnavailableError.code or (failure.code == CacheFullError.code and not has_built)


class JobAttempt:
    """All methods block, except `stop` and `check_with_temporal`."""

    def __init__(self, farm: Farm, runner: Runner, key: str, run_id: str) -> None:
        self.steps: list[Progress] = []
        self.job: Job | None = None  # This is the farm's version of the job.
        self._farm, self._store, self._runner = farm, farm.store, runner
        self._key, self._run_id = key, run_id
        self._documents: list[str] = []
        self._wake = threading.Event()
        self._is_stopped = self._must_check = False
        self._log_size, self._log_due = 0, time.monotonic() + _LOG_SECONDS

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def check_with_temporal(self) -> None:
        """Temporal has cancelled this attempt.

        If the workflow still runs, only heartbeats were lost, so the build goes on.
        """
        self._must_check = True
        self._wake.set()

    def run(self) -> list[str]:
        """Run the job, and return the names of the documents whose requests it has served."""
        try:
            self._retry_while_down(self._read_job)
            assert self.job is not None
            log_as(self.job)
            if not (self.job.kind == "table" and self._retry_while_down(lambda: self._store.tables.get(self._key))):
                # A copy of an entry that another machine has deleted must not make the job look done.
                self._retry_while_down(lambda: self._store.entries.refresh_if_copied(self._key))
                self._run_here()
        except _UnwantedError:
            _log.info("The job %s is stopped here", self._key)
            self._cancel_here()
            raise job_error(
                Failure.of(UnavailableError("The job's worker was shut down. Retry.")), retry=True
            ) from None
        return self._documents

    def before_publishing(self) -> None:
        """Merge in the requests that have joined during the build, or cancel the local job if the farm's is
        cancelled.
        """
        before = self._documents
        try:
            self._read_job()
        except UnavailableError:  # The workflow runs the job again for any request that is missed here.
            return
        except _UnwantedError:
            self._cancel_here()
            return
        if self._documents != before:
            self._enqueue()

    def _run_here(self) -> None:
        with self._runner.listening(self._key, self._wake.set):
            self._enqueue()
            while job := self._runner.job(self._key):
                if job.error:
                    self._send_log(now=True)
                    self._read_steps()
                    raise job_error(job.error, retry=is_worth_repeating(job.error, self.steps))
                if self._is_stopped:
                    raise _UnwantedError
                if self._must_check or not job.is_active:
                    with suppress(UnavailableError):
                        self._require_running()
                if not job.is_active:  # The attempt of an earlier run has cancelled the local job.
                    self._enqueue()
                self._runner.adopt(self._key)
                self._read_steps()
                self._send_log()
                self._wake.wait(_TICK_SECONDS)
                self._wake.clear()

    def _enqueue(self) -> None:
        assert self.job is not None
        origin = {"actor": self.job.actor, "file_names": self.job.file_names}
        self._runner.enqueue(new_job(self.job.request, self.job.spec, self.job.miss).model_copy(update=origin))

    def _cancel_here(self) -> None:
        if job := self._runner.job(self._key):
            self._runner.cancel(job)

    def _require_running(self) -> list[str]:
        if not ((run := self._farm.run(self._key, self._run_id)) and run.is_active):
            raise _UnwantedError
        return run.documents

    def _read_job(self) -> None:
        if (documents := self._require_running()) != self._documents:
            if job := self._farm.documents.job(self._key, documents):
                self.job = job
            elif self.job is None:
                detail = "The job's document has gone from the bucket, or is from a newer trtcache. Send it again."
                raise job_error(Failure.of(UnavailableError(detail)))
            self._documents = documents

    def _retry_while_down(self, work: Callable[[], _Result]) -> _Result:
        """Repeat `work` while Temporal or the bucket is down, because no job should fail for that."""
        with suppress(UnavailableError):
            if not self._is_stopped:
                return retry(work, lambda error: isinstance(error, UnavailableError) and not self._is_stopped, _BACKOFF)
        raise _UnwantedError

    def _read_steps(self) -> None:
        with suppress(FileNotFoundError), self._store.jobs.events_path(self._key).open("rb") as events:
            self.steps = list({event.step: event for event in read_progress(events)}.values())

    def _send_log(self, *, now: bool = False) -> None:
        if now or time.monotonic() >= self._log_due:
            with suppress(OSError, UnavailableError):
                path = self._store.jobs.log_path(self._key)
                if path.stat().st_size != self._log_size:
                    self._farm.documents.put_log(self._key, self._run_id, log := path.read_bytes())
                    self._log_size = len(log)
            self._log_due = time.monotonic() + _LOG_SECONDS * max(1, self._log_size / 1e6)
