"""One worker's attempt at a job. It hands the job to this machine's own runner, and tells the farm how that goes."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from trtcache.errors import CacheFullError, UnavailableError
from trtcache.record import Failure, Progress
from trtcache.store.jobs import Job, read_progress
from trtcache_service import logs
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.workflows import job_error
from trtcache_service.jobs.interface import Runner
from trtcache_service.jobs.queueing import new_job

_Result = TypeVar("_Result")

_TICK_SECONDS = 0.25
_LOG_SECONDS = 1  # between two copies of a log, for each megabyte of it

_log = logging.getLogger(__name__)


class _UnwantedError(Exception):
    pass


def is_worth_repeating(failure: Failure, steps: list[Progress]) -> bool:
    """Only what is this worker's fault. A lack of room for the engine would cost a whole build at each attempt."""
    has_built = any(it.step in ("build", "publish") for it in steps)
    return failure.code == UnavailableError.code or (failure.code == CacheFullError.code and not has_built)


class Attempt:
    """Its methods block, but for `doubt` and `stop`."""

    def __init__(self, farm: Farm, runner: Runner, key: str, run_id: str) -> None:
        self.steps: list[Progress] = []
        self.job: Job | None = None  # as the farm has it
        self._farm, self._store, self._runner = farm, farm.store, runner
        self._key, self._run_id = key, run_id
        self._documents: list[str] = []
        self._wake = threading.Event()
        self._is_stopped = self._is_doubted = False
        self._log_size, self._log_due = 0, time.monotonic() + _LOG_SECONDS

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def doubt(self) -> None:
        """Temporal no longer counts on this attempt. If that is for missed heartbeats alone, the build goes on."""
        self._is_doubted = True
        self._wake.set()

    def run(self) -> list[str]:
        """Returns the documents whose wishes are now met."""
        try:
            self._retry_while_down(self._read_job)
            assert self.job is not None
            logs.context.set({"request_id": self.job.request_id, "key": self._key})
            if not (self.job.makes_table and self._retry_while_down(lambda: self._store.tables.get(self._key))):
                self._retry_while_down(self._renew_copies)
                self._run_here()
        except _UnwantedError:
            _log.info("The job %s is stopped here", self._key)
            self._cancel_here()
            raise job_error(
                Failure.of(UnavailableError("The job's worker was shut down. Retry.")), retry=True
            ) from None
        return self._documents

    def before_publishing(self) -> None:
        """Take in the requests that have joined meanwhile, and publish nothing of a job that was cancelled."""
        before = self._documents
        try:
            self._read_job()
        except UnavailableError:  # the workflow comes back for wishes that were missed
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
                if self._is_doubted or not job.is_active:
                    with suppress(UnavailableError):
                        self._require_running()
                if not job.is_active:  # an earlier run's attempt has cancelled it
                    self._enqueue()
                self._runner.adopt(self._key)
                self._read_steps()
                self._send_log()
                self._wake.wait(_TICK_SECONDS)
                self._wake.clear()

    def _renew_copies(self) -> None:
        """What another machine has deleted must not pass for done."""
        if any(self._store.layout.item(kind, self._key).exists() for kind in self._store.mirrored):
            self._store.look_again(self._key)

    def _enqueue(self) -> None:
        assert self.job is not None
        with self._store.locks.space(), self._store.locks.changing(self._key):
            self._runner.enqueue(new_job(self.job.request, self.job.spec, {}, self.job.miss))

    def _cancel_here(self) -> None:
        with self._store.locks.changing(self._key):
            if (job := self._runner.job(self._key)) and job.is_active:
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
        """No job fails because Temporal or the bucket is down."""
        while not self._is_stopped:
            with suppress(UnavailableError):
                return work()
            time.sleep(_TICK_SECONDS)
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
