"""Single flight across machines: a key's job is the workflow with that id."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from temporalio.service import RPCError

from trtcache.errors import UnavailableError
from trtcache.store import durable
from trtcache.store.entries import keeps_engine
from trtcache.store.jobs import Job
from trtcache.store.removal import LEFTOVER_SECONDS
from trtcache_service.jobs.farm.coordinator import HEARTBEAT, Coordinator
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.job_copies import Mirror
from trtcache_service.jobs.farm.registry import REFRESH_SECONDS
from trtcache_service.jobs.farm.runs import await_end
from trtcache_service.jobs.farm.tables import table_spec
from trtcache_service.jobs.interface import Chores
from trtcache_service.jobs.queueing import require_room

_POLLED_SECONDS = 0.1  # so that all who poll one job share a call to Temporal
_WATCHED_SECONDS = HEARTBEAT.total_seconds()  # where a job's end is told, nothing else changes sooner
_SWEEP_SECONDS = 30
_STRAY_SECONDS = 600  # a younger document that no workflow names may be on its way to one
_LOOKS_AT_ONCE = 8


class FarmRunner:
    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._store = farm.store
        self._mirror = Mirror(farm)
        self._coordinator: Coordinator | None = None
        self._is_draining = False
        self._mutex = threading.Lock()
        self._listeners: dict[str, tuple[Future[None], set[Callable[[], object]]]] = {}

    def start(self) -> Chores:
        self._coordinator = Coordinator(self._farm)
        return {self._farm.roster.refresh: REFRESH_SECONDS, partial(self._sweep, thorough=True): _SWEEP_SECONDS}

    def job(self, key: str, may_lag: bool = False) -> Job | None:
        """While Temporal or the bucket is down, what was last known. An engine that is there takes no call."""
        store = self._store
        if not store.layout.job(key).exists() and (entry := store.entries.manifest(key)) and keeps_engine(entry):
            return None
        lag = 0 if not may_lag else _WATCHED_SECONDS if self._is_watched(key) else _POLLED_SECONDS
        try:
            return self._mirror.as_of(key, time.monotonic() - lag)
        except UnavailableError:
            job = store.jobs.get(key)
            if job or store.entries.manifest(key) or store.tables.get(key) or store.statistics.get(key):
                return job
            raise

    def engine_job(self, key: str, may_lag: bool = False) -> Job | None:
        job = self.job(key, may_lag)
        return job if job and job.makes_engine else None

    def refresh(self, keys: Iterable[str] | None = None, may_lag: bool = False) -> None:
        if keys is None:
            with suppress(UnavailableError):  # entries can still be listed
                self._sweep(thorough=False)
        for key in keys or ():
            self.job(key, may_lag)

    def log_path(self, key: str) -> Path:
        """Until a build has a log, it shows that of its calibration."""
        path, documents = self._store.jobs.log_path(key), self._farm.documents
        if job := self.job(key):
            with suppress(UnavailableError, FileNotFoundError):  # then the last copy serves, or the entry's
                log = documents.log(key, job.id)
                if log is None and (table := table_spec(job.spec)) and (run := self._farm.run(table.key)):
                    log = documents.log(table.key, run.id)
                with self._store.locks.changing(key):
                    if log and (copy := self._store.jobs.get(key)) and copy.id == job.id:
                        durable.write_file(self._store.layout, path, log)
        return path

    def check_queue(self, key: str) -> None:
        """Of the whole farm. Nodes that ask at the same moment can each let one more in."""
        limit = self._farm.settings.max_queue
        if (job := self._store.jobs.get(key)) and job.is_active:
            return
        if len(self._farm.documents.ages()) >= limit:  # no job is without a document
            self._sweep(thorough=False)
            require_room(key, {job.spec.key for job in self._store.jobs.all() if job.is_active}, limit)

    def enqueue(self, new: Job) -> Job:
        asked_at = time.monotonic()
        return self._mirror.put(*self._farm.submit(new), asked_at)

    def cancel(self, job: Job) -> None:
        self._farm.terminate(job.spec.key, job.id)
        self._mirror.update(job.spec.key)

    def forget(self, job: Job) -> None:
        """Temporal deletes a workflow only in its own time, so it is the documents that go."""
        if run := self._farm.run(job.spec.key, job.id):
            self._farm.documents.remove(job.spec.key, run.files)
        self._mirror.remove(job.spec.key)

    def adopt(self, key: str) -> None:
        """Temporal does that."""

    @contextmanager
    def listening(self, key: str, on_end: Callable[[], object]) -> Iterator[None]:
        if not ((run := self._mirror.last_run(key)) and run.is_active):
            yield
            return
        with self._mutex:
            watch, listeners = self._listeners.get(key, (None, set()))
            if watch is None or watch.done():
                watch = self._farm.link.spawn(self._tell_end(key, listeners))
            listeners.add(on_end)
            self._listeners[key] = watch, listeners
        try:
            yield
        finally:
            with self._mutex:
                listeners.discard(on_end)
                if not listeners:
                    self._listeners.pop(key)[0].cancel()

    @property
    def is_draining(self) -> bool:
        return self._is_draining

    def is_worth_waiting_for(self, key: str) -> bool:
        return not self._is_draining

    def drain(self, seconds: float) -> None:
        """Jobs go on without this node, and any other can be asked about them."""
        self._is_draining = True

    def close(self) -> None:
        self._is_draining = True
        if self._coordinator:
            self._coordinator.stop()
        self._farm.close()

    def _is_watched(self, key: str) -> bool:
        watch, _ = self._listeners.get(key, (None, None))
        return watch is not None and not watch.done()

    async def _tell_end(self, key: str, listeners: set[Callable[[], object]]) -> None:
        with suppress(RPCError, UnavailableError):  # the listeners poll too
            await await_end(await self._farm.link.client(), key)
            await asyncio.to_thread(self._mirror.expire, key)
            with self._mutex:
                for on_end in listeners:
                    on_end()

    def _sweep(self, *, thorough: bool) -> None:
        """Copy every job, and remove the documents that are done with.

        Keys come from the bucket, since Temporal's listings lag, and show each failed run that a key ever had.
        """
        ages = self._farm.documents.ages()

        def look(key: str) -> None:
            documents, run = ages.get(key, {}), self._mirror.last_run(key)
            if not thorough and run and not run.is_active and set() < documents.keys() <= set(run.files):
                return  # another attempt would have brought another document
            run, _ = self._mirror.update(key)
            named = run.files if run else []
            lifetime = (
                float("inf") if run and run.is_active else -1 if run and run.status == "done" else LEFTOVER_SECONDS
            )
            old = [name for name, age in documents.items() if age > (lifetime if name in named else _STRAY_SECONDS)]
            self._farm.documents.remove(key, old)

        with ThreadPoolExecutor(_LOOKS_AT_ONCE, thread_name_prefix="sweep") as pool:
            list(pool.map(look, ages.keys() | self._mirror.keys()))
