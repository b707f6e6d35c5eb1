"""What Temporal says of a key's workflow, in trtcache's terms. None of this needs a worker to answer."""

from dataclasses import dataclass, field
from typing import Literal

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError

from trtcache.record import ACTIVE, Failure, Progress
from trtcache_service.jobs.farm.documents import log_name
from trtcache_service.jobs.farm.link import if_found
from trtcache_service.jobs.farm.workflows import DOCUMENTS, RUN, failure_of

_Status = Literal["queued", "building", "failed", "cancelled", "done"]
_ENDS: dict[WorkflowExecutionStatus | None, _Status] = {
    WorkflowExecutionStatus.COMPLETED: "done",
    WorkflowExecutionStatus.TERMINATED: "cancelled",
    WorkflowExecutionStatus.CANCELED: "cancelled",
}


@dataclass(frozen=True)
class Run:
    id: str
    status: _Status
    documents: list[str]
    steps: list[Progress] = field(default_factory=list)  # the latest event of each, from the last heartbeat
    error: Failure | None = None

    @property
    def files(self) -> list[str]:
        """All that it has in the bucket."""
        return [*self.documents, log_name(self.id)]

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE


async def describe(client: Client, key: str, run_id: str | None = None) -> Run | None:
    """The key's latest run, unless one is named."""
    if (found := await if_found(client.get_workflow_handle(key, run_id=run_id).describe())) is None:
        return None
    status = _ENDS.get(found.status, "failed")
    steps: list[Progress] = []
    if found.status == WorkflowExecutionStatus.RUNNING:
        status = "queued"
        for activity in found.raw_description.pending_activities:
            if activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
                if payloads := activity.heartbeat_details.payloads:
                    (steps,) = await client.data_converter.decode(payloads, [list[Progress]])
                if steps or activity.activity_type.name == RUN:
                    status = "building"
        is_deciding = found.raw_description.HasField("pending_workflow_task")
        if is_deciding and not found.raw_description.pending_activities and await _has_run(client, key, found.run_id):
            status = "building"  # the worker is done, and the workflow is about to end
    error = await await_end(client, key, found.run_id) if status == "failed" else None
    return Run(found.run_id, status, await found.memo_value(DOCUMENTS, []), steps, error)


async def _has_run(client: Client, key: str, run_id: str) -> bool:
    """Temporal writes an activity's start into the history only when it has ended."""
    scheduled = set()
    async for event in client.get_workflow_handle(key, run_id=run_id).fetch_history_events():
        if event.activity_task_scheduled_event_attributes.activity_type.name == RUN:
            scheduled.add(event.event_id)
        elif event.activity_task_started_event_attributes.scheduled_event_id in scheduled:
            return True
    return False


async def await_end(client: Client, key: str, run_id: str | None = None) -> Failure | None:
    try:
        await client.get_workflow_handle(key, run_id=run_id).result()
    except WorkflowFailureError as error:
        return failure_of(error)
    return None
