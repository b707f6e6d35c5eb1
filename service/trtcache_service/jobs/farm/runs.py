"""Reading the state of a key's workflow from Temporal. None of these calls needs a running worker."""

from dataclasses import dataclass, field
from typing import Literal

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus, WorkflowFailureError

from trtcache.record import ACTIVE, Failure, Progress
from trtcache_service.jobs.farm.documents import log_name
from trtcache_service.jobs.farm.temporal_client import if_found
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
    steps: list[Progress] = field(default_factory=list)  # The last heartbeat has the latest event of each step.
    error: Failure | None = None

    @property
    def files(self) -> list[str]:
        """The names of the run's documents and log in the bucket."""
        return [*self.documents, log_name(self.id)]

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE


async def describe(client: Client, key: str, run_id: str | None = None) -> Run | None:
    """Describe a run of a key's workflow. The default is the latest run."""
    if (found := await if_found(client.get_workflow_handle(key, run_id=run_id).describe())) is None:
        return None
    status = _ENDS.get(found.status, "failed")
    steps: list[Progress] = []
    if found.status == WorkflowExecutionStatus.RUNNING:
        status = "building" if await _is_ending(client, found) else "queued"
        for activity in found.raw_description.pending_activities:
            if activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
                if payloads := activity.heartbeat_details.payloads:
                    (steps,) = await client.data_converter.decode(payloads, [list[Progress]])
                if steps or activity.activity_type.name == RUN:
                    status = "building"
    error = await await_end(client, key, found.run_id) if status == "failed" else None
    return Run(found.run_id, status, await found.memo_value(DOCUMENTS, []), steps, error)


async def _is_ending(client: Client, found: WorkflowExecutionDescription) -> bool:
    """Whether the worker has finished, but the workflow has not yet processed that. It would otherwise look queued."""
    if found.raw_description.pending_activities or not found.raw_description.HasField("pending_workflow_task"):
        return False
    history = await client.get_workflow_handle(found.id, run_id=found.run_id).fetch_history()
    described = history.events[: found.history_length]
    return any(event.activity_task_scheduled_event_attributes.activity_type.name == RUN for event in described)


async def await_end(client: Client, key: str, run_id: str | None = None) -> Failure | None:
    try:
        await client.get_workflow_handle(key, run_id=run_id).result()
    except WorkflowFailureError as error:
        return failure_of(error)
    return None
