"""A worker of the farm. It announces its targets and plugins, and takes jobs from the task queues that match them."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from temporalio import activity

from trtcache.store.job import EngineResult, Job, Result
from trtcache_service.jobs.farm.attempt import JobAttempt
from trtcache_service.jobs.farm.capabilities import CALIBRATION_QUEUE, WorkerCapabilities
from trtcache_service.jobs.farm.coordinator import HEARTBEAT, RECONNECT_SECONDS, Coordinator, own_run, pause
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.poller import QueuePoller
from trtcache_service.jobs.farm.workflows import RUN
from trtcache_service.jobs.interface import Runner

_SURVEY_SECONDS = 2  # TensorRT, the GPUs and the plugin directory are checked for changes this often.
_LEAVE_SECONDS = 3
_BUILDING, _CALIBRATING = "builds", "calibrations"

_log = logging.getLogger(__name__)


class FarmWorker:
    def __init__(
        self, farm: Farm, runner: Runner, offer: Callable[[], WorkerCapabilities] | None, *, calibrates: bool
    ) -> None:
        """`runner` is this machine's local runner.

        `offer` gives its capabilities, and is None if it only calibrates.
        """
        self._farm, self._runner = farm, runner
        self._roles: dict[str, Callable[[], WorkerCapabilities] | None] = {_BUILDING: offer} if offer else {}
        if calibrates:
            self._roles[_CALIBRATING] = None
        self._faults: dict[str, str | None] = dict.fromkeys(self._roles, "The worker is starting.")
        self._attempts: dict[JobAttempt, str] = {}
        self._threads = ThreadPoolExecutor(4 * farm.settings.max_builds, thread_name_prefix="attempt")
        self._stopping, self._is_aborted = asyncio.Event(), False
        self._running: tuple[Coordinator, Future[None]] | None = None

    @property
    def fault(self) -> str | None:
        """Why the worker is not taking all the jobs that it should, or None if it is."""
        return next(filter(None, self._faults.values()), None)

    def start(self) -> None:
        self._running = Coordinator(self._farm), self._farm.temporal.spawn(self._serve())

    def stop(self, seconds: float) -> None:
        """Take no more jobs, and give the running ones this long. Unfinished jobs go to other workers."""

        async def stop() -> None:
            self._stopping.set()
            await asyncio.sleep(seconds)
            self.abort()

        if self._running:
            self._farm.temporal.spawn(stop())
            with suppress(TimeoutError):
                self._running[1].result(seconds + _LEAVE_SECONDS)
            self._running[0].stop()
        self.abort()
        self._threads.shutdown()

    def abort(self) -> None:
        """Give the running jobs back to Temporal, and also any job that still arrives."""
        self._is_aborted = True
        for attempt in list(self._attempts):
            attempt.stop()

    def before_publishing(self, job: Job, result: Result) -> Result:
        for attempt, key in list(self._attempts.items()):
            if key == job.key:
                attempt.before_publishing()
                if attempt.job and isinstance(result, EngineResult) and (use := result.calibration):
                    table = self._farm.store.tables.get(
                        use.key
                    )  # A separate job may have made the table for this build.
                    was_there = use.cached and not (table and table.manifest.created_at > attempt.job.created_at)
                    result = replace(result, calibration=use.model_copy(update={"cached": was_there}))
        return result

    async def _serve(self) -> None:
        await asyncio.gather(*(self._serve_as(role, offer) for role, offer in self._roles.items()))

    async def _serve_as(self, role: str, describe_worker: Callable[[], WorkerCapabilities] | None) -> None:
        """Poll the queue for this worker's capabilities.

        If they change, running builds go on and the queue is switched.
        """
        farm, report = self._farm, partial(self._report, role)
        ending: dict[str, asyncio.Task[None]] = {}
        while not self._stopping.is_set():
            try:
                offer = await asyncio.to_thread(describe_worker) if describe_worker else None
                queue = offer.queue if offer else CALIBRATION_QUEUE
                if queue in ending:  # Temporal's client allows only one worker for each queue.
                    if not ending[queue].done():
                        report(f"The worker takes no {role} until those that it has from {queue} have ended.")
                    await ending.pop(queue)
                    continue
                if offer:
                    await asyncio.to_thread(farm.documents.announce, offer)
                poller = QueuePoller(await farm.temporal.client(), farm.settings, queue, self._run, report)
                try:
                    await poller.poll_until(self._await_change(describe_worker, queue))
                finally:
                    ending[queue] = asyncio.create_task(poller.end())
            except Exception as error:  # For example, the GPU has gone.
                report(f"The worker takes no {role}. {error}")
                await pause(self._stopping, RECONNECT_SECONDS)
        await asyncio.gather(*ending.values())

    async def _await_change(self, describe_worker: Callable[[], WorkerCapabilities] | None, queue: str) -> None:
        while not self._stopping.is_set():
            if describe_worker and (await asyncio.to_thread(describe_worker)).queue != queue:
                return
            await pause(self._stopping, _SURVEY_SECONDS)

    def _report(self, role: str, fault: str | None) -> None:
        if fault and fault != self._faults[role]:
            _log.warning("%s", fault)
        self._faults[role] = fault

    @activity.defn(name=RUN)
    async def _run(self) -> list[str]:
        key, run_id = own_run()
        attempt = JobAttempt(self._farm, self._runner, key, run_id)
        self._attempts[attempt] = key
        if self._is_aborted:
            attempt.stop()
        work = asyncio.wrap_future(self._threads.submit(attempt.run))
        try:
            while not work.done():
                try:
                    activity.heartbeat(attempt.steps)
                    await asyncio.wait([work], timeout=HEARTBEAT.total_seconds() / 2)
                except asyncio.CancelledError:
                    if (details := activity.cancellation_details()) and not details.worker_shutdown:
                        attempt.check_with_temporal()
                    else:
                        attempt.stop()
            return work.result()
        finally:
            del self._attempts[attempt]
