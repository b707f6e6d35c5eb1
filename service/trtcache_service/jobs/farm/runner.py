"""Running jobs on a farm. A key's job is the Temporal workflow with that id, so Temporal runs it only once."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from temporalio.service import RPCError

from trtcache.errors import UnavailableError
from trtcache.store.job import Job
from trtcache.store.kinds import LEFTOVER_SECONDS
from trtcache.store.store import PeriodicTasks
from trtcache_service.jobs.farm.coordinator import HEARTBEAT, Coordinator
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.job_copies import JobCopies
from trtcache_service.jobs.farm.registry import REFRESH_SECONDS
from trtcache_service.jobs.farm.runs import await_end
from trtcache_service.jobs.farm.tables import table_spec
from trtcache_service.jobs.queueing import current_caller, require_room

_POLLED_SECONDS = 0.1  # Callers that poll one job within this time share a call to Temporal.
_WATCHED_SECONDS = HEARTBEAT.total_seconds()  # Apart from its end, a job changes no faster than this.
_SWEEP_SECONDS = 30
_STRAY_SECONDS = 600  # A younger document that no workflow names may be about to be named by one.
_LOOKS_AT_ONCE = 8


class FarmRunner:
    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._store = farm.store
        self._copies = JobCopies(farm)
        self._coordinator: Coordinator | None = None
        self._is_draining = False
        self._mutex = threading.Lock()
        self._listeners: dict[str, tuple[Future[None], set[Callable[[], object]]]] = {}

    def start(self) -> PeriodicTasks:
        self._coordinator = Coordinator(self._farm)
        return {self._farm.registry.refresh: REFRESH_SECONDS, partial(self._sweep, thorough=True): _SWEEP_SECONDS}

    def job(self, key: str, may_lag: bool = False) -> Job | None:
        """A built engine needs no call to Temporal. During an outage, the job's last known state is returned."""
        store = self._store
        if not store.jobs.exists(key) and (entry := store.entries.manifest(key)) and entry.keeps_engine:
            return None
        lag = 0 if not may_lag else _WATCHED_SECONDS if self._is_watched(key) else _POLLED_SECONDS
        try:
            return self._copies.as_of(key, time.monotonic() - lag)
        except UnavailableError:
            job = store.jobs.get(key)
            if job or store.entries.manifest(key) or store.tables.get(key) or store.statistics.get(key):
                return job
            raise

    def state(self, key: str) -> Hashable:
        """Only Temporal knows whether a job has changed, so the state changes whenever it is time to ask again."""
        return time.monotonic() // (_WATCHED_SECONDS if self._is_watched(key) else _POLLED_SECONDS)

    def refresh(self, keys: Iterable[str] | None = None, may_lag: bool = False) -> None:
        if keys is None:
            with suppress(UnavailableError):  # The entries can still be listed.
                self._sweep(thorough=False)
        for key in keys or ():
            self.job(key, may_lag)

    def log_path(self, key: str) -> Path:
        """Until a build has a log of its own, this gives the log of its calibration."""
        path, documents = self._store.jobs.log_path(key), self._farm.documents
        if job := self.job(key):
            with suppress(UnavailableError, FileNotFoundError):  # The last copy, or the entry's log, is used then.
                log = documents.log(key, job.id)
                if log is None and (table := table_spec(job.spec)) and (run := self._farm.run(table.key)):
                    log = documents.log(table.key, run.id)
                if log:
                    self._store.jobs.replace_log(job, log)
        return path

    def check_queue(self, key: str) -> None:
        """The limit is for the whole farm. Nodes that check at the same moment can each admit one job too many."""
        limit = self._farm.settings.max_queue
        if (job := self._store.jobs.get(key)) and job.is_active:
            return
        # Every job has a document, so their number shows cheaply that neither the limit nor a caller's share is near.
        if len(self._farm.documents.ages()) >= (limit // 2 if current_caller() else limit):
            self._sweep(thorough=False)
            require_room(key, self._store.jobs.active(), limit)

    def enqueue(self, new: Job) -> Job:
        asked_at = time.monotonic()
        return self._copies.put(*self._farm.submit(new), asked_at)

    def cancel(self, job: Job) -> None:
        self._farm.terminate(job.key, job.id)
        self._copies.update(job.key)

    def forget(self, job: Job) -> None:
        """Remove the job's documents, because Temporal deletes a workflow only after its retention period."""
        if run := self._farm.run(job.key, job.id):
            self._farm.documents.remove(job.key, run.files)
        self._copies.remove(job.key, job.id)

    def adopt(self, key: str) -> None:
        """Do nothing, because Temporal itself gives a dead worker's job to another worker."""

    @contextmanager
    def listening(self, key: str, on_end: Callable[[], object]) -> Iterator[None]:
        if not ((run := self._copies.last_run(key)) and run.is_active):
            yield
            return
        with self._mutex:
            watch, listeners = self._listeners.get(key, (None, set()))
            if watch is None or watch.done():
                watch = self._farm.temporal.spawn(self._tell_end(key, listeners))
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
        """The jobs go on without this node, and any other node can answer for them."""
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
        with suppress(RPCError, UnavailableError):  # The listeners also poll.
            await await_end(await self._farm.temporal.client(), key)
            await asyncio.to_thread(self._copies.expire, key)
            with self._mutex:
                for on_end in listeners:
                    on_end()

    def _sweep(self, *, thorough: bool) -> None:
        """Copy every job to this node, and remove the documents that are no longer needed.

        Keys come from the bucket, since Temporal's listings lag, and show each failed run that a key ever had.
        """
        ages = self._farm.documents.ages()

        def look(key: str) -> None:
            documents, run = ages.get(key, {}), self._copies.last_run(key)
            if not thorough and run and not run.is_active and set() < documents.keys() <= set(run.files):
                return  # The job has ended, and a new run would have added a document.
            run, _ = self._copies.update(key)
            named = run.files if run else []
            lifetime = (
                float("inf") if run and run.is_active else -1 if run and run.status == "done" else LEFTOVER_SECONDS
            )
            old = [name for name, age in documents.items() if age > (lifetime if name in named else _STRAY_SECONDS)]
            self._farm.documents.remove(key, old)

        with ThreadPoolExecutor(_LOOKS_AT_ONCE, thread_name_prefix="sweep") as pool:
            list(pool.map(look, ages.keys() | self._copies.keys()))
