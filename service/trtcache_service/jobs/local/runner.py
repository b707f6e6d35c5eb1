"""Single flight: one job for each key, run by whichever process holds that key's lock.

A job's file says what should happen, and its lock says who sees to it. So an active job whose lock is free
has lost its process, and anyone who notices takes it over.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from trtcache.errors import BuilderCrashedError, TrtcacheError, UnavailableError
from trtcache.record import Failure
from trtcache.store import durable
from trtcache.store.entries import keeps_engine
from trtcache.store.jobs import Job
from trtcache.store.layout import engine_name
from trtcache.store.outage import BucketDownError, retry_while_down
from trtcache.store.scratch import size_of
from trtcache.store.store import Store
from trtcache_service import logs
from trtcache_service.build.host.targets import Host
from trtcache_service.build.outcome import AlreadyStored, EngineResult, PartitionResult, Result
from trtcache_service.build.process.fork_server import start_fork_server
from trtcache_service.jobs.interface import Chores
from trtcache_service.jobs.local.supervise import run_in_worker
from trtcache_service.jobs.publish import publish_outcome, record_failure, reuse_entry
from trtcache_service.jobs.queueing import join, require_room
from trtcache_service.settings import Settings

_SHARE_SECONDS = 1

_log = logging.getLogger(__name__)


class LocalRunner:
    def __init__(
        self, store: Store, host: Host, settings: Settings, complete: Callable[[Job, Result, Path], Result]
    ) -> None:
        """`complete` is given each worker's result and folder before they are published, with no lock held."""
        self._complete = complete
        self._store = store
        self._host = host
        self._settings = settings
        self._pool = ThreadPoolExecutor(settings.max_builds, thread_name_prefix="build")
        self._stop_at = math.inf  # while draining, when the builds that run are broken off
        self._running: set[str] = set()
        self._owned: set[str] = set()
        self._listeners: set[tuple[str, Callable[[], object]]] = set()
        self._unrecorded: dict[str, Job] = {}  # failures that the disk would not take

    def start(self) -> Chores:
        start_fork_server()
        try:
            self._host.targets()
        except UnavailableError as error:  # /readyz says so too, and what is built can still be fetched
            _log.error("Builds are refused: %s", error.detail)
        return {}

    def job(self, key: str, may_lag: bool = False) -> Job | None:
        job = self._store.jobs.get(key)
        failed = self._unrecorded.get(key)
        return failed if job and failed and failed.id == job.id else job

    def engine_job(self, key: str, may_lag: bool = False) -> Job | None:
        job = self.job(key, may_lag)
        return job if job and job.makes_engine else None

    def refresh(self, keys: Iterable[str] | None = None, may_lag: bool = False) -> None:
        """Here the files are the jobs."""

    def log_path(self, key: str) -> Path:
        return self._store.jobs.log_path(key)

    def check_queue(self, key: str) -> None:
        require_room(key, {job.spec.key for job in self._store.jobs.all() if job.is_active}, self._settings.max_queue)

    def enqueue(self, new: Job) -> Job:
        key = new.spec.key
        job = self.job(key)
        if job is None or not job.is_active:
            job = self._store.jobs.create(new, in_place_of=job)
            self._unrecorded.pop(key, None)
        if (joined := join(job, new)) != job:
            job = self._store.jobs.update(joined)
        self._own(key)
        return job

    def cancel(self, job: Job) -> None:
        self._store.jobs.update(job, status="cancelled")

    def forget(self, job: Job) -> None:
        self._store.jobs.remove(job.spec.key)

    def adopt(self, key: str) -> None:
        """Take the key's job over if its process is gone, or record its failure if the disk now takes that."""
        if key not in self._owned:
            with self._store.locks.changing(key):
                if (job := self.job(key)) and job.is_active:
                    self._own(key)
                elif failed := self._unrecorded.get(key):
                    with suppress(OSError):
                        if job is failed:
                            self._store.jobs.update(failed)
                        del self._unrecorded[key]

    @contextmanager
    def listening(self, key: str, on_end: Callable[[], object]) -> Iterator[None]:
        """Calls `on_end` from another thread when this process ends a job of the key. Other processes' are polled."""
        self._listeners.add((key, on_end))
        try:
            yield
        finally:
            self._listeners.discard((key, on_end))

    @property
    def is_draining(self) -> bool:
        return self._stop_at < math.inf

    def is_worth_waiting_for(self, key: str) -> bool:
        return not self.is_draining or (key in self._running and time.monotonic() < self._stop_at)

    def drain(self, seconds: float) -> None:
        """Start no more builds, and give those that run this long. The rest stay on disk, for the next process."""
        self._stop_at = min(self._stop_at, time.monotonic() + seconds)

    def close(self) -> None:
        if not self.is_draining:
            self.drain(0)
        self._pool.shutdown()

    def _own(self, key: str) -> None:
        if key in self._owned or self.is_draining or (ownership := self._store.locks.try_own_job(key)) is None:
            return
        self._owned.add(key)
        self._pool.submit(self._drive, key, ownership)

    def _drive(self, key: str, ownership: int) -> None:
        try:
            # A loop, as the key can get a new job while a cancelled one is being stopped.
            while job := self._next_job(key, ownership):
                logs.context.set({"request_id": job.request_id, "key": key})
                self._running.add(key)
                try:
                    self._run(job)
                except BucketDownError:  # it was sat out for as long as the job was wanted here
                    pass
                except Exception as error:
                    self._fail(job, error)
                self._announce_end(key)
        except Exception:  # the disk fails; the job is taken over once it is well again
            _log.exception("The job %s is let go", key)
            if key in self._owned:
                self._let_go(key, ownership)

    def _next_job(self, key: str, ownership: int) -> Job | None:
        with self._store.locks.changing(key):
            if not self.is_draining and (job := self.job(key)) and job.is_active:
                return job
            self._let_go(key, ownership)
            return None

    def _let_go(self, key: str, ownership: int) -> None:
        self._owned.discard(key)
        self._running.discard(key)
        with suppress(OSError):
            self._store.locks.disown_job(key, ownership)

    def _announce_end(self, key: str) -> None:
        for listened_key, on_end in list(self._listeners):
            if listened_key == key:
                on_end()

    def _run(self, job: Job) -> None:
        store, key = self._store, job.spec.key

        def is_wanted() -> bool:
            return time.monotonic() < self._stop_at and self._current(job) is not None

        if not retry_while_down(lambda: self._begin(job), is_wanted):
            return
        retry_while_down(lambda: store.fetch_inputs(self._current(job) or job), is_wanted)
        if job.makes_engine and not (
            (entry := retry_while_down(lambda: store.entries.manifest(key), is_wanted)) and keeps_engine(entry)
        ):
            _log.info("Building %s", key)
            store.usage.count("builds")
        else:
            _log.info("Running %s, which builds no engine", key)
            store.usage.count("other_jobs")
        with durable.private_folder(store.layout) as folder:
            with self._sharing_results(job):
                result = run_in_worker(self._settings, job, folder, is_wanted=is_wanted)
            retry_while_down(lambda: store.share_results(self._current(job) or job), is_wanted)
            if self.is_draining and isinstance(result, Failure) and result.code == BuilderCrashedError.code:
                return  # a service manager may have killed it, and that is no fault of the job's
            if result is not None and (current := self._current(job)):
                completed = retry_while_down(partial(self._complete, current, result, folder), is_wanted)
                retry_while_down(lambda: self._finish(job, completed, folder), is_wanted)
        store.space.trim(sparing=key)

    def _begin(self, job: Job) -> bool:
        """False if there is nothing left for a worker to do."""
        key = job.spec.key
        with self._store.locks.changing(key):
            if not (current := self._current(job)) or reuse_entry(self._store, key, current.request.options):
                return False
            self._store.jobs.update(current, status="building")
            return True

    @contextmanager
    def _sharing_results(self, job: Job) -> Iterator[None]:
        """A table reaches the bucket while the build goes on. In a thread, so that the worker stays watched."""
        if self._settings.bucket is None:
            yield
            return
        ended = threading.Event()

        def share() -> None:
            while not ended.wait(_SHARE_SECONDS):
                with suppress(TrtcacheError, OSError):  # it is done once more at the end
                    self._store.share_results(job)

        (thread := threading.Thread(target=share, name="share", daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _finish(self, job: Job, result: Result, folder: Path) -> None:
        key = job.spec.key
        if isinstance(result, PartitionResult):
            self._store.send_ahead(key, folder, result.files)
        elif (
            isinstance(result, EngineResult)
            and (current := self._current(job))
            and current.request.options.use_static_engine
        ):
            self._store.send_ahead(key, folder, {engine_name(key): result.engine})
        with self._room_for(job, result, folder), self._store.locks.changing(key):
            if current := self._current(job):
                self._settle(current, result, folder)

    @contextmanager
    def _room_for(self, job: Job, result: Result | None, folder: Path) -> Iterator[None]:
        if isinstance(result, Failure):
            with self._store.locks.space():  # its uploads may be dropped, but not under a job that is being accepted
                yield
            return
        if not isinstance(result, EngineResult | PartitionResult) or not (current := self._current(job)):
            yield
            return
        size = size_of(folder) + size_of(self._store.layout.job(job.spec.key))
        if isinstance(result, EngineResult):
            size += len(str(result.info)) - (0 if current.request.options.use_static_engine else result.engine.size)
        claim = self._store.space.claim(size, "an engine", finishing=job.spec.key)
        try:
            yield
        finally:
            claim.unlink(missing_ok=True)

    def _settle(self, job: Job, result: Result, folder: Path) -> None:
        if isinstance(result, EngineResult | PartitionResult):
            publish_outcome(self._store, job, result, folder)
            self._store.usage.count("build_seconds", result.seconds)
            _log.info("Built %s in %.1f s", job.spec.key, result.seconds)
            return
        if isinstance(result, AlreadyStored):
            if job.makes_engine:
                reuse_entry(self._store, job.spec.key, job.request.options)
            else:
                self._store.jobs.remove(job.spec.key)
            return
        if result.code == UnavailableError.code:
            # The worker may have come to another key than this process did from what it remembers.
            self._host.forget()
            self._store.summaries.forget(job.request)
        record_failure(self._store, job, result)
        _log.info("Build %s failed with %s", job.spec.key, result.code)

    def _fail(self, job: Job, error: Exception) -> None:
        traceback = None if isinstance(error, TrtcacheError) else error
        _log.error("Build %s could not be run or published: %s", job.spec.key, error, exc_info=traceback)
        if isinstance(error, OSError):
            failure = Failure.of(durable.disk_error(error))
        elif isinstance(error, TrtcacheError):
            failure = Failure.of(error)
        else:
            failure = Failure.of(UnavailableError(f"The job could not be run: {error!r}. See the service's log."))
        try:
            with self._store.locks.changing(job.spec.key):
                if not (current := self._current(job)):
                    return
                if (entry := self._store.whole_entry(job.spec.key)) and keeps_engine(entry):
                    # The fault came after the rename, so there may be nothing to report.
                    with suppress(OSError, BucketDownError):
                        if reuse_entry(self._store, job.spec.key, current.request.options):
                            return
                record_failure(self._store, current, failure)
        except (OSError, BucketDownError):
            self._unrecorded[job.spec.key] = job.model_copy(update={"status": "failed", "error": failure})

    def _current(self, job: Job) -> Job | None:
        """The job as it is now, unless it was cancelled or replaced."""
        current = self.job(job.spec.key)
        return current if current and current.id == job.id and current.is_active else None
