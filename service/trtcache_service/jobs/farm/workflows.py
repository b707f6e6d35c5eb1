"""The two workflows: one for each job, with the job's key as its id, and one for each running worker.

Running workflows are replayed against this code, so a change to the order of its steps needs `workflow.patched`. The
length of a wait may change freely.
"""

import asyncio
from datetime import timedelta

from pydantic import BaseModel
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, ApplicationErrorCategory, is_cancelled_exception

from trtcache.errors import InvalidModelError, UnavailableError, UnsupportedOperatorError
from trtcache.record import Failure
from trtcache_service.jobs.farm.capabilities import Requirements

WORKFLOW_QUEUE = "trtcache-workflows"
JOB, PRESENCE = "trtcache-job", "trtcache-worker"
RUN, AWAIT_TABLE, ROUTE, KEEP_ALIVE = "run", "await-table", "route", "stay"
DOCUMENTS, QUEUES = "documents", "queues"  # These are memos, which can be read while no worker runs.
LEAVING = "leaving-"  # This prefix on a queue's name marks a worker that only finishes its last jobs.
UNLIMITED = timedelta(days=3650)  # Temporal needs a limit, but heartbeats and --build-timeout set the real ones.

_MAX_FAILURE_BYTES = 200_000  # Temporal warns of a payload over 256 kB, and refuses one over 2 MB.
_JOB_RETRY_POLICY = RetryPolicy(maximum_attempts=10, maximum_interval=timedelta(seconds=30))
_FIRST_WAIT_SECONDS = 5  # A job is routed by a count of the workers that may be some seconds old.
# Checks for a worker back off to this multiple of QUEUE_PATIENCE, to keep Temporal's history short.
_MAX_WAIT_FACTOR = 8
# After a calibration fails with these, the build still runs, because it gives a fuller explanation.
_EXPLAINED_BY_BUILD = (UnsupportedOperatorError.code, InvalidModelError.code)


class JobInput(BaseModel):
    """The input of a job's workflow.

    The job itself can be too large for Temporal, so `document` names it in the bucket.
    """

    document: str
    needs: Requirements
    awaits_table: bool
    worker_timeout: float
    queue_patience: float


def job_error(failure: Failure, *, retry: bool = False) -> ApplicationError:
    if len(failure.model_dump_json().encode()) > _MAX_FAILURE_BYTES:
        failure = Failure(code=failure.code, detail=failure.detail[:20_000], retryable=failure.retryable)
    return ApplicationError(
        failure.detail[:1000],
        failure.model_dump_json(),
        type=failure.code,
        non_retryable=not retry,
        category=ApplicationErrorCategory.BENIGN,  # The runner has already logged the failure.
    )


def failure_of(error: BaseException | None) -> Failure:
    """The Failure inside the error of a workflow or an activity."""
    while error is not None:
        if isinstance(error, ApplicationError) and error.details:
            return Failure.model_validate_json(error.details[0])
        if error.__cause__ is None:
            break
        error = error.__cause__
    detail = f"The farm gave the job up; its last worker ended with: {error}. See the workers' logs, and retry."
    return Failure.of(UnavailableError(detail))


@workflow.defn(name=JOB)
class JobWorkflow:
    @workflow.init
    def __init__(self, job_input: JobInput) -> None:
        self._input = job_input
        self._documents = [job_input.document]  # Together they hold what every request so far has asked for.

    @workflow.signal
    def join(self, document: str, includes: list[str]) -> None:
        if document not in self._documents:
            self._documents = [*(it for it in self._documents if it not in includes), document]
            workflow.upsert_memo({DOCUMENTS: self._documents})

    @workflow.run
    async def run(self, job_input: JobInput) -> None:
        served: list[str] = []
        try:
            if job_input.awaits_table:
                await self._await_table()
            while not set(self._documents) <= set(served):  # A request that joined too late needs another run.
                served = await self._run_on_a_worker()
        except ActivityError as error:
            if is_cancelled_exception(error):
                raise
            raise job_error(failure_of(error)) from None

    async def _await_table(self) -> None:
        try:
            await workflow.execute_activity(
                AWAIT_TABLE,
                retry_policy=RetryPolicy(maximum_interval=_JOB_RETRY_POLICY.maximum_interval),
                start_to_close_timeout=UNLIMITED,
                heartbeat_timeout=timedelta(seconds=self._input.worker_timeout),
            )
        except ActivityError as error:
            if failure_of(error).code not in _EXPLAINED_BY_BUILD:
                raise

    async def _run_on_a_worker(self) -> list[str]:
        """Run the job, and keep checking that its queue has workers.

        A timeout could not tell a queue without workers from a long queue.
        """
        patience = self._input.queue_patience
        queue: str | None = None
        attempt: asyncio.Task[list[str]] | None = None
        wait, had_no_workers = patience, False
        while not (attempt and attempt.done()):
            queue_with_workers = await self._route(queue)
            if attempt and attempt.done():
                break
            if queue_with_workers is None and had_no_workers:
                raise job_error(Failure.of(UnavailableError(self._input.needs.no_worker())))
            if had_no_workers := queue_with_workers is None:
                wait = patience
            # This is the first try, or only another queue has workers left.
            elif queue_with_workers and queue_with_workers != queue:
                if attempt:
                    attempt.cancel()
                queue, attempt, wait = (
                    queue_with_workers,
                    self._start_on(queue_with_workers),
                    min(patience, _FIRST_WAIT_SECONDS),
                )
            await (workflow.wait([attempt], timeout=wait) if attempt else workflow.sleep(wait))
            wait = min(2 * wait, _MAX_WAIT_FACTOR * patience)
        return attempt.result()

    async def _route(self, queue: str | None) -> str | None:
        queue_with_workers: str | None = await workflow.execute_local_activity(
            ROUTE, args=[self._input.needs, queue], start_to_close_timeout=timedelta(seconds=60)
        )
        return queue_with_workers

    def _start_on(self, queue: str) -> asyncio.Task[list[str]]:
        return workflow.start_activity(
            RUN,
            task_queue=queue,
            start_to_close_timeout=UNLIMITED,
            heartbeat_timeout=timedelta(seconds=self._input.worker_timeout),
            retry_policy=_JOB_RETRY_POLICY,
        )


@workflow.defn(name=PRESENCE)
class PresenceWorkflow:
    """A workflow that runs for as long as its worker sends heartbeats.

    Temporal's list of pollers cannot replace it: a dead poller is listed for five minutes, and a busy one is not.
    """

    @workflow.run
    async def run(self, own_queue: str, worker_timeout: float) -> None:
        timeout = timedelta(seconds=worker_timeout)
        await workflow.execute_activity(
            KEEP_ALIVE,
            task_queue=own_queue,
            schedule_to_start_timeout=timeout,
            start_to_close_timeout=UNLIMITED,
            heartbeat_timeout=timeout,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
