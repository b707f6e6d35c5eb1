"""Taking jobs from one task queue, and keeping a presence workflow running so that the farm counts this worker."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError
from temporalio.worker import Worker

from trtcache_service.jobs.farm.coordinator import HEARTBEAT, RECONNECT_SECONDS, run_until
from trtcache_service.jobs.farm.workflows import (
    KEEP_ALIVE,
    LEAVING,
    QUEUES,
    UNLIMITED,
    WORKFLOW_QUEUE,
    PresenceWorkflow,
)
from trtcache_service.settings import Settings

_log = logging.getLogger(__name__)


class QueuePoller:
    def __init__(
        self,
        client: Client,
        settings: Settings,
        queue: str,
        run_job: Callable[[], Awaitable[list[str]]],
        report: Callable[[str | None], None],
    ) -> None:
        """Start polling. `report` is called with the reason when the worker is not ready, and with None when it is."""
        self._client, self._queue, self._report = client, queue, report
        self._timeout = settings.worker_timeout
        self._beat = timedelta(seconds=self._timeout / 5)
        self._name = f"worker-{socket.gethostname()}-{secrets.token_hex(4)}"
        self._ending, self._ended = asyncio.Event(), asyncio.Event()
        taker = Worker(
            client,
            task_queue=queue,
            activities=[run_job],
            max_concurrent_activities=settings.max_builds,
            max_heartbeat_throttle_interval=HEARTBEAT,
            graceful_shutdown_timeout=UNLIMITED,  # Only the end of the process aborts a build.
        )
        own = Worker(
            client, task_queue=self._name, activities=[self._keep_alive], max_heartbeat_throttle_interval=self._beat
        )
        self._taking = asyncio.create_task(run_until(taker, self._ending))
        self._keeping_alive = asyncio.create_task(run_until(own, self._ended))
        self._presences: dict[str, asyncio.Task[None]] = {}
        self._announce(self._name, queue)

    async def poll_until(self, change: Awaitable[None]) -> None:
        """Wait for `change`. If polling fails before that, its error is raised."""
        changed = asyncio.ensure_future(change)
        parts = [changed, self._taking, self._keeping_alive, *self._presences.values()]
        done, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
        changed.cancel()
        await asyncio.gather(*done)

    async def end(self) -> None:
        """Take no more jobs. The worker stays present while its last jobs run, or their workflows would give up."""
        self._ending.set()
        await asyncio.wait([self._taking], timeout=HEARTBEAT.total_seconds())
        if not self._taking.done():
            self._announce(LEAVING + self._name, LEAVING + self._queue)
            await asyncio.wait([self._taking])
        for presence in self._presences.values():
            presence.cancel()
        self._ended.set()
        for name in self._presences:
            with suppress(RPCError):
                await self._client.get_workflow_handle(name).terminate(reason="The worker has left.")
        await asyncio.gather(self._taking, self._keeping_alive, return_exceptions=True)

    def _announce(self, name: str, queue: str) -> None:
        self._presences[name] = asyncio.create_task(self._be_present(name, queue))

    async def _be_present(self, name: str, queue: str) -> None:
        while True:
            try:
                presence = await self._client.start_workflow(
                    PresenceWorkflow.run,
                    args=[self._name, self._timeout],
                    id=name,
                    task_queue=WORKFLOW_QUEUE,
                    memo={QUEUES: [queue]},
                    id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                )
                # API nodes count workers with Temporal's listing, which lags.
                while not (await self._client.count_workflows(f"RunId = '{presence.result_run_id}'")).count:
                    await asyncio.sleep(HEARTBEAT.total_seconds() / 2)
                if not self._ending.is_set():
                    self._report(None)
                    _log.info("Taking jobs from %s", self._queue)
                await presence.result()
            except (RPCError, WorkflowFailureError) as error:
                if not self._ending.is_set():
                    self._report(f"The worker has lost touch with Temporal: {error}")
                await asyncio.sleep(RECONNECT_SECONDS if isinstance(error, RPCError) else 0)

    @activity.defn(name=KEEP_ALIVE)
    async def _keep_alive(self) -> None:
        with suppress(asyncio.CancelledError):
            while True:
                activity.heartbeat()
                await asyncio.sleep(self._beat.total_seconds())
