"""A worker of the farm: it announces what it has, and takes jobs from the task queues for that."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from temporalio import activity

from trtcache.store.jobs import Job
from trtcache_service.build.outcome import EngineResult, Result
from trtcache_service.jobs.farm.attempt import Attempt
from trtcache_service.jobs.farm.capabilities import CALIBRATION_QUEUE, WorkerCapabilities
from trtcache_service.jobs.farm.coordinator import HEARTBEAT, RECONNECT_SECONDS, Coordinator, own_run, pause
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.poller import QueuePoller
from trtcache_service.jobs.farm.workflows import RUN
from trtcache_service.jobs.interface import Runner

_SURVEY_SECONDS = 2  # between two looks at the TensorRT, the GPUs and the plugin directory
_LEAVE_SECONDS = 3
_BUILDING, _CALIBRATING = "builds", "calibrations"

_log = logging.getLogger(__name__)


class FarmWorker:
    def __init__(
        self, farm: Farm, runner: Runner, offer: Callable[[], WorkerCapabilities] | None, *, calibrates: bool
    ) -> None:
        """`runner` is this machine's own. A worker that builds nothing has no `offer`."""
        self._farm, self._runner = farm, runner
        self._roles: dict[str, Callable[[], WorkerCapabilities] | None] = {_BUILDING: offer} if offer else {}
        if calibrates:
            self._roles[_CALIBRATING] = None
        self._faults: dict[str, str | None] = dict.fromkeys(self._roles, "The worker is starting.")
        self._attempts: dict[Attempt, str] = {}
        self._threads = ThreadPoolExecutor(4 * farm.settings.max_builds, thread_name_prefix="attempt")
        self._stopping, self._is_broken_off = asyncio.Event(), False
        self._running: tuple[Coordinator, Future[None]] | None = None

    @property
    def fault(self) -> str | None:
        """Why it takes no jobs, or not all that it should."""
        return next(filter(None, self._faults.values()), None)

    def start(self) -> None:
        self._running = Coordinator(self._farm), self._farm.link.spawn(self._serve())

    def stop(self, seconds: float) -> None:
        """Take no more jobs, and give those that run this long. The rest go to other workers."""

        async def stop() -> None:
            self._stopping.set()
            await asyncio.sleep(seconds)
            self.break_off()

        if self._running:
            self._farm.link.spawn(stop())
            with suppress(TimeoutError):
                self._running[1].result(seconds + _LEAVE_SECONDS)
            self._running[0].stop()
        self.break_off()
        self._threads.shutdown()

    def break_off(self) -> None:
        """Hand back the jobs that run, and any that still come."""
        self._is_broken_off = True
        for attempt in list(self._attempts):
            attempt.stop()

    def before_publishing(self, job: Job, result: Result) -> Result:
        for attempt, key in list(self._attempts.items()):
            if key == job.spec.key:
                attempt.before_publishing()
                if attempt.job and isinstance(result, EngineResult) and (use := result.calibration):
                    table = self._farm.store.tables.get(use.key)  # a job of its own may have made it for this one
                    was_there = use.cached and not (table and table.manifest.created_at > attempt.job.created_at)
                    result = replace(result, calibration=use.model_copy(update={"cached": was_there}))
        return result

    async def _serve(self) -> None:
        await asyncio.gather(*(self._serve_as(role, offer) for role, offer in self._roles.items()))

    async def _serve_as(self, role: str, describe_worker: Callable[[], WorkerCapabilities] | None) -> None:
        """A new offer is served at once, while the builds that were begun under the old one go on."""
        farm, report = self._farm, partial(self._report, role)
        ending: dict[str, asyncio.Task[None]] = {}
        while not self._stopping.is_set():
            try:
                offer = await asyncio.to_thread(describe_worker) if describe_worker else None
                queue = offer.queue if offer else CALIBRATION_QUEUE
                if queue in ending:  # Temporal's client takes one worker for a queue
                    if not ending[queue].done():
                        report(f"The worker takes no {role} until those that it has from {queue} have ended.")
                    await ending.pop(queue)
                    continue
                if offer:
                    await asyncio.to_thread(farm.documents.announce, offer)
                shift = QueuePoller(await farm.link.client(), farm.settings, queue, self._run, report)
                try:
                    await shift.last_until(self._await_change(describe_worker, queue))
                finally:
                    ending[queue] = asyncio.create_task(shift.end())
            except Exception as error:  # as when the GPU has gone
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
        attempt = Attempt(self._farm, self._runner, key, run_id)
        self._attempts[attempt] = key
        if self._is_broken_off:
            attempt.stop()
        work = asyncio.wrap_future(self._threads.submit(attempt.run))
        try:
            while not work.done():
                try:
                    activity.heartbeat(attempt.steps)
                    await asyncio.wait([work], timeout=HEARTBEAT.total_seconds() / 2)
                except asyncio.CancelledError:
                    if (details := activity.cancellation_details()) and not details.worker_shutdown:
                        attempt.doubt()
                    else:
                        attempt.stop()
            return work.result()
        finally:
            del self._attempts[attempt]
