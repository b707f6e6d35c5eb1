"""Running the code of the workflows. That is light work, so every API node and every worker does a share of it."""

import asyncio
import logging
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from trtcache.record import Progress
from trtcache_service.jobs.farm.capabilities import Requirements
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.runs import await_end, describe
from trtcache_service.jobs.farm.tables import table_spec
from trtcache_service.jobs.farm.workflows import (
    AWAIT_TABLE,
    ROUTE,
    WORKFLOW_QUEUE,
    JobWorkflow,
    PresenceWorkflow,
    job_error,
)
from trtcache_service.jobs.queueing import new_job

HEARTBEAT = timedelta(seconds=0.5)  # Progress and cancellations travel with the heartbeats.
RECONNECT_SECONDS = 2

_log = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._stopping = asyncio.Event()
        self._running = farm.temporal.spawn(self._run())

    def stop(self) -> None:
        async def stop() -> None:
            self._stopping.set()

        self._farm.temporal.spawn(stop())
        with suppress(TimeoutError):  # A clean shutdown is impossible while Temporal is down.
            self._running.result(RECONNECT_SECONDS)

    async def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                await run_until(self._worker(await self._farm.temporal.client()), self._stopping)
            except Exception as error:
                _log.warning("Workflows are not being run here, and that will be tried again: %s", error)
                await pause(self._stopping, RECONNECT_SECONDS)

    def _worker(self, client: Client) -> Worker:
        return Worker(
            client,
            task_queue=WORKFLOW_QUEUE,
            workflows=[JobWorkflow, PresenceWorkflow],
            activities=[self._route, self._await_table],
            workflow_runner=UnsandboxedWorkflowRunner(),  # The sandbox would import trtcache for each job.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),  # A dead process delays a workflow this long.
            max_concurrent_activities=self._farm.settings.max_queue,
            max_heartbeat_throttle_interval=HEARTBEAT,
        )

    @activity.defn(name=ROUTE)
    async def _route(self, needs: Requirements, preferred: str | None) -> str | None:
        key, run_id = own_run()

        def has_begun() -> bool:
            return (run := self._farm.run(key, run_id)) is None or run.status != "queued"

        return await asyncio.to_thread(self._farm.registry.route, needs, preferred, has_begun)

    @activity.defn(name=AWAIT_TABLE)
    async def _await_table(self) -> None:
        """Wait for a build's calibration job. That cannot be a child workflow, because many builds share it."""
        steps: list[Progress] = []
        waiting = asyncio.create_task(self._follow_table(*own_run(), steps))
        try:
            while not waiting.done():
                activity.heartbeat(steps.copy())
                await asyncio.wait([waiting], timeout=HEARTBEAT.total_seconds())
            waiting.result()
        finally:
            waiting.cancel()

    async def _follow_table(self, key: str, run_id: str, steps: list[Progress]) -> None:
        client = await self._farm.temporal.client()
        # This loops, because someone may cancel the table's job while this build still needs the table.
        while started := await asyncio.to_thread(self._start_table, key, run_id):
            ending = asyncio.create_task(await_end(client, *started))
            try:
                while True:
                    await asyncio.wait([ending], timeout=HEARTBEAT.total_seconds())
                    if ending.done():
                        ending.result()  # This raises if the wait has failed, which would otherwise loop.
                    table = await describe(client, *started)
                    if table is None or not table.is_active:
                        break
                    steps[:] = [it for it in table.steps if it.step != "publish"]
            finally:
                ending.cancel()
            if table and table.error:
                raise job_error(table.error)
            if table and table.status == "done":
                return

    def _start_table(self, key: str, run_id: str) -> tuple[str, str] | None:
        """Start or join the job for a build's table. Returns its key and run id, or None if no job is needed."""
        farm = self._farm
        run = farm.run(key, run_id)
        job = farm.documents.job(key, run.documents) if run and run.is_active else None
        if job is None or (spec := table_spec(job.spec)) is None or farm.store.tables.get(spec.key):
            return None
        # Labels and the saved model concern the engine. Without them, all builds send an equal job for the table.
        options = job.request.options
        plain = {"labels": {}, "debug": options.debug.model_copy(update={"save_model": False})}
        request = job.request.model_copy(update={"options": options.model_copy(update=plain)})
        table_job = new_job(request, spec).model_copy(update={"request_id": job.request_id, "caller": job.caller})
        return spec.key, farm.submit(table_job, job.spec.target)[0].id


def own_run() -> tuple[str, str]:
    """The key and the run id of the workflow that the current activity belongs to."""
    info = activity.info()
    assert info.workflow_id is not None
    assert info.workflow_run_id is not None
    return info.workflow_id, info.workflow_run_id


async def run_until(worker: Worker, stopping: asyncio.Event) -> None:
    running, stopped = asyncio.create_task(worker.run()), asyncio.create_task(stopping.wait())
    await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
    stopped.cancel()
    shutdown = asyncio.create_task(worker.shutdown())  # This never returns for a worker that could not start.
    try:
        await running
    finally:
        shutdown.cancel()


async def pause(stopping: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(stopping.wait(), seconds)
