"""Running jobs on this machine.

A job waits in the store until some process has a free slot and claims it. A server takes any job that it can run, so
servers on one directory share the queue. A command takes only the jobs that it was asked about.
"""

import logging
import math
import multiprocessing
import socket
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from trtcache.errors import BuilderCrashedError, TrtcacheError, UnavailableError
from trtcache.record import Failure
from trtcache.store.job import Job, Result
from trtcache.store.outage import BucketDownError, retry_while_down
from trtcache.store.store import PeriodicTasks, Store
from trtcache.support.durable import disk_error
from trtcache_service.build.process.fork_server import start_fork_server
from trtcache_service.jobs.local.builders import LocalBuilders
from trtcache_service.jobs.local.supervise import run_in_worker
from trtcache_service.jobs.queueing import log_as, require_room
from trtcache_service.settings import Settings

_POLL_SECONDS = 0.25  # This is how soon an idle server notices a job that another process has queued.
_SHARE_SECONDS = 1
_log = logging.getLogger(__name__)

# A step between a worker's result and its publishing. It gets the job, the result and the worker's folder.
CompleteResult = Callable[[Job, Result, Path], Result]


class LocalRunner:
    def __init__(self, store: Store, builders: LocalBuilders, settings: Settings, complete: CompleteResult) -> None:
        self._store = store
        self._builders = builders
        self._settings = settings
        self._complete = complete
        self._pool = ThreadPoolExecutor(settings.max_builds, thread_name_prefix="build")
        self._mutex = threading.Lock()
        self._dispatcher: threading.Thread | None = None
        self._wake = threading.Event()
        self._takes_any_job = False
        self._stop_at = math.inf  # While draining, running builds are stopped at this time.
        self._adopted: set[str] = set()
        self._accepted: dict[str, Callable[[], None]] = {}  # Each key has the function that ends its standby.
        self._running: set[str] = set()
        self._listeners: dict[str, set[Callable[[], object]]] = {}

    def start(self) -> PeriodicTasks:
        start_fork_server()
        try:
            self._builders.targets()
        except UnavailableError as error:  # The engines that exist can still be served.
            _log.error("Builds are refused: %s", error.detail)
        self._takes_any_job = True
        self._wake_dispatcher()
        return {self._store.jobs.write_failures: 5}

    def job(self, key: str, may_lag: bool = False) -> Job | None:
        return self._store.jobs.get(key)

    def refresh(self, keys: Iterable[str] | None = None, may_lag: bool = False) -> None:
        """The store is always up to date, because it is where these jobs are kept."""

    def state(self, key: str) -> Hashable:
        return self._store.jobs.state(key)

    def log_path(self, key: str) -> Path:
        return self._store.jobs.log_path(key)

    def check_queue(self, key: str) -> None:
        require_room(key, self._store.jobs.active(), self._settings.max_queue)

    def enqueue(self, new: Job) -> Job:
        job = self._store.jobs.add_or_join(new)
        end_standby = self._store.jobs.stand_by(job.key)
        with self._mutex:
            self._accepted.get(job.key, lambda: None)()
            self._accepted[job.key] = end_standby
        self._wake_dispatcher()
        return job

    def cancel(self, job: Job) -> None:
        self._store.jobs.cancel(job)

    def forget(self, job: Job) -> None:
        self._store.jobs.remove(job.key, job.id)

    def adopt(self, key: str) -> None:
        if not self._takes_any_job and key not in self._adopted:
            self._adopted.add(key)
            self._wake_dispatcher()

    @contextmanager
    def listening(self, key: str, on_end: Callable[[], object]) -> Iterator[None]:
        """Only the jobs that this process runs are announced."""
        with self._mutex:
            self._listeners.setdefault(key, set()).add(on_end)
        try:
            yield
        finally:
            with self._mutex:
                self._listeners[key].discard(on_end)
                if not self._listeners[key]:
                    del self._listeners[key]

    @property
    def is_draining(self) -> bool:
        return self._stop_at < math.inf

    def is_worth_waiting_for(self, key: str) -> bool:
        return not self.is_draining or (key in self._running and time.monotonic() < self._stop_at)

    def drain(self, seconds: float) -> None:
        """The jobs that do not finish stay in the store, for the next process."""
        self._stop_at = min(self._stop_at, time.monotonic() + seconds)

    def close(self) -> None:
        if not self.is_draining:
            self.drain(0)
        self._wake.set()
        if self._dispatcher:
            self._dispatcher.join()
        self._pool.shutdown()
        while self._accepted:
            self._accepted.popitem()[1]()

    def _wake_dispatcher(self) -> None:
        with self._mutex:
            if self._dispatcher is None and not self.is_draining:
                self._dispatcher = threading.Thread(target=self._dispatch, name="dispatcher", daemon=True)
                self._dispatcher.start()
        self._wake.set()

    def _dispatch(self) -> None:
        while not self.is_draining:
            self._wake.clear()
            try:
                while len(self._running) < self._settings.max_builds and (claimed := self._claim_next()):
                    self._pool.submit(self._run_claimed, *claimed)
            except Exception:
                _log.exception("The queue cannot be read, and will be tried again")
                time.sleep(1)
            self._wake.wait(_POLL_SECONDS)

    def _claim_next(self, only: str | None = None) -> tuple[Job, ExitStack] | None:
        """Claim the first waiting job that this process should run. Closing the stack gives up the claim."""
        with ExitStack() as claim:
            if self.is_draining or not take_build_slot(self._settings.max_total_builds, claim):
                return None
            for job in self._waiting_jobs():
                if only in (None, job.key) and self._should_run(job) and (release := self._try_claim(job)):
                    claim.callback(self._running.discard, job.key)
                    claim.callback(release)
                    self._running.add(job.key)
                    return job, claim.pop_all()
        return None

    def _try_claim(self, job: Job) -> Callable[[], None] | None:
        try:
            return self._store.jobs.claim(job.key)
        except OSError as error:
            if job.status != "queued":  # Another process may be running it.
                raise
            self._fail(job, error)
            return None

    def _waiting_jobs(self) -> list[Job]:
        """The active jobs that this process is not running. What it has noted about ended jobs is dropped."""
        accepted, adopted = dict(self._accepted), set(self._adopted)
        queue = self._store.jobs.queue() if self._takes_any_job or accepted or adopted else []
        active = {job.key for job in queue}
        self._adopted -= adopted - active
        with self._mutex:
            for key in accepted.keys() - active:
                if self._accepted.get(key) is accepted[key]:  # Otherwise the key has got a new job meanwhile.
                    self._accepted.pop(key)()
        return [job for job in queue if job.key not in self._running]

    def _should_run(self, job: Job) -> bool:
        if job.key in self._accepted:
            return True
        if not (self._takes_any_job or job.key in self._adopted):
            return False
        # A job that no living process can run is taken too, so that it fails with the reason and does not wait for
        # ever.
        return self._builders.can_run(job) or not self._store.jobs.has_standby(job.key)

    def _run_claimed(self, job: Job, claim: ExitStack) -> None:
        log_as(job)
        try:
            with claim:
                try:
                    self._run(job)
                except BucketDownError:  # The outage has outlasted the time in which the job was wanted here.
                    pass
                except Exception as error:
                    self._fail(job, error)
        except Exception:  # The disk is failing. The job is claimed again when it has recovered.
            _log.exception("The job %s is given up for now", job.key)
        with self._mutex:
            listeners = list(self._listeners.get(job.key, ()))
        for on_end in listeners:
            on_end()
        self._wake.set()

    def _run(self, job: Job) -> None:
        store, jobs, publisher = self._store, self._store.jobs, self._store.publisher

        def is_wanted() -> bool:
            return time.monotonic() < self._stop_at and jobs.current(job) is not None

        if not retry_while_down(lambda: publisher.start(job), is_wanted):
            return
        job = jobs.current(job) or job  # Other requests may have joined it while it waited.
        retry_while_down(lambda: publisher.fetch_inputs(jobs.current(job) or job), is_wanted)
        entry = retry_while_down(lambda: store.entries.manifest(job.key), is_wanted) if job.kind == "engine" else None
        builds_engine = job.kind == "engine" and not (entry and entry.keeps_engine)
        _log.info("Building %s" if builds_engine else "Running %s, which builds no engine", job.key)
        store.usage.count("builds" if builds_engine else "other_jobs")
        with store.temporary_folder() as folder:
            with self._sharing_results(job):
                result = run_in_worker(self._settings, job, folder, is_wanted=is_wanted)
            retry_while_down(lambda: publisher.share_results(jobs.current(job) or job), is_wanted)
            if isinstance(result, Failure) and result.code == BuilderCrashedError.code and self.is_draining:
                return  # A service manager may have killed the worker, which is no fault of the job.
            if isinstance(result, Failure) and result.code == UnavailableError.code:
                # The worker may have computed another key, because what this process remembers is out of date.
                self._builders.forget()
                store.summaries.forget(job.request)
            if result is not None and (current := jobs.current(job)):
                completed = retry_while_down(partial(self._complete, current, result, folder), is_wanted)
                retry_while_down(lambda: publisher.finish(job, completed, folder), is_wanted)
        store.trim(sparing=job.key)

    @contextmanager
    def _sharing_results(self, job: Job) -> Iterator[None]:
        """Send a job's calibration table to the bucket while its build goes on, so that other nodes can use it."""
        if self._settings.bucket is None:
            yield
            return
        ended = threading.Event()

        def share() -> None:
            while not ended.wait(_SHARE_SECONDS):
                with suppress(TrtcacheError, OSError):  # The results are sent once more when the worker has ended.
                    self._store.publisher.share_results(job)

        (thread := threading.Thread(target=share, name="share", daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _fail(self, job: Job, error: Exception) -> None:
        traceback = None if isinstance(error, TrtcacheError) else error
        _log.error("Build %s could not be run or published: %s", job.key, error, exc_info=traceback)
        if isinstance(error, OSError):
            error = disk_error(error)
        if not isinstance(error, TrtcacheError):
            error = UnavailableError(f"The job could not be run: {error!r}. See the service's log.")
        self._store.publisher.fail(job, Failure.of(error))


def take_build_slot(limit: int | None, claim: ExitStack) -> bool:
    """Take one of the `limit` slots that all processes of a server share, until `claim` is closed.

    A slot is an abstract Unix socket name. The kernel frees it when its process dies, and it leaves no file behind.
    """
    server = (multiprocessing.parent_process() or multiprocessing.current_process()).pid
    namespace = limit and Path("/proc/self/ns/pid").stat().st_ino  # Containers can share a network, but not pids.
    for number in range(limit or 0):
        slot = socket.socket(socket.AF_UNIX)
        try:
            slot.bind(f"\0trtcache-build-slot-{namespace}-{server}-{number}")
        except OSError:
            slot.close()
        else:
            claim.enter_context(slot)
            return True
    return limit is None
